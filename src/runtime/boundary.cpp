#include "runtime/boundary.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <functional>
#include <map>
#include <vector>

#include "ir/error.hpp"
#include "ir/expr.hpp"

namespace cupola {
namespace {

// In the order of DType.
constexpr std::array<uint8_t, 11> kTypeCodes = {CUPOLA_TYPE_BOOL,          CUPOLA_TYPE_UINT,  CUPOLA_TYPE_INT,
                                                CUPOLA_TYPE_INT,           CUPOLA_TYPE_INT,   CUPOLA_TYPE_INT,
                                                CUPOLA_TYPE_FLOAT8_E4M3FN, CUPOLA_TYPE_FLOAT, CUPOLA_TYPE_BFLOAT,
                                                CUPOLA_TYPE_FLOAT,         CUPOLA_TYPE_FLOAT};
static_assert(kTypeCodes.size() == static_cast<size_t>(DType::F64) + 1);

// Decides whether a distance is a sum of strides, each taken at most its own number of times.
class StrideSum {
 public:
  void add(const TensorRef& tensor) {
    const int64_t element = tensor.dtype.bits / 8;
    most_[1] += element - 1;
    std::vector<int64_t> strides(tensor.ndim);
    fill_strides(tensor, strides);
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      if (strides[axis] != 0) most_[std::abs(strides[axis]) * element] += tensor.shape[axis] - 1;
    }
  }

  bool may_reach(int64_t distance) {
    int64_t reach = 0;
    for (const auto& [stride, most] : most_) reach += stride * most;
    return may_reach(distance, most_.begin(), reach);
  }

 private:
  using Terms = std::map<int64_t, int64_t, std::greater<>>;

  bool may_reach(int64_t distance, Terms::const_iterator term, int64_t reach) {
    if (term == most_.end()) return distance == 0;
    if (--budget_ < 0) return true;
    const auto [stride, most] = *term;
    const int64_t rest = reach - stride * most;
    for (int64_t times = std::min(most, distance / stride); times >= 0 && distance - times * stride <= rest; --times) {
      if (may_reach(distance - times * stride, std::next(term), rest)) return true;
    }
    return false;
  }

  Terms most_;
  int budget_ = 100000;  // the problem is hard in general, though not for slices of one tensor
};

}  // namespace

std::string device_name(Device device) {
  if (device.type == CUPOLA_DEVICE_CPU) return "cpu";
  if (device.type == CUPOLA_DEVICE_CUDA) return fmt::format("cuda:{}", device.index);
  return fmt::format("DLPack device type {}", device.type);
}

cupola_dtype external_dtype(DType dtype) {
  return {kTypeCodes.at(static_cast<size_t>(dtype)), static_cast<uint8_t>(size_of(dtype) * 8), 1};
}

std::optional<DType> internal_dtype(cupola_dtype dtype) {
  for (size_t i = 0; i < kTypeCodes.size(); ++i) {
    const auto candidate = static_cast<DType>(i);
    if (dtype.code == kTypeCodes[i] && dtype.bits == size_of(candidate) * 8 && dtype.lanes == 1) return candidate;
  }
  return std::nullopt;
}

DType require_dtype(cupola_dtype dtype) {
  if (const auto known = internal_dtype(dtype)) return *known;
  fail(ErrorKind::Unsupported, "{} is not supported", dtype_name(dtype));
}

std::string dtype_name(cupola_dtype dtype) {
  if (const auto known = internal_dtype(dtype)) return std::string(name_of(*known));
  return fmt::format("DLPack type (code {}, bits {}, lanes {})", dtype.code, dtype.bits, dtype.lanes);
}

std::string lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

std::optional<DType> dtype_spelled(std::string_view spelling) {
  using enum DType;
  static constexpr std::array<std::pair<std::string_view, DType>, 20> kShortNames = {
      {{"float", F32},  {"f32", F32},  {"fp32", F32}, {"half", F16}, {"f16", F16},   {"fp16", F16},  {"bf16", BF16},
       {"double", F64}, {"f64", F64},  {"fp64", F64}, {"char", I8},  {"i8", I8},     {"u8", U8},     {"int", I32},
       {"i32", I32},    {"long", I64}, {"i64", I64},  {"b", Bool},   {"f8", F8E4M3}, {"fp8", F8E4M3}}};
  std::string name = lower_case(std::string(spelling));
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  for (const auto& [short_name, dtype] : kShortNames) {
    if (name == short_name) return dtype;
  }
  return dtype_named(name);
}

std::string shape_text(std::span<const int64_t> shape) { return to_string(Shape(shape.begin(), shape.end())); }

void fill_dense_strides(std::span<const int64_t> shape, std::span<const int32_t> order, std::span<int64_t> strides) {
  int64_t stride = 1;
  for (size_t place = shape.size(); place-- > 0;) {
    const size_t axis = order.empty() ? place : static_cast<size_t>(order[place]);
    strides[axis] = stride;
    stride *= shape[axis];
  }
}

void fill_strides(const TensorRef& tensor, std::span<int64_t> strides) {
  if (tensor.strides == nullptr) return fill_dense_strides(shape_of(tensor), {}, strides);
  std::copy_n(tensor.strides, tensor.ndim, strides.begin());
}

Footprint footprint_of(const TensorRef& tensor, std::span<const int32_t> order) {
  int64_t count = 1, below = 0, above = 0;
  int inner_axis = tensor.ndim;
  bool dense = true;
  for (int place = tensor.ndim - 1; place >= 0; --place) {
    const int axis = order.empty() ? place : order[place];
    const int64_t size = tensor.shape[axis];
    if (size == 0) return {};
    if (size == 1) continue;
    const int64_t stride = tensor.strides != nullptr ? tensor.strides[axis] : count;
    dense = dense && (tensor.strides != nullptr ? stride == count : axis < inner_axis);
    (stride < 0 ? below : above) += std::abs(stride) * (size - 1);
    count *= size;
    inner_axis = axis;
  }
  const size_t element = tensor.dtype.bits / 8;
  const auto origin = reinterpret_cast<uintptr_t>(address_of(tensor));
  return {origin - below * element, origin + (above + 1) * element, count * element, dense};
}

bool may_share_memory(const TensorRef& a, const TensorRef& b) {
  const Footprint first = footprint_of(a, {}), second = footprint_of(b, {});
  if (!first.meets(second)) return false;
  // A shared byte is some steps up from the bottom of one and some steps down from the top of the other.
  StrideSum steps;
  steps.add(a);
  steps.add(b);
  return steps.may_reach(static_cast<int64_t>(second.end - 1 - first.begin));
}

}  // namespace cupola
