// Element types, and single values of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

namespace cupola {

// Quantised tensors are I8, U8 or F8E4M3 values whose scales are ordinary tensors beside them.
enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F8E4M3, F16, BF16, F32, F64 };

size_t size_of(DType dtype);
std::string_view name_of(DType dtype);  // PyTorch's name: "float16", "int64", "bool"
std::optional<DType> dtype_named(std::string_view name);

constexpr bool is_float(DType dtype) { return dtype >= DType::F8E4M3; }
constexpr bool is_integer(DType dtype) { return dtype != DType::Bool && !is_float(dtype); }
constexpr bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
constexpr bool is_quantised(DType dtype) { return dtype == DType::I8 || dtype == DType::U8 || dtype == DType::F8E4M3; }

// Kernels compute in four types only: Bool, I64, F32 and F64. The others exist in memory.
constexpr DType compute_type(DType dtype) {
  if (dtype == DType::Bool || dtype == DType::F64) return dtype;
  return is_float(dtype) ? DType::F32 : DType::I64;
}

// Integers and bools are held as int64 so that they never pass through a float.
using Scalar = std::variant<int64_t, double>;

double as_double(Scalar value);
int64_t as_int(Scalar value);

// One element in memory. Floats round to nearest even, and integers wrap.
Scalar load_scalar(DType dtype, const void* from);
void store_scalar(DType dtype, Scalar value, void* to);
// The nearest value that `dtype` can hold.
Scalar round_to(DType dtype, Scalar value);
// As Prim::Saturate.
Scalar saturate_to(DType dtype, float value);

}  // namespace cupola
