// Questions about symbolic sizes. What cannot be proved becomes a guard that every call must meet.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "import/size_math.hpp"
#include "ir/builder.hpp"

namespace cupola::lowering {

using aten::is_at_most;
using aten::is_equal;

// Throws InvalidArgument where the condition can never hold. Otherwise the engine checks it on each call.
void require_at_most(Builder& builder, const Expr& a, const Expr& b);
void require_equal(Builder& builder, const Expr& a, const Expr& b);
// Where the answer depends on the sizes, takes the one for the hints and requires it from then on.
bool decide_at_most(Builder& builder, const Expr& a, const Expr& b);
bool decide_equal(Builder& builder, const Expr& a, const Expr& b);
// a / b, which must be whole.
Expr divide_evenly(Builder& builder, const Expr& a, const Expr& b);

// A negative axis counts from the end. A 0-d tensor accepts 0 and -1, as in PyTorch.
int wrap_axis(int64_t axis, int rank);

// `x` with a shape that is equal to its own in every call, though it may be written differently.
Value conform(Value x, const Shape& shape);
Value conform(Value x, int axis, const Expr& size);

// Broadcasting that copes with sizes that are equal only at run time.
Shape common_shape(Builder& builder, const Shape& a, const Shape& b);
Value expand(Value x, const Shape& shape);
void broadcast_all(std::span<Value> values);

template <class... Values>
std::array<Value, sizeof...(Values)> broadcast(Values... operands) {
  std::array values = {operands...};
  broadcast_all(values);
  return values;
}

}  // namespace cupola::lowering
