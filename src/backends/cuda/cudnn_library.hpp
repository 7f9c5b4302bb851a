// cuDNN's backend API, opened when a tactic first needs it.
#pragma once

#include <cudnn_graph.h>

#include <memory>
#include <string_view>

#include "backends/cuda/libraries.hpp"

namespace cupola::cuda {

#define CUPOLA_CUDNN_FUNCTIONS(X)  \
  X(cudnnGetVersion)               \
  X(cudnnGetCudartVersion)         \
  X(cudnnGetErrorString)           \
  X(cudnnGetLastErrorString)       \
  X(cudnnCreate)                   \
  X(cudnnSetStream)                \
  X(cudnnBackendCreateDescriptor)  \
  X(cudnnBackendDestroyDescriptor) \
  X(cudnnBackendSetAttribute)      \
  X(cudnnBackendGetAttribute)      \
  X(cudnnBackendFinalize)          \
  X(cudnnBackendExecute)

struct Cudnn {
  CUPOLA_CUDNN_FUNCTIONS(CUPOLA_DECLARE_FUNCTION)
  LibraryInfo info;
  size_t version = 0;  // 10000 * major + 100 * minor + patch
};

const Opened<Cudnn>& opened_cudnn();
// Throws Unavailable where it cannot be opened.
inline const Cudnn& cudnn() { return opened_cudnn().get(); }

// Throws Unsupported where the library declines, and Device where it fails.
void check(cudnnStatus_t status, std::string_view what);
#define CUPOLA_CUDNN(name, ...) ::cupola::cuda::check(::cupola::cuda::cudnn().name(__VA_ARGS__), #name)

// A handle serves one thread at a time. This one goes back to the device's pool when the last copy is dropped.
std::shared_ptr<cudnnContext> borrow_cudnn_handle(int ordinal);

}  // namespace cupola::cuda
