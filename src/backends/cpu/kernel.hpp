// How the CPU runs a group: a kernel is bound to one set of sizes, and the job that results runs many times.
#pragma once

#include <atomic>
#include <memory>

#include "backends/cpu/routines.hpp"
#include "plan/backend.hpp"

namespace cupola::cpu {

// The memory of one run of a job.
struct Call {
  void* const* slots;
  std::byte* workspace;
  std::byte* scratch;  // one part for each thread
  size_t scratch_stride;
  std::atomic<bool>* index_error;
  const void* next_weights = nullptr;  // those of the job that follows, which this one may prefetch
  bool backwards = false;              // its weights were just read from the front, so their end is still in cache

  std::byte* scratch_of(int thread) const { return scratch + thread * scratch_stride; }
};

class Job {
 public:
  virtual ~Job() = default;
  virtual size_t scratch_bytes() const = 0;  // for each thread
  virtual void run(const Call& call) const = 0;
  virtual int weights_slot() const { return -1; }  // which it starts to read at once, from the front
};

class CpuKernel : public Kernel {
 public:
  // The job does not refer to the kernel.
  virtual std::unique_ptr<Job> bind(Sizes sizes) const = 0;
};

// Hands out the offsets of cache-aligned pieces of one allocation.
class Layout {
 public:
  size_t reserve(size_t bytes) {
    const size_t offset = bytes_;
    bytes_ += round_up(static_cast<int64_t>(bytes), 64);
    return offset;
  }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

// Calls body(first, last, thread) on runs that cover [0, count), on as many threads as the work repays.
// `cost` is that of one item, in simple operations on one element.
void parallel_runs(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t, int)>& body);
template <class Body>
void parallel_runs(int64_t count, int64_t cost, const Body& body) {  // allocates nothing, as parallel_for
  parallel_runs(count, cost, std::function<void(int64_t, int64_t, int)>(std::cref(body)));
}

// For a group without a core.
std::shared_ptr<const CpuKernel> make_loop_kernel(const Group& group);
std::unique_ptr<Job> make_loop_job(const Group& group, Sizes sizes);
// Null unless it has no core, and its only work along the inner axes is to sum one load of F32.
std::shared_ptr<const CpuKernel> make_column_sum_kernel(const Group& group);
// Null unless it has no core, and `reduces_channel_groups`.
std::shared_ptr<const CpuKernel> make_grouped_channels_kernel(const Group& group);
// Null unless the program, which has no symbols, is a max pooling of contiguous channels of F32, I8 or U8.
std::unique_ptr<Job> make_pooling_job(const Program& program, const std::vector<Slot>& slots);

// A window on a slot, at known sizes and in elements.
struct Window {
  int slot = 0;
  DType dtype = DType::F32;
  int64_t offset = 0;
  std::vector<int64_t> shape, strides;

  static Window of(const Operand& operand, const Group& group, Sizes sizes);
  Block block(const Call& call, int64_t start, int64_t row_stride, int64_t column_stride) const {
    return {static_cast<std::byte*>(call.slots[slot]) + (offset + start) * size_of(dtype), row_stride, column_stride};
  }
};

// Copies, and converts, between two windows of the same shape, on slots 0 and 1.
std::unique_ptr<Job> make_copy_job(const Window& to, const Window& from);

std::unique_ptr<Job> make_scan_job(const Group& group, Sizes sizes);
std::unique_ptr<Job> make_sort_job(const Group& group, Sizes sizes);
std::unique_ptr<Job> make_attention_job(const Group& group, Sizes sizes);
// A MatMul or Conv group that computes in F32, or a narrow one. Null for four-bit weights that are not constant.
std::shared_ptr<const CpuKernel> make_product_kernel(const Group& group);

}  // namespace cupola::cpu
