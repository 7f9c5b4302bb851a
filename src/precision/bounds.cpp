#include "precision/bounds.hpp"

#include <algorithm>
#include <cmath>

#include "precision/row_patterns.hpp"

namespace cupola::precision {
namespace {

bool may_be_zero(const Bounds& x) { return x.low <= 0 && x.high >= 0; }

// For a function whose extremes lie at the ends of its operands' bounds. So do its NaNs, if it has any.
template <class Function>
Bounds at_corners(const Bounds& a, const Bounds& b, Function function) {
  Bounds result{kInfinite, -kInfinite, a.nan || b.nan};
  for (const double first : {a.low, a.high}) {
    for (const double second : {b.low, b.high}) {
      const double value = function(first, second);
      if (std::isnan(value)) return kUnknown;
      result = either(result, {value, value});
    }
  }
  return result;
}

Bounds at_ends(const Bounds& x, double (*function)(double)) {
  return at_corners(x, {}, [&](double value, double /*unused*/) { return function(value); });
}

Bounds magnitude(const Bounds& x) { return {std::max({x.low, -x.high, 0.0}), std::max(-x.low, x.high), x.nan}; }

Bounds product(const Bounds& a, const Bounds& b) {
  if ((may_be_zero(a) && b.may_be_infinite()) || (may_be_zero(b) && a.may_be_infinite())) return kUnknown;
  return at_corners(a, b, std::multiplies());
}

bool is_square(NodeRef x) { return x.is(Op::Mul) && x->inputs[0] == x->inputs[1]; }

Bounds multiplied(NodeRef x, const Bounds& a, const Bounds& b) {
  if (is_square(x)) return at_ends(magnitude(a), [](double v) { return v * v; });
  // Where the square overflows, the third factor is not zero.
  const bool is_cube = is_square(x.input(0)) && x.input(0)->inputs[0] == x->inputs[1];
  return is_cube && a.may_be_infinite() ? Bounds{b.low < 0 ? -kInfinite : 0, kInfinite, b.nan} : product(a, b);
}

Bounds power(NodeRef x, const Bounds& base, const Bounds& exponent) {
  const double whole = x.input(1).fill_value().value_or(0);
  if (whole >= 1 && whole == std::round(whole)) {
    const double largest = std::pow(magnitude(base).high, whole);
    return {base.low >= 0 || std::fmod(whole, 2) == 0 ? 0 : -largest, largest, base.nan};
  }
  if (base.low < 0 || (base.low == 0 && exponent.low < 0)) return kUnknown;
  return at_corners(base, exponent, [](double a, double b) { return std::pow(a, b); });
}

Bounds pointwise(NodeRef x, std::span<const Bounds> known) {
  if (const std::optional<Norm> norm = as_norm(x)) {
    return {-norm->largest, norm->largest, !known[norm->values.id()].is_finite()};
  }
  const Bounds &a = known[x->inputs[0]], &b = known[x->inputs.back()];
  if (const std::optional<NodeRef> sum = averaged_sum(x); sum && a.is_finite()) return known[(*sum)->inputs[0]];
  const bool not_finite = !a.is_finite();
  switch (x->as<Op>()) {
    case Op::Neg: return {-a.high, -a.low, a.nan};
    case Op::Abs: return magnitude(a);
    case Op::Floor:
    case Op::Ceil:
    case Op::Round:
    case Op::Trunc: return {std::floor(a.low), std::ceil(a.high), a.nan};
    case Op::Sqrt: return at_ends(a, std::sqrt);
    case Op::Rsqrt: return a.low > 0 ? Bounds{1 / std::sqrt(a.high), 1 / std::sqrt(a.low), a.nan} : kUnknown;
    case Op::Exp: return at_ends(a, std::exp);
    case Op::Expm1: return at_ends(a, std::expm1);
    case Op::Log: return at_ends(a, std::log);
    case Op::Log1p: return at_ends(a, std::log1p);
    case Op::Sin:
    case Op::Cos: return {-1, 1, not_finite};
    case Op::Tanh: return at_ends(a, std::tanh);
    case Op::Erf: return at_ends(a, std::erf);
    case Op::Erfc: return {0, 2, a.nan};
    case Op::Sigmoid: return {0, 1, a.nan};
    case Op::Atan:
    case Op::Atan2: return {-4, 4, a.nan || b.nan};
    case Op::Gelu: return {-1, std::max(a.high, 0.0), not_finite};
    case Op::Pow: return power(x, a, b);
    case Op::Add: return at_corners(a, b, std::plus());
    case Op::Sub: {
      const Bounds difference = at_corners(a, b, std::minus());
      return subtracted_maximum(x) ? Bounds{difference.low, 0, difference.nan} : difference;
    }
    case Op::Mul: return multiplied(x, a, b);
    case Op::Div: return may_be_zero(b) ? kUnknown : at_corners(a, b, std::divides());
    case Op::Rem: return may_be_zero(b) || b.nan || not_finite ? kUnknown : either(a, {0, 0});
    case Op::Min: return {std::min(a.low, b.low), std::min(a.high, b.high), a.nan || b.nan};
    case Op::Max: return {std::max(a.low, b.low), std::max(a.high, b.high), a.nan || b.nan};
    case Op::Select: return a.high == 0 ? b : either(known[x->inputs[1]], b);
    default: return kUnknown;
  }
}

// Of one term or more, up to `count`.
Bounds combined(Op op, const Bounds& terms, double count) {
  if (op == Op::Min || op == Op::Max) return terms;
  if (!terms.is_finite()) return kUnknown;
  if (op == Op::Add) return {std::min(terms.low, terms.low * count), std::max(terms.high, terms.high * count)};
  // An overflow on the way may meet a zero.
  const double largest = std::pow(std::max(magnitude(terms).high, 1.0), count);
  return largest < finite_values(DType::F32).high ? Bounds{terms.low >= 0 ? 0 : -largest, largest} : kUnknown;
}

Bounds reduced(NodeRef x, const Bounds& terms) {
  const auto& [op, axes] = x->as<ReduceAttr>();
  Bounds result = combined(op, terms, most_terms(x));
  if (op != Op::Add) return result;
  if (is_softmax_divisor(x)) result.low = 1;
  const auto may_be_empty = [&](int axis) { return x.input(0)->shape[axis].range().min <= 0; };
  return std::ranges::any_of(axes, may_be_empty) ? either(result, {0, 0}) : result;
}

Bounds of_operands(NodeRef x, size_t count, std::span<const Bounds> known) {
  Bounds result = known[x->inputs[0]];
  for (size_t i = 1; i < count; ++i) result = either(result, known[x->inputs[i]]);
  return result;
}

Bounds rounded(const QuantiseAttr& attr, const Bounds& wide) {
  if (!attr.values) return wide;
  const Bounds steps = finite_values(*attr.values);
  return {wide.low >= 0 ? 0 : (steps.low - attr.zero_point) * attr.scale, (steps.high - attr.zero_point) * attr.scale,
          wide.nan && is_float(*attr.values)};
}

Bounds of_product(NodeRef x, std::span<const Bounds> known, const std::optional<WeightSums>& weights) {
  const Bounds a = either(known[x->inputs[0]], {0, 0});
  if (!a.is_finite()) return kUnknown;
  if (!weights) {
    const Expr depth = element_count(std::span(x.input(1)->shape).subspan(x.is(Prim::Conv) ? 1 : 2));
    return combined(Op::Add, product(a, known[x->inputs[1]]), largest_size(depth));
  }
  const auto [positive, negative] = *weights;
  if (!std::isfinite(positive + negative)) return kUnknown;
  // Rounding at most doubles a narrow weight.
  const double slack = x.input(0).source().is(Prim::Quantise) ? 2 : 1.01;
  return {slack * (positive * a.low - negative * a.high), slack * (positive * a.high - negative * a.low)};
}

// Its scores and its sums are in F32.
Bounds of_attention(NodeRef x, std::span<const Bounds> known) {
  const Bounds mask = x->inputs.size() > 3 ? known[x->inputs[3]] : Bounds{};
  if (!of_operands(x, 3, known).is_finite() || mask.nan || mask.high == kInfinite) return kUnknown;
  const auto largest = [&](int operand) { return magnitude(known[x->inputs[operand]]).high; };
  const double scale = std::max(std::abs(x->as<AttentionAttr>().scale), 1.0);
  const double scores = largest(0) * largest(1) * largest_size(x.input(0)->shape[3]) * scale;
  const double sums = largest(2) * largest_size(x.input(2)->shape[1]);
  return 4 * std::max(scores, sums) < finite_values(DType::F32).high ? either(known[x->inputs[2]], {0, 0}) : kUnknown;
}

// As if nothing overflowed.
Bounds exactly(NodeRef x, std::span<const Bounds> known, const std::optional<WeightSums>& weights) {
  switch (x->prim) {
    case Prim::Pointwise: return pointwise(x, known);
    case Prim::Cast:
    case Prim::Gather: return known[x->inputs[0]];
    case Prim::Concat: return of_operands(x, x->inputs.size(), known);
    case Prim::Quantise: return rounded(x->as<QuantiseAttr>(), known[x->inputs[0]]);
    case Prim::Scatter: {
      const std::optional<Op> op = x->as<ScatterAttr>().combine;
      const Bounds terms = of_operands(x, 2, known);
      return op ? combined(*op, terms, 1 + largest_size(element_count(x.input(1)->shape))) : terms;
    }
    case Prim::Reduce: return reduced(x, known[x->inputs[0]]);
    case Prim::Scan: {
      const auto [op, axis] = x->as<ScanAttr>();
      return combined(op, known[x->inputs[0]], largest_size(x->shape[axis]));
    }
    case Prim::MatMul:
    case Prim::Conv: return of_product(x, known, weights);
    case Prim::Attention: return of_attention(x, known);
    default: return kUnknown;
  }
}

// Integers are truncated, and wrap.
Bounds as_integers(const Bounds& x, DType dtype) {
  const Bounds all = finite_values(dtype);
  return either(x, all) == all ? Bounds{std::floor(x.low), std::ceil(x.high)} : all;
}

Bounds as_stored(const Bounds& x, DType dtype) {
  const double largest = finite_values(dtype).high;
  // A small bound may round to zero, and a large one to an infinity.
  const auto stored = [&](double bound) {
    return std::abs(bound) < 1 || std::abs(bound) > largest ? as_double(round_to(dtype, bound)) : bound;
  };
  const double low = stored(x.low), high = stored(x.high);
  if (std::isnan(low) || std::isnan(high)) return kUnknown;  // FP8 has no infinities
  return {std::min(low, largest), std::max(high, -largest), x.nan};
}

// Attention asks whether a row of its mask is all -inf, which that of a finite mask is not.
bool is_never_equal(NodeRef x, std::span<const Bounds> known) {
  return x.is(Op::Equal) && x.input(1).fill_value() == -kInfinite && known[x->inputs[0]].low > -kInfinite;
}

Bounds of_number(double value) { return std::isnan(value) ? Bounds{0, 0, true} : Bounds{value, value}; }

template <class Number>
Bounds limits_of() {
  using Limits = std::numeric_limits<Number>;
  return {static_cast<double>(Limits::lowest()), static_cast<double>(Limits::max())};
}

}  // namespace

Bounds either(const Bounds& a, const Bounds& b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high), a.nan || b.nan};
}

