// Runs a plan for any number of threads and streams: lends each call a context, and keeps the model's state.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/context.hpp"

namespace cupola {

// What it is made from must outlive it.
class Runner {
 public:
  Runner(const Graph& graph, const Plan& plan, const Signature& signature, Backend& backend);

  void run(std::span<const TensorRef> inputs, std::span<const TensorRef> outputs, Stream stream);
  // For outputs whose sizes may depend on the data: it asks for them once every symbol is known.
  using OutputSource = std::function<std::span<const TensorRef>(Sizes)>;
  void run_allocating(std::span<const TensorRef> inputs, const OutputSource& source, Stream stream);
  void synchronize(Stream stream);
  void reset_state();

  struct Usage {
    size_t state_bytes = 0, context_bytes = 0, contexts = 0;  // contexts that are in a call are not counted
  };
  Usage usage();

 private:
  class Loan;

  std::unique_ptr<Context> borrow(Stream stream);
  void give_back(std::unique_ptr<Context> context);
  void upload_state();
  void raise_pending_index_error();
  [[noreturn]] void raise_index_error(std::string_view when) const;

  const Plan& plan_;
  const Signature& signature_;
  Backend& backend_;
  const bool asynchronous_;

  std::vector<Tensor> initial_state_;
  std::vector<Memory> state_;
  std::mutex state_mutex_;  // calls that share state take turns

  bool checks_indices_ = false;
  bool waits_for_indices_ = false;  // a bad index could reach an integer result, which has no NaN to show it
  std::string indexing_modules_;

  std::mutex pool_mutex_;
  std::vector<std::unique_ptr<Context>> idle_;  // the one that came back last is last
  std::vector<std::unique_ptr<Context>> captured_;
};

}  // namespace cupola
