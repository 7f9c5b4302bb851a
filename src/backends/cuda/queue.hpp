// Runs a context's calls on the caller's streams.
#pragma once

#include <memory>

#include "backends/cuda/driver.hpp"

namespace cupola::cuda {

std::unique_ptr<Queue> make_cuda_queue(const Gpu& gpu);

// An int on the host that kernels can write.
class MappedFlag {
 public:
  explicit MappedFlag(CUcontext context);
  void* device_address() const { return memory_.device; }
  // Clears it, and says whether it was set.
  bool take() const;

 private:
  MappedMemory memory_;
};

}  // namespace cupola::cuda