Bounds finite_values(DType dtype) {
  switch (dtype) {
    case DType::Bool: return {0, 1};
    case DType::U8: return limits_of<uint8_t>();
    case DType::I8: return limits_of<int8_t>();
    case DType::I16: return limits_of<int16_t>();
    case DType::I32: return limits_of<int32_t>();
    case DType::I64: return limits_of<int64_t>();
    case DType::F8E4M3: return {-448, 448};
    case DType::F16: return {-65504, 65504};
    case DType::BF16: return {-0x1.fep127, 0x1.fep127};
    case DType::F32: return limits_of<float>();
    default: return limits_of<double>();
  }
}

Bounds bounds_of(const Tensor& tensor) {
  const int64_t count = tensor.count();
  Bounds result = count > 0 ? of_number(as_double(tensor.at(0))) : Bounds{};
  for (int64_t i = 1; i < count; ++i) result = either(result, of_number(as_double(tensor.at(i))));
  return result;
}

Bounds bounds_of(NodeRef x, std::span<const Bounds> known, DType held_in, const std::optional<WeightSums>& weights) {
  if (element_count(x->shape) == 0) return {};
  if (x.is(Prim::View)) return known[x->inputs[0]];
  if (x->dtype == DType::Bool) return {0, is_never_equal(x, known) ? 0.0 : 1.0};
  if (x.is(Prim::Fill)) return of_number(as_double(x->as<Scalar>()));
  if (x.is(Prim::Index)) {
    const Range range = x->as<Expr>().range();
    return {static_cast<double>(range.min), static_cast<double>(range.max)};
  }
  const Bounds result = exactly(x, known, weights);
  return is_float(x->dtype) ? as_stored(result, held_in) : as_integers(result, x->dtype);
}

}  // namespace cupola::precision
