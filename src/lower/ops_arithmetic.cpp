// Arithmetic and the functions of mathematics, element by element.
#include <cmath>
#include <numbers>

#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

using std::numbers::ln2;
using std::numbers::pi;

std::array<Value, 2> operands(Call& c, DType dtype) {
  return broadcast(c.operand("self", dtype), c.operand("other", dtype));
}

std::array<Value, 2> promoted(Call& c) { return operands(c, c.promoted_type({"self", "other"})); }

// For formulas of several steps on two floats.
template <Value (*formula)(Value, Value)>
Value on_floats(Call& c) {
  const DType dtype = float_type(c.promoted_type({"self", "other"}));
  const auto [a, b] = operands(c, dtype);
  return cast(formula(widen(a), widen(b)), dtype);
}

template <Op op>
Value float_function(Call& c) {
  return unary(op, cast(c.self(), float_type(c.self().dtype())));
}

template <Op op>
Value rounding(Call& c) {
  return is_float(c.self().dtype()) ? unary(op, c.self()) : c.self();
}

Value times(Value a, Value b) { return a.dtype() == DType::Bool ? a & b : a * b; }

Value add_scaled(Call& c, Op op, Value a, Value b) {
  const DType dtype = a.dtype();
  if (c.is_default("alpha", 1)) return dtype == DType::Bool && op == Op::Add ? a | b : binary(op, a, b);
  if (dtype == DType::Bool) return a | (b & c.operand("alpha", dtype));
  const DType wide = compute_type(dtype);
  return cast(binary(op, cast(a, wide), cast(b, wide) * c.operand("alpha", wide)), dtype);
}

// Eager's kernels can take a tensor with no axes as they take a number, without rounding it to the result's 16 bits.
template <class Formula>
Value arithmetic(Call& c, DType dtype, Formula formula) {
  const auto is_finer = [&](Name name) {
    if (!c[name].is_tensor()) return false;
    const Value x = c.tensor(name);
    return x.rank() == 0 && x.dtype() != dtype;
  };
  const auto [a, b] = operands(c, is_half(dtype) && (is_finer("self") || is_finer("other")) ? DType::F32 : dtype);
  return cast(formula(a, b), dtype);
}

template <Op op, bool kReversed = false>
Value add(Call& c) {
  return arithmetic(c, c.promoted_type({"self", "other"}),
                    [&](Value a, Value b) { return kReversed ? add_scaled(c, op, b, a) : add_scaled(c, op, a, b); });
}

Value divide(Call& c) {
  const std::string mode = c.text("rounding_mode", c.op() == "floor_divide" ? "floor" : "");
  const DType dtype = c.promoted_type({"self", "other"});
  return arithmetic(c, mode.empty() ? float_type(dtype) : dtype, [&](Value a, Value b) {
    if (mode == "floor") return floor_divide(a, b);
    return mode == "trunc" && is_float(dtype) ? unary(Op::Trunc, a / b) : a / b;
  });
}

// By repeated squaring, so that no bit is lost in a float.
Value integer_power(Value base, Value exponent) {
  const Value one = fill_like(base, int64_t{1});
  const bool known = exponent.node().prim == Prim::Fill && as_int(exponent.node().as<Scalar>()) >= 0;
  const int64_t bits = known ? as_int(exponent.node().as<Scalar>()) : as_int(highest(base.dtype()));
  Value result = one, factor = base;
  for (int bit = 0; (bits >> bit) != 0; ++bit, factor = square(factor)) {
    if (((bits >> bit) & 1) == 0) continue;
    result = result * (known ? factor : where(differs(exponent & (int64_t{1} << bit), 0), factor, one));
  }
  return known ? result : where(less(exponent, 0) & differs(magnitude(base), 1), 0, result);
}

Value raise_to_power(Call& c) {
  const DType dtype = c.op() == "float_power" ? DType::F64 : c.promoted_type({"self", "other"});
  const auto [base, exponent] = operands(c, dtype);
  if (dtype == DType::Bool) return base | ~exponent;
  if (!is_float(dtype)) return integer_power(base, exponent);
  const auto* number = c["other"].get<Number>();
  if (number && number->constant) return cast(power(widen(base), as_double(*number->constant)), dtype);
  return binary(Op::Pow, base, exponent);
}

template <Op op>
Value ignoring_nan(Call& c) {
  const auto [a, b] = promoted(c);
  return where(is_nan(a), b, where(is_nan(b), a, binary(op, a, b)));
}

template <Op op>
Value plain(Call& c) {
  const auto [a, b] = promoted(c);
  return binary(op, a, b);
}

Value clamp(Call& c) {
  const DType dtype = c.promoted_type({"self", "min", "max"});
  Value x = c.operand("self", dtype);
  for (const Name bound : {"min", "max"}) {
    if (!c.has(bound)) continue;
    const auto [value, limit] = broadcast(x, c.element(bound, dtype));
    x = binary(bound == "min" ? Op::Max : Op::Min, value, limit);
  }
  return x;
}

