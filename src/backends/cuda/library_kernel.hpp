// What the tactics that call a vendor library share: the epilogues that libraries have, and our kernels round the call.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backends/cuda/strided_copy.hpp"
#include "backends/cuda/tactics.hpp"

namespace cupola::cuda {

// Of every address that a library is given.
constexpr int64_t kLibraryAlignment = 16;
constexpr size_t kMostLibraryScratch = size_t{32} << 20;

// output = relu(product + bias + residual), in one type. Each operand is [rows, columns], with unit stride along a row,
// aligned, and not external.
struct SimpleEpilogue {
  Operand output;
  std::optional<Operand> bias;  // the same for every row
  std::optional<Operand> residual;
  bool relu = false;

  bool is_plain() const { return !bias && !residual && !relu; }
};
// Where the program of a MatMul or Conv group is exactly that.
std::optional<SimpleEpilogue> match_simple_epilogue(const Group& group);

// The type of the core's first two operands, where they share one and the libraries have it.
std::optional<DType> library_dtype(const Group& group);
bool is_static(const Operand& operand);

// One library call. Whatever it may not or cannot touch passes through the workspace, as extra slots.
class LibraryKernel : public CudaKernel {
 public:
  size_t workspace_bytes(Sizes sizes) const final;
  void enqueue(Launcher& launcher, const Call& call) const final;

 protected:
  explicit LibraryKernel(const Problem& problem);

  // Each gives the operand for the library to use. An input is replaced by a dense copy unless its strides `fit`.
  Operand stage_input(const Operand& operand, bool fit);
  Operand stage_result(const Operand& operand);
  // A plain epilogue, whose output a generated kernel then passes through the group's program.
  SimpleEpilogue stage_product(const Problem& problem);

  void* address(const Operand& operand, const Call& call) const;
  const Gpu& gpu() const { return gpu_; }
  DType dtype() const { return dtype_; }
  DType dtype_of(const Operand& operand) const { return slots_[operand.slot].dtype; }

  virtual size_t scratch_bytes(Sizes sizes) const = 0;
  // The call has the extra slots, and its workspace is the scratch memory.
  virtual void run(const Call& call, CUstream stream) const = 0;

 private:
  struct Transfer {
    Operand to, from;
  };

  Operand add_slot(DType dtype, const Shape& shape);
  bool is_usable(const Operand& operand) const;
  size_t extra_slot_bytes(size_t slot, Sizes sizes) const;
  void transfer(Launcher& launcher, const Transfer& transfer, const Call& call) const;

  Gpu gpu_;
  DType dtype_;
  std::vector<Slot> slots_;  // the group's, then the extra ones
  size_t group_slots_;
  std::optional<StridedCopy> copy_;
  std::vector<Transfer> before_, after_;
  std::shared_ptr<const CudaKernel> epilogue_;
  int product_slot_ = -1;
};

}  // namespace cupola::cuda
