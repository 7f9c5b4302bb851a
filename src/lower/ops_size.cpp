// Sizes, Python's arithmetic on numbers, and assertions.
#include <algorithm>

#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

Item numbers(const std::vector<Expr>& values, Call& c) {
  if (c.has("dim")) return Number::of(values.at(c.axis(static_cast<int>(values.size()))));
  Item::List list;
  for (const Expr& value : values) list.emplace_back(Number::of(value));
  return list;
}

Item python_operator(Call& c) {
  Name name = c.op().substr(c.op().rfind(':') + 1);
  if (name.starts_with("sym_")) name.remove_prefix(4);
  if (name.starts_with("_sym_")) name.remove_prefix(5);
  if (name.ends_with('_')) name.remove_suffix(1);
  std::vector<Number> operands;
  for (const Call::Argument& argument : c.arguments()) operands.push_back(argument.item.number());
  return combine(name, operands, &c.builder());
}

Item item_of(Call& c) {
  const Value x = reshape(c.self(), {});
  const DType dtype = is_float(x.dtype()) ? DType::F64 : compute_type(x.dtype());
  return Number{dtype, std::nullopt, std::nullopt, cast(x, dtype)};
}

// The interpreter collects the condition that this gives.
Value assert_contents(Call& c, Value condition) {
  std::vector<std::string>& messages = c.builder().graph().assertions;
  const std::string message = c.text("assert_msg", "");
  if (std::ranges::count(messages, message) == 0) messages.push_back(message);
  return reshape(conform(flattened(cast(condition, DType::Bool)), {1}), {});
}

// A condition on sizes becomes a guard.
Item assert_scalar(Call& c) {
  const Number& condition = c["self"].number();
  if (!condition.exact) return assert_contents(c, condition.to_value(c.builder(), DType::Bool));
  aten::add_guard(c.builder().graph().guards, 1 - is_equal(condition.exact->numerator, 0),
                  c.text("assert_msg", "a condition"));
  return {};
}

Item constrain_range(Call& c) {
  if (!c["size"].number().exact) return {};
  if (c.has("min")) require_at_most(c.builder(), c.size("min"), c.size("size"));
  if (c.has("max")) require_at_most(c.builder(), c.size("size"), c.size("max"));
  return {};
}

Item is_contiguous(Call& c) {
  const auto* format = c["memory_format"].get<aten::MemoryFormat>();
  const std::vector<int> order = format ? order_of(*format) : std::vector<int>{};
  const bool fits = order.empty() || order.size() == c.alias()->shape().size();
  return Number::of(fits && c.alias()->is_dense_in(order) ? 1 : 0, DType::Bool);
}

Item nothing(Call&) { return {}; }

constexpr Operator kOperators[] = {
    {"size sym_size", "self,dim", [](Call& c) { return numbers(c.alias()->shape(), c); }},
    {"stride sym_stride", "self,dim", [](Call& c) { return numbers(c.alias()->strides(), c); }},
    {"storage_offset sym_storage_offset", "self", [](Call& c) { return Item(Number::of(c.alias()->offset())); }},
    {"numel sym_numel", "self", [](Call& c) { return Item(Number::of(element_count(c.alias()->shape()))); }},
    {"dim", "self", [](Call& c) { return Item(Number::of(Expr(std::ssize(c.alias()->shape())))); }},
    {"is_contiguous sym_is_contiguous", "self,memory_format", is_contiguous},
    {"item _local_scalar_dense", "self", item_of},
    {"operator::add operator::sub operator::mul operator::truediv operator::floordiv operator::mod operator::pow "
     "operator::neg operator::pos operator::eq operator::ne operator::lt operator::le operator::gt operator::ge "
     "operator::and_ operator::or_ operator::lshift operator::rshift operator::trunc operator::floor operator::ceil "
     "operator::sym_not operator::sym_int operator::sym_float operator::sym_ite operator::sym_max operator::sym_min "
     "operator::sym_sqrt operator::_sym_sqrt",
     "a|x,b,t,f", python_operator},
    {"_assert_scalar", "self,assert_msg", assert_scalar},
    {"sym_constrain_range sym_constrain_range_for_size", "size,min,max", constrain_range},
    {"_assert_async", "self,assert_msg", [](Call& c) { return assert_contents(c, c.self()); }},
    {"_assert_tensor_metadata", "a,size,stride,dtype", nothing},
};

}  // namespace

Operators size_operators() { return kOperators; }

}  // namespace cupola::lowering
