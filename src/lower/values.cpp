#include "lower/values.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "ir/error.hpp"
#include "lower/sizes.hpp"

namespace cupola::lowering {
namespace {

Value value_of(const Term& term, const Term& other) {
  return term.value ? term.value : fill_like(other.value, term.number);
}

// Where truncating and flooring division differ.
Value rounds_up(Value remainder, Value divisor) {
  return differs(remainder, 0) & differs(less(remainder, 0), less(divisor, 0));
}

// Of nothing, it is zero.
Value largest_magnitude(Value x, const std::vector<int>& axes) {
  const Value largest = reduce(Op::Max, magnitude(x), axes);
  return provably_less_equal(1, count_along(x, axes)) ? largest : maximum(largest, 0);
}

Value batched(Value x, const Shape& batch) {
  const Shape matrix = sizes_between(x, x.rank() - 2, x.rank());
  return reshape(expand(x, joined(batch, matrix)), joined({element_count(batch)}, matrix));
}

}  // namespace

Value unary(Op op, Value x) { return apply(op, {x}); }

Value binary(Op op, Term a, Term b) { return apply(op, {value_of(a, b), value_of(b, a)}); }

Value where(Value condition, Term a, Term b) { return select(condition, value_of(a, b), value_of(b, a)); }

Value power(Value x, double exponent) {
  if (exponent == 0) return fill_like(x, 1.0);
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == 0.5) return unary(Op::Sqrt, x);
  if (exponent == -0.5) return unary(Op::Rsqrt, x);
  if (exponent == -1 || exponent == -2) return 1.0 / power(x, -exponent);
  return binary(Op::Pow, x, exponent);
}

Value floor_divide(Value a, Value b) {
  const Value rest = binary(Op::Rem, a, b);
  if (!is_float(a.dtype())) return a / b - cast(rounds_up(rest, b), a.dtype());
  // Dividing an exact multiple keeps 1 // 0.1 at 9, as in Python.
  const Value quotient = (widen(a) - widen(rest)) / widen(b);
  const Value floored = unary(Op::Round, where(rounds_up(rest, b), quotient - 1, quotient));
  return where(equals(b, 0), a / b, cast(floored, a.dtype()));
}

Value floor_remainder(Value a, Value b) {
  const Value rest = binary(Op::Rem, a, b);
  return where(rounds_up(rest, b), rest + b, rest);
}

DType float_type(DType dtype) { return is_float(dtype) ? dtype : DType::F32; }

Value widen(Value x) { return cast(x, compute_type(float_type(x.dtype()))); }

Scalar highest(DType dtype) {
  if (is_float(dtype)) return kInfinity;
  if (dtype == DType::Bool || dtype == DType::U8) return int64_t{dtype == DType::U8 ? 255 : 1};
  return std::numeric_limits<int64_t>::max() >> (64 - 8 * size_of(dtype));
}

Scalar lowest(DType dtype) {
  if (is_float(dtype)) return -kInfinity;
  return dtype == DType::Bool || dtype == DType::U8 ? 0 : -as_int(highest(dtype)) - 1;
}

Value size_value(Builder& builder, const Expr& size, DType dtype) {
  return size.is_constant() ? builder.fill(dtype, {}, size.offset()) : cast(builder.index({}, size), dtype);
}

Value positions(Builder& builder, const Shape& shape, int axis) {
  return builder.index(shape, Expr::axis(axis, shape[axis]));
}

std::vector<int> axis_range(int first, int end) {
  std::vector<int> axes(static_cast<size_t>(std::max(end - first, 0)));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Shape sizes_between(Value x, int first, int end) {
  if (first < 0 || first > end || end > x.rank()) {
    fail(ErrorKind::InvalidArgument, "a tensor of shape {} has too few axes", to_string(std::span(x.node().shape)));
  }
  const Shape& shape = x.node().shape;
  return {shape.begin() + first, shape.begin() + end};
}

Shape joined(Shape a, const Shape& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Value transpose(Value x, int a, int b) {
  a = wrap_axis(a, x.rank());
  b = wrap_axis(b, x.rank());
  if (a == b) return x;
  std::vector<int> order = axis_range(0, x.rank());
  std::swap(order[a], order[b]);
  return permute(x, order);
}

Value move_axis(Value x, int from, int to) {
  from = wrap_axis(from, x.rank());
  to = wrap_axis(to, x.rank());
  if (from == to) return x;
  std::vector<int> order = axis_range(0, x.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return permute(x, order);
}

Value unsqueeze(Value x, int axis) {
  axis = wrap_axis(axis, x.rank() + 1);
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis, 1);
  IndexMap index = axes_of(shape);
  index.erase(index.begin() + axis);
  return view(x, std::move(shape), std::move(index));
}

Value remove_axes(Value x, const std::vector<int>& axes) {
  Shape shape;
  IndexMap index(x.shape().size());
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::find(axes.begin(), axes.end(), axis) != axes.end()) continue;
    index[axis] = Expr::axis(static_cast<int>(shape.size()), x.size(axis));
    shape.push_back(x.size(axis));
  }
  return view(x, std::move(shape), std::move(index));
}

