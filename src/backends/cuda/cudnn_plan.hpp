// Describes work to cuDNN as a graph of operations, picks an engine for it, and runs that.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "backends/cuda/cudnn_library.hpp"
#include "ir/dtype.hpp"

namespace cupola::cuda {

// Copies share one cuDNN object, which keeps alive the descriptors that it was given.
class CudnnDescriptor {
 public:
  explicit CudnnDescriptor(cudnnBackendDescriptorType_t type);

  template <class T>
  CudnnDescriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, const T& value) {
    return set_array(name, type, 1, &value);
  }
  CudnnDescriptor& set(cudnnBackendAttributeName_t name, std::span<const int64_t> values);
  CudnnDescriptor& set(cudnnBackendAttributeName_t name, std::span<const CudnnDescriptor> parts);
  CudnnDescriptor& set(cudnnBackendAttributeName_t name, const CudnnDescriptor& part) { return set(name, {&part, 1}); }
  CudnnDescriptor& set_array(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, size_t count,
                             const void* values);
  CudnnDescriptor& finalize();

  // Gives how many values there were.
  size_t get(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, size_t room, void* values) const;
  // At most `room` descriptors of that type.
  std::vector<CudnnDescriptor> get(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t type,
                                   size_t room) const;
  cudnnBackendDescriptor_t raw() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

struct CudnnTensor {
  std::vector<int64_t> shape, strides;
  cudnnDataType_t type = CUDNN_DATA_FLOAT;

  // The same axes in another order.
  CudnnTensor permuted(std::span<const int> order) const;
};

cudnnDataType_t cudnn_type(DType dtype);
// cuDNN wants a real stride on an axis of size 1 too, so those get the one that a dense tensor would have.
CudnnTensor cudnn_tensor(std::vector<int64_t> shape, std::vector<int64_t> strides, cudnnDataType_t type);
CudnnTensor dense_cudnn_tensor(const std::vector<int64_t>& shape, cudnnDataType_t type);

class CudnnGraph {
 public:
  // These two take their addresses, when the plan runs, in the order that they were made.
  CudnnDescriptor in_memory(const CudnnTensor& tensor);
  CudnnDescriptor host_float(size_t rank);
  // A value that passes from one operation to the next and is never stored.
  CudnnDescriptor between(const CudnnTensor& tensor);

  void add(CudnnDescriptor& operation) { operations_.push_back(operation.finalize()); }

  struct Pointwise {
    cudnnPointwiseMode_t mode;
    cudnnDataType_t compute = CUDNN_DATA_FLOAT;
    float second_scale = 1;
    int64_t axis = 0;  // of CUDNN_POINTWISE_GEN_INDEX
  };
  // Gives `result`.
  CudnnDescriptor pointwise(const Pointwise& what, const std::vector<CudnnDescriptor>& inputs, CudnnDescriptor result);

  const std::vector<CudnnDescriptor>& operations() const { return operations_; }
  const std::vector<int64_t>& bound_ids() const { return bound_ids_; }

 private:
  CudnnDescriptor tensor(const CudnnTensor& tensor, bool is_virtual, bool by_value);

  int64_t next_id_ = 1;
  std::vector<int64_t> bound_ids_;
  std::vector<CudnnDescriptor> operations_;
};

// Which engines may be used. None is ever taken whose results vary from run to run.
struct EngineFilter {
  bool may_compile = false;  // which takes up to a second
  bool may_use_tensor_cores = true;
  bool must_keep_nan = false;
  size_t most_scratch = SIZE_MAX;
  // The heuristic's list is dealt out to `hands` tactics, and this one takes the first that works of its own hand.
  int hand = 0, hands = 1;
};

class CudnnPlan {
 public:
  // Null where no engine fits.
  static std::shared_ptr<const CudnnPlan> find(int ordinal, const CudnnGraph& graph, const EngineFilter& filter);

  CudnnPlan(int ordinal, CudnnDescriptor plan, std::vector<int64_t> ids);
  size_t scratch_bytes() const { return scratch_bytes_; }
  // The context must be current.
  void run(std::span<void* const> addresses, void* scratch, CUstream stream) const;

 private:
  int ordinal_;
  CudnnDescriptor plan_;
  std::vector<int64_t> ids_;
  size_t scratch_bytes_;
  mutable std::mutex mutex_;  // cuDNN does not promise that threads can share a plan
};

}  // namespace cupola::cuda
