#include "lower/counts.hpp"

#include <algorithm>

#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

std::vector<Value> positions_in(Call& c) { return true_positions(at_least_1d(c.self())); }

Value nonzero(Call& c) {
  std::vector<Value> columns = positions_in(c);
  for (Value& column : columns) column = unsqueeze(column, 1);
  return slice(concat(columns, 1), 1, 0, c.self().rank());
}

Item nonzero_by_axis(Call& c) {
  const std::vector<Value> columns = positions_in(c);
  return Item::List(columns.begin(), columns.end());
}

Value masked_select(Call& c) {
  const auto [x, mask] = broadcast(c.self(), c.tensor("mask"));
  // An export asserts that the result is no longer than `self`, and may rely on that.
  if (element_count(x.shape()) != element_count(c.self().shape())) {
    fail(ErrorKind::Unsupported,
         "torch.export gives it a wrong bound where the mask is the larger; expand its tensor first");
  }
  return index_select(flattened(x), 0, true_positions(flattened(mask))[0]);
}

constexpr Operator kOperators[] = {
    {"nonzero argwhere", "self", nonzero},
    {"nonzero_numpy", "self", nonzero_by_axis},
    {"masked_select", "self,mask", masked_select},
};

}  // namespace

Expr total_of(Value x) {
  Builder& builder = *x.builder;
  const Expr elements = element_count(x.shape());
  if (elements == 0) return 0;
  const Value terms = cast(flattened(x), DType::I64);
  const int64_t usual = evaluate(elements, builder.graph().size_hints());
  Symbol size{fmt::format("count{}", builder.graph().symbols.size()), 0, kUnbounded, std::max<int64_t>(usual, 2)};
  Value total = sum(terms, {0});
  if (x.dtype() == DType::Bool) {
    size.max = elements.range().max;
    size.hint = std::min(std::max<int64_t>(usual / 2, 2), size.max);
  } else {
    total = where(less(reduce(Op::Min, terms, {0}), 0), -1, total);
  }
  return builder.count(reshape(total, {}), std::move(size));
}

std::vector<Value> true_positions(Value mask) {
  Builder& builder = *mask.builder;
  const Value chosen = cast(flattened(mask), DType::Bool);
  const Value taken = scan(Op::Add, cast(chosen, DType::I64), 0);
  const Expr count = total_of(chosen);
  // The elements that are not chosen all go to one spare place in front.
  const Value places = scatter(builder.fill(DType::I64, {count + 1}, int64_t{0}), positions(builder, chosen.shape(), 0),
                               {Expr::value(0, count + 1)}, {where(chosen, taken, 0)});
  Value flat = slice(places, 0, 1, count);
  std::vector<Value> columns(mask.shape().size());
  for (int axis = mask.rank() - 1; axis >= 0; --axis) {
    const Value size = size_value(builder, mask.size(axis), DType::I64);
    columns[axis] = axis == 0 ? flat : binary(Op::Rem, flat, size);
    flat = flat / size;
  }
  return columns;
}

Operators counting_operators() { return kOperators; }

}  // namespace cupola::lowering
