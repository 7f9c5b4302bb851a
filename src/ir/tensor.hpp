// A dense, row-major tensor in host memory: a weight or a folded constant.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "ir/dtype.hpp"

namespace cupola {

// Copies share their bytes, which nobody changes once the tensor is in a graph.
struct Tensor {
  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  std::shared_ptr<std::byte> data;  // may alias a mapped file, which it then keeps open; 64-byte aligned

  static Tensor allocate(DType dtype, std::vector<int64_t> shape);  // uninitialised

  int64_t count() const;
  size_t bytes() const { return static_cast<size_t>(count()) * size_of(dtype); }
  Scalar at(int64_t position) const { return load_scalar(dtype, data.get() + position * size_of(dtype)); }
  void set(int64_t position, Scalar value) const { store_scalar(dtype, value, data.get() + position * size_of(dtype)); }
};

}  // namespace cupola
