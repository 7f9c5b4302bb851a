#include "ir/tensor.hpp"

#include <algorithm>
#include <new>

#include "ir/error.hpp"

namespace cupola {

Tensor Tensor::allocate(DType dtype, std::vector<int64_t> shape) {
  static constexpr std::align_val_t kAlignment{64};
  Tensor tensor{dtype, std::move(shape), nullptr};
  void* bytes = ::operator new(std::max<size_t>(tensor.bytes(), 64), kAlignment, std::nothrow);
  if (bytes == nullptr) fail(ErrorKind::OutOfMemory, "out of host memory for a tensor of {} bytes", tensor.bytes());
  tensor.data = {static_cast<std::byte*>(bytes), [](std::byte* data) { ::operator delete(data, kAlignment); }};
  return tensor;
}

int64_t Tensor::count() const {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

}  // namespace cupola