Value round_to_decimals(Call& c) {
  const double decimals = c.real("decimals", 0), scale = std::pow(10.0, std::abs(decimals));
  if (decimals == 0 || !is_float(c.self().dtype())) return rounding<Op::Round>(c);
  const Value x = widen(c.self());
  return cast(decimals > 0 ? unary(Op::Round, x * scale) / scale : unary(Op::Round, x / scale) * scale,
              c.self().dtype());
}

Value sign(Call& c) {
  const Value x = c.self();
  return x.dtype() == DType::Bool ? x : cast(less(0, x), x.dtype()) - cast(less(x, 0), x.dtype());
}

// True for -0 too.
Value is_negative(Value x) { return is_float(x.dtype()) ? less(x, 0) | less(1 / x, 0) : less(x, 0); }

Value lerp(Call& c) {
  const DType dtype = c.promoted_type({"self", "end", "weight"}), wide = compute_type(dtype);
  const auto [start, end, weight] =
      broadcast(c.operand("self", wide), c.operand("end", wide), c.operand("weight", wide));
  return cast(where(less(magnitude(weight), 0.5), start + weight * (end - start), end - (end - start) * (1 - weight)),
              dtype);
}

template <Op op>
Value add_combined(Call& c) {
  const DType dtype = c.promoted_type({"self", "tensor1", "tensor2"}), wide = compute_type(dtype);
  const auto [x, a, b] = broadcast(c.operand("self", wide), c.operand("tensor1", wide), c.operand("tensor2", wide));
  return cast(x + binary(op, c.has("value") ? a * c.operand("value", wide) : a, b), dtype);
}

Value log_add_exp(Value a, Value b) {
  const Value gap = where(equals(a, b), 0.0, magnitude(a - b));
  return maximum(a, b) + unary(Op::Log1p, exponential(-gap));
}

Value log_add_exp2(Value a, Value b) { return log_add_exp(a * ln2, b * ln2) / ln2; }

// Scaled, so that the squares cannot overflow.
Value hypotenuse(Value a, Value b) {
  const Value large = maximum(magnitude(a), magnitude(b)), small = minimum(magnitude(a), magnitude(b));
  const Value length = where(equals(large, 0), 0.0, large * unary(Op::Sqrt, 1 + square(small / large)));
  return where(equals(magnitude(a), kInfinity) | equals(magnitude(b), kInfinity), kInfinity, length);
}

Value copy_sign(Value a, Value b) { return where(is_negative(b), -magnitude(a), magnitude(a)); }
Value arctangent(Value a, Value b) { return binary(Op::Atan2, a, b); }
Value x_log_y(Value x, Value y) { return where(equals(x, 0) & ~is_nan(y), 0.0, x * logarithm(y)); }
Value x_log1p_y(Value x, Value y) { return where(equals(x, 0) & ~is_nan(y), 0.0, x * unary(Op::Log1p, y)); }
Value load_exponent(Value x, Value y) { return x * binary(Op::Pow, 2.0, y); }

Value nan_to_num(Call& c) {
  const Value x = c.self();
  if (!is_float(x.dtype())) return x;
  const double largest = x.dtype() == DType::F16    ? 65504
                         : x.dtype() == DType::BF16 ? 0x1.fep127
                         : x.dtype() == DType::F32  ? std::numeric_limits<float>::max()
                                                    : std::numeric_limits<double>::max();
  const Value finite = where(equals(x, kInfinity), c.real("posinf", largest),
                             where(equals(x, -kInfinity), c.real("neginf", -largest), x));
  return where(is_nan(x), c.real("nan", 0), finite);
}

// Models take the floor of these, so a whole power of the base must give a whole number.
Value logarithm_to(Value x, double base) {
  const Value near = logarithm(x) / std::log(base), whole = unary(Op::Round, near);
  return where(equals(binary(Op::Pow, base, whole), x), whole, near);
}

Value logit(Call& c, Value x) {
  if (c.has("eps")) x = where(less(x, c.real("eps")), c.real("eps"), minimum(x, 1 - c.real("eps")));
  return logarithm(x / (1 - x));
}

