#include "ir/dtype.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace cupola {
namespace {

struct DTypeInfo {
  std::string_view name;
  size_t bytes;
};

constexpr std::array<DTypeInfo, 11> kDTypes = {{{"bool", 1},
                                                {"uint8", 1},
                                                {"int8", 1},
                                                {"int16", 2},
                                                {"int32", 4},
                                                {"int64", 8},
                                                {"float8_e4m3fn", 1},
                                                {"float16", 2},
                                                {"bfloat16", 2},
                                                {"float32", 4},
                                                {"float64", 8}}};

// A float narrower than 32 bits. Every pattern above `largest` is infinity (the first, if it has one) or NaN.
struct NarrowFloat {
  int exponent_bits, mantissa_bits;
  uint32_t largest;
  bool has_infinity;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }

  double decode(uint32_t bits) const {
    const uint32_t magnitude = bits & (sign() - 1), one = 1U << mantissa_bits;
    const int exponent = static_cast<int>(magnitude >> mantissa_bits);
    const auto unit =
        std::bit_cast<double>(static_cast<uint64_t>(std::max(exponent, 1) - bias() - mantissa_bits + 1023) << 52);
    double value = (magnitude % one + (exponent != 0 ? one : 0)) * unit;
    if (magnitude > largest) {
      value = has_infinity && magnitude == largest + 1 ? std::numeric_limits<double>::infinity() : std::nan("");
    }
    return (bits & sign()) != 0 ? -value : value;
  }

  uint32_t encode(float value) const {
    const uint32_t sign_bit = std::signbit(value) ? sign() : 0;
    if (std::isnan(value)) return sign() - 1;
    if (std::isinf(value)) return sign_bit | (largest + 1);
    const int exponent = value == 0 ? 1 - bias() : std::max(std::ilogb(value), 1 - bias());
    // The leading one of `steps`, or a carry out of rounding, moves into the exponent field by itself.
    const auto steps = static_cast<uint32_t>(std::nearbyint(std::ldexp(std::fabs(value), mantissa_bits - exponent)));
    return sign_bit | std::min((static_cast<uint32_t>(exponent + bias() - 1) << mantissa_bits) + steps, largest + 1);
  }
};

constexpr NarrowFloat kE4M3{4, 3, 0x7e, false}, kHalf{5, 10, 0x7bff, true}, kBrain{8, 7, 0x7f7f, true};

template <class T>
T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T, class From>
void write(void* to, From value) {
  const auto narrowed = static_cast<T>(value);
  std::memcpy(to, &narrowed, sizeof(T));
}

float as_float(Scalar value) {
  return std::visit([](auto x) { return static_cast<float>(x); }, value);
}

}  // namespace

size_t size_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].bytes; }
std::string_view name_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].name; }

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

double as_double(Scalar value) {
  return std::visit([](auto x) { return static_cast<double>(x); }, value);
}

int64_t as_int(Scalar value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return *integer;
  const double real = std::get<double>(value);
  return std::fabs(real) < 0x1p63 ? static_cast<int64_t>(real) : std::numeric_limits<int64_t>::min();
}

Scalar load_scalar(DType dtype, const void* from) {
  switch (dtype) {
    case DType::Bool: return int64_t{read<uint8_t>(from) != 0};
    case DType::U8: return int64_t{read<uint8_t>(from)};
    case DType::I8: return int64_t{read<int8_t>(from)};
    case DType::I16: return int64_t{read<int16_t>(from)};
    case DType::I32: return int64_t{read<int32_t>(from)};
    case DType::I64: return read<int64_t>(from);
    case DType::F8E4M3: return kE4M3.decode(read<uint8_t>(from));
    case DType::F16: return kHalf.decode(read<uint16_t>(from));
    case DType::BF16: return kBrain.decode(read<uint16_t>(from));
    case DType::F32: return double{read<float>(from)};
    default: return read<double>(from);
  }
}

void store_scalar(DType dtype, Scalar value, void* to) {
  switch (dtype) {
    case DType::Bool: return write<uint8_t>(to, as_double(value) != 0);
    case DType::U8:
    case DType::I8: return write<uint8_t>(to, as_int(value));
    case DType::I16: return write<uint16_t>(to, as_int(value));
    case DType::I32: return write<uint32_t>(to, as_int(value));
    case DType::I64: return write<int64_t>(to, as_int(value));
    case DType::F8E4M3: return write<uint8_t>(to, kE4M3.encode(as_float(value)));
    case DType::F16: return write<uint16_t>(to, kHalf.encode(as_float(value)));
    case DType::BF16: return write<uint16_t>(to, kBrain.encode(as_float(value)));
    case DType::F32: return write<float>(to, as_float(value));
    default: return write<double>(to, as_double(value));
  }
}

Scalar round_to(DType dtype, Scalar value) {
  std::array<std::byte, 8> bytes{};
  store_scalar(dtype, value, bytes.data());
  return load_scalar(dtype, bytes.data());
}

Scalar saturate_to(DType dtype, float value) {
  if (dtype == DType::F8E4M3) return round_to(dtype, double{std::clamp(value, -448.0F, 448.0F)});
  const float lowest = dtype == DType::I8 ? -128 : 0;
  return std::isnan(value) ? 0 : static_cast<int64_t>(std::nearbyint(std::clamp(value, lowest, lowest + 255)));
}

}  // namespace cupola
