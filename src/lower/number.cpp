#include "lower/number.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "ir/error.hpp"
#include "lower/values.hpp"

namespace cupola::lowering {
namespace {

using Name = std::string_view;

[[noreturn]] void refuse_as_size() {
  fail(ErrorKind::Unsupported, "one of its sizes depends on the contents of a tensor, or on inexact float arithmetic");
}

bool is_among(Name name, std::initializer_list<Name> names) { return std::ranges::count(names, name) > 0; }

DType common_type(Name name, const std::vector<Number>& operands) {
  if (is_among(name, {"truediv", "float", "sqrt"})) return DType::F64;
  DType dtype = is_among(name, {"and", "or", "not", "ite"}) ? DType::Bool : DType::I64;
  for (const Number& operand : operands) dtype = std::max(dtype, operand.dtype);
  return dtype;
}

DType type_of_result(Name name, DType common) {
  if (is_among(name, {"eq", "ne", "lt", "le", "gt", "ge", "not"})) return DType::Bool;
  return is_among(name, {"floor", "ceil", "trunc", "int"}) ? DType::I64 : common;
}

// What a size that was dynamic in the export, and is static now, needs on its way to another size.
std::optional<double> on_constants(Name name, double a, double b) {
  if (name == "add") return a + b;
  if (name == "sub") return a - b;
  if (name == "mul") return a * b;
  if (name == "truediv") return a / b;
  if (name == "pow") return std::pow(a, b);
  if (name == "sqrt") return std::sqrt(a);
  if (name == "float") return a;
  if (name == "floor") return std::floor(a);
  if (name == "ceil") return std::ceil(a);
  return name == "trunc" || name == "int" ? std::optional(std::trunc(a)) : std::nullopt;
}

Value in_graph(Name name, const std::vector<Value>& operands) {
  static const std::map<Name, Op> plain = {{"add", Op::Add},          {"sub", Op::Sub},   {"mul", Op::Mul},
                                           {"truediv", Op::Div},      {"neg", Op::Neg},   {"eq", Op::Equal},
                                           {"ne", Op::NotEqual},      {"lt", Op::Less},   {"le", Op::LessEqual},
                                           {"and", Op::And},          {"or", Op::Or},     {"min", Op::Min},
                                           {"max", Op::Max},          {"sqrt", Op::Sqrt}, {"lshift", Op::ShiftLeft},
                                           {"rshift", Op::ShiftRight}};
  if (const auto found = plain.find(name); found != plain.end()) return cupola::apply(found->second, operands);
  const Value a = operands.at(0), b = operands.back();
  if (name == "gt" || name == "ge") return binary(name == "gt" ? Op::Less : Op::LessEqual, b, a);
  if (name == "not") return equals(a, 0);
  if (name == "ite") return where(cast(a, DType::Bool), operands.at(1), b);
  if (name == "floordiv") return floor_divide(a, b);
  if (name == "mod") return floor_remainder(a, b);
  if (name == "pow" && is_float(a.dtype())) return binary(Op::Pow, a, b);
  if (is_float(a.dtype()) && (name == "floor" || name == "ceil"))
    return unary(name == "ceil" ? Op::Ceil : Op::Floor, a);
  if (is_among(name, {"pos", "float", "floor", "ceil", "trunc", "int"})) return a;
  fail(ErrorKind::Unsupported, "it is not supported for these numbers");
}

}  // namespace

Number Number::of(const Expr& value, DType dtype) {
  return {dtype, value.is_constant() ? std::optional<Scalar>(value.offset()) : std::nullopt, aten::Ratio{value}};
}

Number Number::of(double value) { return {DType::F64, value, aten::ratio_of(value)}; }

Value Number::to_value(Builder& builder, DType target) const {
  if (constant) return builder.fill(target, {}, is_float(target) ? *constant : round_to(target, *constant));
  if (computed) return cast(computed, target);
  if (exact->denominator == 1) return size_value(builder, exact->numerator, target);
  return cast(size_value(builder, exact->numerator, DType::F64) / size_value(builder, exact->denominator, DType::F64),
              target);
}

Expr Number::to_size() const {
  if (!exact) refuse_as_size();
  if (exact->denominator != 1) fail(ErrorKind::InvalidArgument, "it needs an integer, but got a float");
  return exact->numerator;
}

Number combine(Name name, const std::vector<Number>& operands, Builder* builder) {
  const DType common = common_type(name, operands), dtype = type_of_result(name, common);
  if (common == DType::F64 && std::ranges::all_of(operands, [](const Number& x) { return x.constant.has_value(); })) {
    const auto value = on_constants(name, as_double(*operands.at(0).constant), as_double(*operands.back().constant));
    if (value) return dtype == DType::F64 ? Number::of(*value) : Number::of(Expr(as_int(*value)));
  }
  std::vector<aten::Ratio> ratios;
  for (const Number& operand : operands) {
    if (operand.exact) ratios.push_back(*operand.exact);
  }
  if (const auto exact = ratios.size() == operands.size() ? aten::apply_size_operator(name, ratios) : std::nullopt) {
    return exact->denominator == 1 ? Number::of(exact->numerator, dtype) : Number{dtype, std::nullopt, exact};
  }
  if (!builder) refuse_as_size();
  std::vector<Value> values;
  values.reserve(operands.size());
  for (const Number& operand : operands) values.push_back(operand.to_value(*builder, common));
  return {dtype, std::nullopt, std::nullopt, cast(in_graph(name, values), dtype)};
}

}  // namespace cupola::lowering
