// Comparisons, logic, bits and selection.
#include "lower/counts.hpp"
#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

template <Op op, bool swapped = false>
Value promoted(Call& c) {
  const DType dtype = c.promoted_type({"self", "other"});
  const auto [a, b] = broadcast(c.element("self", dtype), c.element("other", dtype));
  return swapped ? binary(op, b, a) : binary(op, a, b);
}

template <Op op>
Value logical(Call& c) {
  const auto [a, b] = broadcast(c.operand("self", DType::Bool), c.operand("other", DType::Bool));
  return binary(op, a, b);
}

// In a type that has infinities. A 16-bit float keeps its own, since that is where it overflows.
Value with_infinities(Value x) { return is_half(x.dtype()) ? x : widen(x); }
Value is_infinite(Value x) { return equals(magnitude(with_infinities(x)), kInfinity); }

Value is_close(Call& c) {
  const auto [a, b] = broadcast(c.self(), c.tensor("other"));
  const Value gap = magnitude(widen(a) - widen(b));
  const Value allowed = c.real("atol", 1e-8) + magnitude(widen(b) * c.real("rtol", 1e-5));
  const Value close = equals(a, b) | (less(gap, kInfinity) & at_most(gap, allowed));
  return c.flag("equal_nan") ? close | (is_nan(a) & is_nan(b)) : close;
}

Item choose(Call& c) {
  if (!c.has("self")) {
    const std::vector<Value> columns = true_positions(at_least_1d(c.tensor("condition")));
    return Item::List(columns.begin(), columns.end());
  }
  const DType dtype = c.promoted_type({"self", "other"});
  const auto [condition, a, b] =
      broadcast(c.operand("condition", DType::Bool), c.element("self", dtype), c.element("other", dtype));
  return where(condition, a, b);
}

Value masked_fill(Call& c) {
  const auto [mask, value, x] =
      broadcast(c.operand("mask", DType::Bool), c.element("value", c.self().dtype()), c.self());
  return where(mask, value, x);
}

Value heaviside(Call& c) {
  const auto [x, at_zero] = broadcast(c.self(), c.tensor("values"));
  return where(equals(x, 0), at_zero, cast(less(0, x), x.dtype()));
}

template <bool lower>
Value triangle(Call& c) {
  const Value x = c.self();
  const int rows = wrap_axis(-2, x.rank());
  const IndexMap axes = axes_of(x.shape());
  const Value above = c.builder().index(x.shape(), axes[rows + 1] - axes[rows] - c.size("diagonal", 0));
  return where(lower ? at_most(above, 0) : at_most(0, above), x, 0);
}

constexpr Operator kOperators[] = {
    {"eq", "self,other", promoted<Op::Equal>},
    {"ne not_equal", "self,other", promoted<Op::NotEqual>},
    {"lt less", "self,other", promoted<Op::Less>},
    {"le less_equal", "self,other", promoted<Op::LessEqual>},
    {"gt greater", "self,other", promoted<Op::Less, true>},
    {"ge greater_equal", "self,other", promoted<Op::LessEqual, true>},
    {"bitwise_and __and__", "self,other", promoted<Op::And>},
    {"bitwise_or __or__", "self,other", promoted<Op::Or>},
    {"bitwise_xor __xor__", "self,other", promoted<Op::Xor>},
    {"bitwise_left_shift __lshift__", "self,other", promoted<Op::ShiftLeft>},
    {"bitwise_right_shift __rshift__", "self,other", promoted<Op::ShiftRight>},
    {"bitwise_not", "self", [](Call& c) { return ~c.self(); }},
    {"logical_and", "self,other", logical<Op::And>},
    {"logical_or", "self,other", logical<Op::Or>},
    {"logical_xor", "self,other", logical<Op::Xor>},
    {"logical_not", "self", [](Call& c) { return equals(c.self(), 0); }},
    {"isnan", "self", [](Call& c) { return is_nan(c.self()); }},
    {"isinf", "self", [](Call& c) { return is_infinite(c.self()); }},
    {"isfinite", "self", [](Call& c) { return less(magnitude(with_infinities(c.self())), kInfinity); }},
    {"isposinf", "self", [](Call& c) { return equals(with_infinities(c.self()), kInfinity); }},
    {"isneginf", "self", [](Call& c) { return equals(with_infinities(c.self()), -kInfinity); }},
    {"isclose", "self,other,rtol,atol,equal_nan", is_close},
    {"where", "condition,self,other", choose},
    {"masked_fill", "self,mask,value", masked_fill},
    {"heaviside", "self,values", heaviside},
    {"tril", "self,diagonal", triangle<true>},
    {"triu", "self,diagonal", triangle<false>},
};

}  // namespace

Operators logic_operators() { return kOperators; }

}  // namespace cupola::lowering
