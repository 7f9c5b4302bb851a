// Runs a plan for any number of threads and streams: lends each call a context.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/context.hpp"
#include "runtime/state.hpp"

namespace cupola {

// What it is made from must outlive it.
class Runner {
 public:
  Runner(const Graph& graph, const Plan& plan, const Signature& signature, Backend& backend);

  // With no `state`, a model that needs one uses the runner's own.
  void run(std::span<const TensorRef> inputs, std::span<const TensorRef> outputs, Stream stream,
           State* state = nullptr);
  // For outputs whose sizes may depend on the data: it asks for them once every symbol is known.
  using OutputSource = std::function<std::span<const TensorRef>(Sizes)>;
  void run_allocating(std::span<const TensorRef> inputs, const OutputSource& source, Stream stream,
                      State* state = nullptr);
  void synchronize(Stream stream);
  void reset_state(State* state = nullptr);
  // Throws, once, where work that has finished met an index that was out of range.
  void raise_pending_index_error();
  // A CUDA graph of the caller's holds addresses of this runner's and of its plan's.
  bool is_captured();
  // Waits for the work of a runner that is in no call, and will report its index errors.
  void take_over_from(Runner& old);

  struct Usage {
    size_t state_bytes = 0, context_bytes = 0, contexts = 0;  // contexts that are in a call are not counted
  };
  Usage usage();

 private:
  class Loan;

  std::unique_ptr<Context> borrow(Stream stream);
  void give_back(std::unique_ptr<Context> context);
  State* state_or_own(State* state);
  bool take_index_error();
  [[noreturn]] void raise_index_error(std::string_view when) const;

  const Graph& graph_;
  const Plan& plan_;
  const Signature& signature_;
  Backend& backend_;
  const bool asynchronous_;

  const size_t state_count_;
  std::unique_ptr<State> own_state_;  // made on first use

  bool checks_indices_ = false;
  bool waits_for_indices_ = false;  // a bad index could reach an integer result, which has no NaN to show it
  std::string causes_of_failure_;

  std::mutex pool_mutex_;
  bool inherited_index_error_ = false;
  std::vector<std::unique_ptr<Context>> idle_;  // the one that came back last is last
  std::vector<std::unique_ptr<Context>> captured_;
};

}  // namespace cupola
