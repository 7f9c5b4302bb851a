// Random numbers: a hash of a key that changes on every call, and of each element's position.
#include <numbers>

#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

Value top_bits(Value x, int count) { return binary(Op::ShiftRight, x, 64 - count) & ((int64_t{1} << count) - 1); }

// One step of SplitMix64.
Value scramble(Value counter) {
  Value x = (counter + 1) * static_cast<int64_t>(0x9e3779b97f4a7c15);
  x = (x ^ top_bits(x, 34)) * static_cast<int64_t>(0xbf58476d1ce4e5b9);
  x = (x ^ top_bits(x, 37)) * static_cast<int64_t>(0x94d049bb133111eb);
  return x ^ top_bits(x, 33);
}

Value random_bits(Call& c, const Shape& shape) {
  return scramble(scramble(c.random_key()) + c.builder().index(shape, dot(axes_of(shape), dense_strides(shape))));
}

// In [0, 1), with no more bits than `dtype` holds, so that nothing rounds up to 1.
Value uniform(Call& c, const Shape& shape, DType dtype) {
  const int bits = dtype == DType::F64 ? 53 : dtype == DType::F16 ? 11 : dtype == DType::BF16 ? 8 : 24;
  return cast(top_bits(random_bits(c, shape), bits), compute_type(dtype)) / (int64_t{1} << bits);
}

Shape result_shape(Call& c) { return c.has("size") ? c.shape("size") : c.alias()->shape(); }
DType result_dtype(Call& c, DType otherwise) { return c.dtype(c.has("self") ? c.alias()->dtype() : otherwise); }

Value draw_uniform(Call& c) {
  const DType dtype = result_dtype(c, DType::F32);
  const double low = c.real("from", 0), high = c.real("to", 1);
  return cast(uniform(c, result_shape(c), dtype) * (high - low) + low, dtype);
}

// By the Box-Muller transform.
Value draw_normal(Call& c) {
  Shape shape = c.has("size") || c.has("self") ? result_shape(c) : Shape{};
  for (const Name name : {"mean", "std"}) {
    if (c[name].is_tensor()) shape = common_shape(c.builder(), shape, c.alias(name)->shape());
  }
  const DType dtype = result_dtype(c, float_type(c.promoted_type({"mean", "std"}))), wide = compute_type(dtype);
  const Value radius = unary(Op::Sqrt, -2 * logarithm(1 - uniform(c, shape, wide)));
  Value x = radius * unary(Op::Cos, uniform(c, shape, wide) * (2 * std::numbers::pi));
  if (c.has("std")) x = x * expand(c.operand("std", wide), shape);
  if (c.has("mean")) x = x + expand(c.operand("mean", wide), shape);
  return cast(x, dtype);
}

Value draw_integers(Call& c) {
  const Value low = size_value(c.builder(), c.size("low", 0), DType::I64), span = c.operand("high", DType::I64) - low;
  const Value bits = random_bits(c, result_shape(c)) & highest(DType::I64);
  return cast(low + binary(Op::Rem, bits, span), result_dtype(c, DType::I64));
}

Value bernoulli(Call& c) {
  const Value chance = c.in_place() && !c.has("p") ? c.builder().fill(DType::F32, {}, 0.5)
                                                   : c.operand(c.has("p") ? "p" : "self", DType::F32);
  return cast(less(uniform(c, c.alias()->shape(), DType::F32), expand(chance, c.alias()->shape())), c.alias()->dtype());
}

// Finite and above zero.
Value exponential_noise(Call& c, const Shape& shape) {
  return -logarithm(maximum(uniform(c, shape, DType::F32), 0x1p-25));
}

// The classes whose exponential clocks, running at their probabilities, ring first.
Value multinomial(Call& c) {
  const Expr samples = c.shape("num_samples").at(0);
  Value rates = widen(c.self());
  const int axis = rates.rank() - 1;
  const bool independent = c.flag("replacement") || samples == 1;
  if (independent) {
    rates = expand(unsqueeze(rates, axis), joined(sizes_between(rates, 0, axis), {samples, rates.size(-1)}));
  }
  const Value order = argsort(rates / cast(exponential_noise(c, rates.shape()), rates.dtype()), rates.rank() - 1, true);
  if (independent) return remove_axes(order, {axis + 1});
  require_at_most(c.builder(), samples, rates.size(axis));
  return slice(order, axis, 0, samples);
}

// Dropout changes nothing in evaluation.
Item dropout(Call& c) {
  if (c.flag("train", true) && c.real("p") > 0) refuse_training();
  if (c.op() != "native_dropout") return c.alias();
  return tuple({c.self(), c.builder().fill(DType::Bool, c.alias()->shape(), int64_t{1})});
}

constexpr Operator kOperators[] = {
    {"rand", "size,dtype", draw_uniform},
    {"rand_like", "self,dtype", draw_uniform},
    {"uniform", "self,from,to", draw_uniform},
    {"randn", "size,dtype", draw_normal},
    {"randn_like", "self,dtype", draw_normal},
    {"normal normal_functional", "self,mean,std,size,dtype", draw_normal},
    {"randint", "low,high,size,dtype", draw_integers},
    {"randint_like", "self,low,high,dtype", draw_integers},
    {"randperm", "n,dtype",
     [](Call& c) { return cast(argsort(random_bits(c, c.shape("n")), 0, false), c.dtype(DType::I64)); }},
    {"exponential", "self,lambd",
     [](Call& c) { return cast(exponential_noise(c, c.alias()->shape()) / c.real("lambd", 1), c.alias()->dtype()); }},
    {"multinomial", "self,num_samples,replacement", multinomial},
    {"bernoulli", "self,p", bernoulli},
    {"dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout", "self|input,p,train", dropout},
};

}  // namespace

Operators random_operators() { return kOperators; }

}  // namespace cupola::lowering
