// Sorting, and searching among values.
#include <bit>

#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

// The sorted positions from `start` on, and the values there.
Item sorted_run(Call& c, int64_t dim, bool descending, const Expr& start, const std::optional<Expr>& length) {
  const Value x = at_least_1d(c.self());
  const int axis = wrap_axis(dim, x.rank());
  const Expr count = length.value_or(x.size(axis));
  require_at_most(c.builder(), 0, min(start, count));
  require_at_most(c.builder(), start + count, x.size(axis));
  Value order = slice(argsort(x, axis, descending), axis, start, count), values = take_along(x, axis, order);
  if (c.self().rank() == 0 || (c.op() == "kthvalue" && !c.flag("keepdim"))) {
    return tuple({remove_axes(values, {axis}), remove_axes(order, {axis})});
  }
  return tuple({values, order});
}

Item sort(Call& c) { return sorted_run(c, c.integer("dim", c.op() == "msort" ? 0 : -1), c.flag("descending"), 0, {}); }

template <size_t which>
Item sort_result(Call& c) {
  return sort(c).get<Item::List>()->at(which);
}

// The lower of the two middle values. A NaN, which sorts last, spoils `median` and is left out of `nanmedian`.
Item median(Call& c) {
  const Value x = c.has("dim") ? at_least_1d(c.self()) : flattened(c.self());
  const int axis = c.axis(x.rank(), 0);
  require_at_most(c.builder(), 1, x.size(axis));
  const Value numbers = sum(cast(~is_nan(x), DType::I64), {axis});
  Value rank = maximum(numbers - 1, 0) / 2;
  if (c.op() == "median") rank = where(less(numbers, size_value(c.builder(), x.size(axis), DType::I64)), numbers, rank);
  const Value position = take_along(argsort(x, axis, false), axis, rank), value = take_along(x, axis, position);
  if (c.flag("keepdim") && c.self().rank() > 0) return tuple({value, position});
  if (!c.has("dim")) return remove_axes(value, {axis});
  return tuple({remove_axes(value, {axis}), remove_axes(position, {axis})});
}

// A binary search, one step for each bit of the largest length.
Value search_sorted(Call& c) {
  const DType dtype = c.promoted_type({"sorted_sequence", "self"});
  Value sequence = c.operand("sorted_sequence", dtype);
  if (c.has("sorter")) sequence = take_along(sequence, sequence.rank() - 1, c.tensor("sorter"));
  const Value x = c.element("self", dtype), length = size_value(c.builder(), sequence.size(-1), DType::I64);
  const bool right = c.flag("right") || c.text("side", "left") == "right";
  Value passed = c.builder().fill(DType::I64, x.shape(), int64_t{0});
  const auto longest = static_cast<uint64_t>(std::min<int64_t>(sequence.size(-1).range().max, int64_t{1} << 40));
  for (auto step = static_cast<int64_t>(std::bit_floor(longest)); step > 0; step /= 2) {
    const Value further = minimum(passed + step, length);
    const Value probe = sequence.rank() == 1 ? index_select(sequence, 0, further - 1)
                                             : take_along(sequence, sequence.rank() - 1, further - 1);
    passed = where(right ? less(x, probe) : at_most(x, probe), passed, further);
  }
  return cast(passed, c.flag("out_int32") ? DType::I32 : DType::I64);
}

Value is_in(Call& c) {
  const DType dtype = c.promoted_type({"elements", "test_elements"});
  const Value matches =
      equals(unsqueeze(c.element("elements", dtype), -1), flattened(c.element("test_elements", dtype)));
  const Value found = remove_axes(reduce(Op::Max, matches, {matches.rank() - 1}), {matches.rank() - 1});
  return c.flag("invert") ? ~found : found;
}

constexpr Operator kOperators[] = {
    {"sort", "self,dim,descending,stable", sort},
    {"msort", "self", sort_result<0>},
    {"argsort", "self,dim,descending,stable", sort_result<1>},
    {"topk", "self,k,dim,largest,sorted",
     [](Call& c) { return sorted_run(c, c.integer("dim", -1), c.flag("largest", true), 0, c.size("k")); }},
    {"kthvalue", "self,k,dim,keepdim",
     [](Call& c) { return sorted_run(c, c.integer("dim", -1), false, c.size("k") - 1, 1); }},
    {"median nanmedian", "self,dim,keepdim", median},
    {"searchsorted", "sorted_sequence,self,out_int32,right,side,sorter", search_sorted},
    {"bucketize", "self,sorted_sequence|boundaries,out_int32,right", search_sorted},
    {"isin", "elements|element,test_elements|test_element,assume_unique,invert", is_in},
};

}  // namespace

Operators sorting_operators() { return kOperators; }

}  // namespace cupola::lowering
