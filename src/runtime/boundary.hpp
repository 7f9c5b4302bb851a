// The caller's tensors. The runtime reads the C interface's own structs, so a call converts nothing.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "cupola/cupola.h"
#include "ir/dtype.hpp"

namespace cupola {

using Device = cupola_device;
using TensorRef = cupola_tensor;

constexpr Device kHost = {CUPOLA_DEVICE_CPU, 0};

inline bool same_device(Device a, Device b) {
  return a.type == b.type && (a.index == b.index || a.type == CUPOLA_DEVICE_CPU);
}
std::string device_name(Device device);  // "cpu" or "cuda:0"

cupola_dtype external_dtype(DType dtype);
std::optional<DType> internal_dtype(cupola_dtype dtype);
DType require_dtype(cupola_dtype dtype);  // throws Unsupported
std::string dtype_name(cupola_dtype dtype);
// PyTorch's name or a usual short one, in any letter case: "torch.float16", "half", "FP16".
std::optional<DType> dtype_spelled(std::string_view spelling);
std::string lower_case(std::string text);

inline std::byte* address_of(const TensorRef& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}
inline std::span<const int64_t> shape_of(const TensorRef& tensor) {
  return {tensor.shape, static_cast<size_t>(tensor.ndim)};
}
std::string shape_text(std::span<const int64_t> shape);

// Where a tensor lies, relative to the layout whose axes are in `order`, outermost first.
struct Footprint {
  uintptr_t begin = 0, end = 0;  // its lowest byte and one past its highest; equal where it is empty
  size_t bytes = 0;              // of its elements
  bool dense = true;             // it has that layout

  bool meets(const Footprint& other) const { return begin < other.end && other.begin < end; }
};
Footprint footprint_of(const TensorRef& tensor, std::span<const int32_t> order);

// Strides of the dense layout in `order`, or of the row-major one where that is empty.
void fill_dense_strides(std::span<const int64_t> shape, std::span<const int32_t> order, std::span<int64_t> strides);
// The tensor's own strides, also where it gives none.
void fill_strides(const TensorRef& tensor, std::span<int64_t> strides);

// False only where no byte belongs to both, as with two columns of one matrix.
bool may_share_memory(const TensorRef& a, const TensorRef& b);

}  // namespace cupola
