#include "passes/narrow_weights.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "passes/linear.hpp"

namespace cupola {
namespace {

// Kernels read sixteen bytes at a time. With fewer channels or columns there is little work to save.
constexpr int64_t kLeastWidth = 16;

Expr columns_of(const Shape& weight) { return weight[weight.size() == 3 ? 1 : 0]; }

Value as_matrix(Value weight) {
  const Expr columns = columns_of(weight.shape());
  return cast(reshape(weight, {columns, floor_div(element_count(weight.shape()), columns)}), DType::F32);
}

Value with(Op op, Value x, double number) { return apply(op, {x, fill_like(x, number)}); }

NarrowWeights by_columns(Value weight, Value scales, DType dtype) {
  const Value values = saturate(as_matrix(weight) / reshape(scales, {scales.size(0), 1}), dtype);
  return {reshape(values, weight.shape()), reshape(scales, {scales.size(0)})};
}

// Each group's extreme weight becomes -8, so that all sixteen values are of use.
NarrowWeights four_bits(Value weight, DType activations) {
  const Expr columns = weight.size(1), depth = weight.size(2), count = floor_div(depth, kWeightGroup);
  const Value groups = reshape(as_matrix(weight), {columns, count, kWeightGroup});
  const Value high = reduce(Op::Max, groups, {2}), low = reduce(Op::Min, groups, {2});
  const Value scales = cast(with(Op::Div, select(apply(Op::Less, {-low, high}), high, low), -8), activations);
  const Value rounded = cast(scales, DType::F32);
  const Value steps = groups / select(with(Op::Equal, rounded, 0), fill_like(rounded, 1.0), rounded);
  const Value nibbles = with(Op::Min, with(Op::Max, with(Op::Add, apply(Op::Round, {steps}), 8), 0), 15);
  const auto half = [&](int first) { return slice(nibbles, 2, first, kWeightGroup / 2, 2); };
  return {reshape(saturate(half(0) + with(Op::Mul, half(1), 16), DType::U8), {1, columns, floor_div(depth, 2)}),
          reshape(scales, {1, columns, count})};
}

// The scale of which all these values are multiples, from -128 to 127, but for rounding.
std::optional<double> common_step(const std::vector<double>& values, double rounding) {
  const auto [low, high] = std::ranges::minmax(values);
  const double extreme = -low > high ? low : high;
  if (extreme == 0) return 1;
  for (int steps = 128; steps > 0; --steps) {
    const double step = extreme / -steps;
    const auto fits = [&](double value) {
      const double multiple = value / step, whole = std::round(multiple);
      return whole < 128 && std::abs(multiple - whole) <= rounding * std::abs(whole);
    };
    if (std::ranges::all_of(values, fits)) return step;
  }
  return std::nullopt;
}

}  // namespace

bool suits_format(NodeRef product, WeightFormat format) {
  const Shape& weight = product.input(1)->shape;
  if (product.is(Prim::Conv) && (product->as<ConvAttr>().groups != 1 || weight.size() != 4)) return false;
  return std::ranges::all_of(std::span(weight).subspan(1), &Expr::is_constant) && weight.back() != 0 &&
         exact_div(weight.back(), format == WeightFormat::Int4 ? kWeightGroup : kLeastWidth) &&
         provably_less_equal(kLeastWidth, columns_of(weight));
}

std::optional<QuantiseAttr> narrow_mark(NodeRef product) {
  if (!has_constant_weight(product) || product.is(Prim::NormMatMul)) return std::nullopt;
  const auto* mark = std::get_if<QuantiseAttr>(&product.input(0).source()->attr);
  if (mark == nullptr || mark->weights == WeightFormat::Float || (!mark->values && product.is(Prim::Conv))) {
    return std::nullopt;
  }
  return suits_format(product, mark->weights) ? std::optional(*mark) : std::nullopt;
}

bool can_join(const QuantiseAttr& a, const QuantiseAttr& b) {
  const auto is_plain = [](const QuantiseAttr& mark) {
    return mark.values && mark.weights != WeightFormat::Float && mark.zero_point == 0 && !mark.from_model;
  };
  return is_plain(a) && is_plain(b) && a.values == b.values;
}

NarrowWeights narrow_weights(Value weight, WeightFormat format, DType activations) {
  if (format == WeightFormat::Int4) return four_bits(weight, activations);
  const bool is_fp8 = format == WeightFormat::Fp8;
  const Value largest = reduce(Op::Max, apply(Op::Abs, {as_matrix(weight)}), {1});
  const Value scales = with(Op::Max, with(Op::Div, largest, is_fp8 ? 448 : 127), std::numeric_limits<float>::min());
  return by_columns(weight, scales, is_fp8 ? DType::F8E4M3 : DType::I8);
}

std::optional<NarrowWeights> exact_int8_weights(Value weight) {
  const auto [tensor, name] = weight.node().as<ConstantAttr>();
  const int64_t columns = columns_of(weight.shape()).constant(), depth = tensor.count() / columns;
  // Scales that were folded into the weights have rounded them once more, and the extreme one is rounded too.
  const double rounding = tensor.dtype == DType::F32 ? 0x1p-20 : tensor.dtype == DType::F16 ? 0x1p-9 : 0x1p-6;
  const Tensor scales = Tensor::allocate(DType::F32, {columns});
  std::vector<double> values(depth);
  for (int64_t column = 0; column < columns; ++column) {
    for (int64_t k = 0; k < depth; ++k) values[k] = as_double(tensor.at(column * depth + k));
    const std::optional<double> step = common_step(values, rounding);
    if (!step) return std::nullopt;
    scales.set(column, *step);
  }
  return by_columns(weight, weight.builder->constant(scales, name), DType::I8);
}

}  // namespace cupola