constexpr Operator kOperators[] = {
    {"add", "self,other,alpha", add<Op::Add>},
    {"sub subtract", "self,other,alpha", add<Op::Sub>},
    {"rsub", "self,other,alpha", add<Op::Sub, true>},
    {"mul multiply", "self,other",
     [](Call& c) {
       return arithmetic(c, c.promoted_type({"self", "other"}), times);
     }},
    {"div divide true_divide floor_divide", "self,other,rounding_mode", divide},
    {"remainder", "self,other",
     [](Call& c) {
       auto [a, b] = promoted(c);
       return floor_remainder(a, b);
     }},
    {"fmod", "self,other", plain<Op::Rem>},
    {"pow float_power", "self,other|exponent", raise_to_power},
    {"maximum", "self,other", plain<Op::Max>},
    {"minimum", "self,other", plain<Op::Min>},
    {"fmax", "self,other", ignoring_nan<Op::Max>},
    {"fmin", "self,other", ignoring_nan<Op::Min>},
    {"clamp clip clamp_min", "self,min,max", clamp},
    {"clamp_max", "self,max", clamp},
    {"lerp", "self,end,weight", lerp},
    {"addcmul", "self,tensor1,tensor2,value", add_combined<Op::Mul>},
    {"addcdiv", "self,tensor1,tensor2,value", add_combined<Op::Div>},
    {"atan2 arctan2", "self,other", on_floats<arctangent>},
    {"hypot", "self,other", on_floats<hypotenuse>},
    {"copysign", "self,other", on_floats<copy_sign>},
    {"logaddexp", "self,other", on_floats<log_add_exp>},
    {"logaddexp2", "self,other", on_floats<log_add_exp2>},
    {"xlogy special_xlogy", "self,other", on_floats<x_log_y>},
    {"special_xlog1py", "self,other", on_floats<x_log1p_y>},
    {"ldexp", "self,other", on_floats<load_exponent>},
    {"neg negative", "self", [](Call& c) { return -c.self(); }},
    {"abs absolute", "self", [](Call& c) { return c.self().dtype() == DType::Bool ? c.self() : magnitude(c.self()); }},
    {"square", "self",
     [](Call& c) { return square(c.self().dtype() == DType::Bool ? cast(c.self(), DType::I64) : c.self()); }},
    {"sign sgn", "self", sign},
    {"signbit", "self", [](Call& c) { return is_negative(c.self()); }},
    {"floor", "self", rounding<Op::Floor>},
    {"ceil", "self", rounding<Op::Ceil>},
    {"trunc fix", "self", rounding<Op::Trunc>},
    {"round special_round", "self,decimals", round_to_decimals},
    {"nan_to_num", "self,nan,posinf,neginf", nan_to_num},
    {"sqrt", "self", float_function<Op::Sqrt>},
    {"rsqrt", "self", float_function<Op::Rsqrt>},
    {"exp", "self", float_function<Op::Exp>},
    {"expm1 special_expm1", "self", float_function<Op::Expm1>},
    {"log", "self", float_function<Op::Log>},
    {"log1p special_log1p", "self", float_function<Op::Log1p>},
    {"sin", "self", float_function<Op::Sin>},
    {"cos", "self", float_function<Op::Cos>},
    {"tan", "self", float_function<Op::Tan>},
    {"asin arcsin", "self", float_function<Op::Asin>},
    {"acos arccos", "self", float_function<Op::Acos>},
    {"atan arctan", "self", float_function<Op::Atan>},
    {"sinh", "self", float_function<Op::Sinh>},
    {"cosh", "self", float_function<Op::Cosh>},
    {"tanh", "self", float_function<Op::Tanh>},
    {"asinh arcsinh", "self", float_function<Op::Asinh>},
    {"acosh arccosh", "self", float_function<Op::Acosh>},
    {"atanh arctanh", "self", float_function<Op::Atanh>},
    {"erf special_erf", "self", float_function<Op::Erf>},
    {"erfc special_erfc", "self", float_function<Op::Erfc>},
    {"lgamma special_gammaln", "self", float_function<Op::Lgamma>},
    {"sigmoid special_expit", "self", float_function<Op::Sigmoid>},
    {"frac", "self", Form::Float, [](Call&, Value x) { return x - unary(Op::Trunc, x); }},
    {"reciprocal", "self", Form::Float, [](Call&, Value x) { return 1 / x; }},
    {"log2", "self", Form::Float, [](Call&, Value x) { return logarithm_to(x, 2); }},
    {"log10", "self", Form::Float, [](Call&, Value x) { return logarithm_to(x, 10); }},
    {"exp2 special_exp2", "self", Form::Float, [](Call&, Value x) { return binary(Op::Pow, 2.0, x); }},
    {"deg2rad", "self", Form::Float, [](Call&, Value x) { return x * (pi / 180); }},
    {"rad2deg", "self", Form::Float, [](Call&, Value x) { return x * (180 / pi); }},
    {"sinc special_sinc", "self", Form::Float,
     [](Call&, Value x) { return where(equals(x, 0), 1.0, unary(Op::Sin, x * pi) / (x * pi)); }},
    {"special_ndtr", "self", Form::Float,
     [](Call&, Value x) { return 0.5 * unary(Op::Erfc, x * -(std::numbers::sqrt2 / 2)); }},
    {"special_entr", "self", Form::Float, [](Call&, Value x) { return where(less(x, 0), -kInfinity, -x_log_y(x, x)); }},
    {"logit special_logit", "self,eps", Form::Float, logit},
};

}  // namespace

Operators arithmetic_operators() { return kOperators; }

}  // namespace cupola::lowering
