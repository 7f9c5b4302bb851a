// What one call needs to itself: an arena, room to stage tensors, and the launches for the sizes seen lately.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "plan/plan.hpp"
#include "runtime/signature.hpp"

namespace cupola {

// One thread uses it at a time. What it is made from must outlive it.
class Context {
 public:
  static constexpr size_t kMostPreparedSizes = 64;

  Context(const Plan& plan, const Signature& signature, Backend& backend, size_t state_count);

  // For the calls that follow: an address for each state input.
  void use_state(std::span<void* const> addresses);

  // Runs every phase but the last, waiting for each. Returns the sizes with the counts in them, which last until the
  // next call; or nothing where an index was out of range. The inputs have passed the signature's checks.
  std::optional<Sizes> count(std::span<const TensorRef> inputs, Sizes sizes, Stream stream);
  // Runs the last phase. The outputs too have passed the signature's checks.
  void run(std::span<const TensorRef> inputs, std::span<const TensorRef> outputs, Stream stream);
  // Returns when this context's calls have finished.
  void wait();

  bool take_index_error() { return queue_->take_index_error(); }
  // The caller's CUDA graph holds its addresses, so it must live on and never run again.
  bool is_captured() const { return captured_; }
  Stream last_stream() const { return last_stream_; }
  size_t device_bytes() const;

 private:
  struct Block {
    Memory memory;
    size_t bytes = 0;
  };
  // An Output buffer that is not the caller's.
  struct Held {
    const Buffer* buffer;
    int phase;  // in which it is written
    Block block;
  };
  struct Prepared {
    int phase;
    std::vector<int64_t> sizes;
    Binding binding;
    std::unique_ptr<Sequence> sequence;
  };
  // One of the caller's tensors: the inputs, then the outputs.
  struct External {
    const Port* port;
    bool is_output;
    void** address;  // what the kernels get
    const TensorRef* tensor = nullptr;
    Footprint footprint = {};
    bool staged = false;
    size_t offset = 0;  // in the staging block

    bool is_written() const { return is_output || port->written; }
  };
  enum class Direction : uint8_t { In, Out };

  size_t place(std::span<const TensorRef> inputs, std::span<const TensorRef> outputs);
  static void separate(External& later, const External& earlier);
  void run_phase(int phase, std::span<const TensorRef> inputs, std::span<const TensorRef> outputs, Stream stream);
  void enqueue(int phase, size_t staging_bytes, Stream stream);
  Prepared& prepare(int phase, Stream stream);
  void reserve(Block& block, size_t bytes, Stream stream);
  void release(Block& block, Stream stream);
  void copy_staged(Direction direction, Stream stream);

  const Plan& plan_;
  const Signature& signature_;
  Backend& backend_;
  bool takes_any_element_;  // as the start of a slot. Weights that are mapped from a file are seldom aligned further
  std::vector<int64_t> sizes_;  // of the call in progress
  Block arena_, staging_;
  std::vector<Held> held_;
  std::vector<Memory> retired_;
  std::vector<std::unique_ptr<Prepared>> prepared_;  // the latest first
  std::vector<void*> input_addresses_, output_addresses_;
  std::vector<External> externals_;
  std::vector<int64_t> dense_strides_, given_strides_;
  Stream last_stream_ = nullptr;
  bool captured_ = false;
  std::unique_ptr<Queue> queue_;  // last, since its destructor waits for the work that uses the rest
};

}  // namespace cupola