Value at_least(Value x, int rank) {
  while (x.rank() < rank) x = unsqueeze(x, x.rank() < 2 ? 0 : 2);
  return x;
}

Value diagonal_of(Value x, const Expr& offset) {
  const Expr row = max(-offset, 0), column = max(offset, 0);
  const Shape shape = joined(sizes_between(x, 0, x.rank() - 2), {max(min(x.size(-2) - row, x.size(-1) - column), 0)});
  IndexMap index = axes_of(shape);
  index.push_back(index.back() + column);
  index.end()[-2] = index.end()[-2] + row;
  return view(x, shape, index);
}

Value along_axis(Value vector, int axis, int rank) {
  Shape shape(static_cast<size_t>(rank), 1);
  shape.at(wrap_axis(axis, rank)) = element_count(vector.node().shape);
  return reshape(vector, std::move(shape));
}

Value remap_axis(Value x, int axis, const Expr& size, const std::function<Expr(const Expr&)>& position) {
  Shape shape = x.shape();
  shape.at(axis) = size;
  IndexMap index = axes_of(shape);
  index[axis] = position(index[axis]);
  return view(x, std::move(shape), std::move(index));
}

Value pad_axis(Value x, int axis, const Expr& before, const Expr& after, Scalar value) {
  Shape befores(x.shape().size()), afters = befores;
  befores.at(axis) = before;
  afters.at(axis) = after;
  return pad(x, befores, afters, value);
}

Value take_along(Value x, int axis, Value index) {
  IndexMap map = axes_of(index.node().shape);
  map.at(axis) = Expr::value(0, x.size(axis));
  return gather(x, index.shape(), std::move(map), {index});
}

Value wrap_index(Value index, const Expr& size) {
  index = cast(index, DType::I64);
  return where(less(index, 0), index + size_value(*index.builder, size, DType::I64), index);
}

Selection select_slices(Value x, int axis, Value index) {
  const Shape shape = joined(joined(sizes_between(x, 0, axis), index.shape()), sizes_between(x, axis + 1, x.rank()));
  IndexMap map = axes_of(shape);
  const auto first = map.begin() + axis, end = first + index.rank();
  const Value spread = view(index, shape, {first, end});
  map.insert(map.erase(first, end), Expr::value(0, x.size(axis)));
  return {shape, map, {spread}};
}

Expr count_along(Value x, const std::vector<int>& axes) {
  Expr count = 1;
  for (const int axis : axes) count = count * x.size(axis);
  return count;
}

Value mean(Value x, const std::vector<int>& axes) {
  const Value total = sum(x, axes);
  return total / expand(size_value(*x.builder, count_along(x, axes), x.dtype()), total.shape());
}

Value vector_norm(Value x, double order, const std::vector<int>& axes) {
  if (order == 0) return sum(cast(differs(x, 0), x.dtype()), axes);
  if (order == 2) return unary(Op::Sqrt, sum(square(x), axes));
  if (order == kInfinity) return largest_magnitude(x, axes);
  if (order == -kInfinity) return reduce(Op::Min, magnitude(x), axes);
  return power(sum(power(magnitude(x), order), axes), 1 / order);
}

Value softmax(Value x, int axis) {
  const Value weights = exponential(x - reduce(Op::Max, x, {axis}));
  return weights / sum(weights, {axis});
}

Value log_softmax(Value x, int axis) {
  const Value shifted = x - reduce(Op::Max, x, {axis});
  return shifted - logarithm(sum(exponential(shifted), {axis}));
}

Value safe_softmax(Value x, int axis) {
  return where(equals(reduce(Op::Max, x, {axis}), -kInfinity), 0.0, softmax(x, axis));
}

Value linear(Value x, Value weight, Value bias) {
  if (x.dtype() != weight.dtype()) {
    fail(ErrorKind::InvalidArgument, "cannot multiply {} by {}", name_of(x.dtype()), name_of(weight.dtype()));
  }
  const Shape rows = sizes_between(x, 0, x.rank() - 1), columns = sizes_between(weight, 0, weight.rank() - 1);
  const Expr depth = weight.size(-1);
  const Value flat = matmul(reshape(conform(x, -1, depth), {1, element_count(rows), depth}),
                            reshape(weight, {1, element_count(columns), depth}));
  const Value result = reshape(flat, joined(rows, columns));
  return bias ? result + expand(cast(bias, x.dtype()), result.shape()) : result;
}

Value product(Value a, Value b) {
  if (b.rank() <= 2) return linear(a, transpose(b, 0, -1));
  if (a.rank() == 1) return linear(transpose(b, -1, -2), a);
  const Shape batch = common_shape(*a.builder, sizes_between(a, 0, a.rank() - 2), sizes_between(b, 0, b.rank() - 2));
  const Shape shape = joined(batch, {a.size(-2), b.size(-1)});
  b = transpose(conform(b, -2, a.size(-1)), -1, -2);
  if (count_along(b, axis_range(0, b.rank() - 2)) == 1) return reshape(linear(a, b), shape);
  return reshape(matmul(batched(a, batch), batched(b, batch)), shape);
}

}  // namespace cupola::lowering
