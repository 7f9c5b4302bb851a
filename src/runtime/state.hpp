// The buffers that a model updates, on the device, for one sequence of calls.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "ir/graph.hpp"
#include "plan/backend.hpp"

namespace cupola {

struct Blueprint;

// Makes the graphs of a model's methods agree on their state. Each then lists every buffer that any of them writes,
// in one order, with a first value that needs no file. A buffer is the same where its bytes have the same address.
void share_state(std::span<Blueprint> methods);

bool has_state(const Graph& graph);
bool is_random(const Graph& graph);

// Threads may share it. The backend must outlive it.
class State {
 public:
  State(const Graph& graph, Backend& backend);

  std::span<void* const> addresses() const { return addresses_; }  // for each state input of the graph

  // Gives the buffers the graph's first values, after the calls made so far. `which` chooses among them; empty is all.
  void reset(const Graph& graph, const std::vector<bool>& which = {});
  // Sets the graph's count of random draws, if it has one, after the calls made so far.
  void seed(const Graph& graph, uint64_t count, Stream stream);

  // One call's use of the buffers. Calls take turns on the host, and run in that order whatever their streams.
  class Turn {
   public:
    Turn(State& state, Stream stream);
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    State& state_;
    Stream stream_;
    std::scoped_lock<std::mutex> lock_;
  };

 private:
  void upload(const Graph& graph, const std::vector<bool>& which);

  Backend& backend_;
  Memory memory_;
  std::vector<void*> addresses_;
  std::mutex mutex_;
  std::unique_ptr<Queue> queue_;  // last, since its destructor waits for the work that uses the memory
};

}  // namespace cupola
