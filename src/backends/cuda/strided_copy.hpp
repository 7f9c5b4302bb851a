// Copies between strided tensors on the device. A kernel, unlike the driver's copies, keeps a chain of overlapping
// launches whole, and can be patched like any other.
#pragma once

#include <memory>
#include <span>

#include "backends/cuda/launch.hpp"

namespace cupola::cuda {

class StridedCopy {
 public:
  explicit StridedCopy(const Gpu& gpu);

  // One launch, or none where the shape is empty.
  void enqueue(Launcher& launcher, StridedMemory to, StridedMemory from, std::span<const int64_t> shape,
               size_t element_bytes) const;

 private:
  int multiprocessors_;
  std::shared_ptr<const Function> function_;
};

}  // namespace cupola::cuda
