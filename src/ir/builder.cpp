#include "ir/builder.hpp"

#include <algorithm>
#include <array>

#include "ir/error.hpp"

namespace cupola {
namespace {

Value derive(Prim prim, DType dtype, Shape shape, const std::vector<Value>& inputs, Attr attr = {}) {
  return inputs[0].builder->add(prim, dtype, std::move(shape), inputs, std::move(attr));
}

size_t axis_of(const Shape& shape, int axis) {
  if (static_cast<size_t>(axis) >= shape.size()) {
    fail(ErrorKind::Internal, "shape {} has no axis {}", to_string(std::span(shape)), axis);
  }
  return static_cast<size_t>(axis);
}

// A position that is out of range is read at the nearest one instead, so the axis must have one. This gives it zeros
// in the calls in which it is empty and its reader, of shape `reader`, is not.
Value never_empty(Value x, int axis, const Shape& reader) {
  const Expr size = x.size(axis);
  if (size.is_constant() || provably_less_equal(1, size) || exact_div(element_count(reader), size)) return x;
  Shape spare = x.shape();
  spare[axis] = 1 - min(size, 1);
  return concat(std::array{x, x.builder->fill(x.dtype(), spare, int64_t{0})}, axis);
}

}  // namespace

const Node& Value::node() const { return builder->graph()[id]; }

Expr Value::size(int axis) const { return node().shape[axis_of(node().shape, axis < 0 ? axis + rank() : axis)]; }

Value Builder::add(Prim prim, DType dtype, Shape shape, std::span<const Value> inputs, Attr attr) {
  Node node{prim, dtype, std::move(shape), {}, std::move(attr), module_};
  for (const Value& input : inputs) node.inputs.push_back(input.id);
  verify(graph_, node);
  graph_.nodes.push_back(std::move(node));
  return at(graph_.size() - 1);
}

Expr Builder::symbol(Symbol symbol) {
  const Expr size = Expr::symbol(static_cast<int>(graph_.symbols.size()), symbol.min, symbol.max);
  graph_.symbols.push_back(std::move(symbol));
  return size;
}

Value Builder::input(std::string name, DType dtype, Shape shape, std::vector<int> order) {
  const Value value = add(Prim::Input, dtype, std::move(shape), {});
  graph_.inputs.push_back({std::move(name), value.id, std::move(order), std::nullopt});
  return value;
}

void Builder::output(std::string name, Value value) {
  const auto counts =
      std::ranges::partition_point(graph_.outputs, [](const GraphOutput& each) { return !each.symbol; });
  graph_.outputs.insert(counts, {std::move(name), value.id});
}

Expr Builder::count(Value value, Symbol described) {
  graph_.outputs.push_back({described.name, value.id, static_cast<int>(graph_.symbols.size())});
  return symbol(std::move(described));
}

Value Builder::constant(Tensor tensor, std::string name) {
  const DType dtype = tensor.dtype;
  Shape shape(tensor.shape.begin(), tensor.shape.end());
  return add(Prim::Constant, dtype, std::move(shape), {}, ConstantAttr{std::move(tensor), std::move(name)});
}

Value Builder::fill(DType dtype, Shape shape, Scalar value) {
  return add(Prim::Fill, dtype, std::move(shape), {}, round_to(compute_type(dtype), value));
}

Value Builder::index(Shape shape, Expr element) {
  return add(Prim::Index, DType::I64, std::move(shape), {}, std::move(element));
}

Value apply(Op op, std::vector<Value> operands) {
  Shape shape;
  for (const Value& operand : operands) shape = broadcast_shapes(shape, operand.node().shape);
  for (Value& operand : operands) operand = broadcast_to(operand, shape);
  return derive(Prim::Pointwise, is_comparison(op) ? DType::Bool : operands.back().dtype(), shape, operands, op);
}

Value fill_like(Value like, Scalar value) { return like.builder->fill(like.dtype(), like.shape(), value); }

Value cast(Value x, DType dtype) { return x.dtype() == dtype ? x : derive(Prim::Cast, dtype, x.shape(), {x}); }

Value saturate(Value x, DType dtype) { return derive(Prim::Saturate, dtype, x.shape(), {x}); }

Value quantise(Value x, const QuantiseAttr& attr) { return derive(Prim::Quantise, x.dtype(), x.shape(), {x}, attr); }

Value view(Value x, Shape shape, IndexMap index) {
  if (x.node().prim == Prim::View) {
    IndexMap composed = x.node().as<IndexMap>();
    for (Expr& position : composed) position = substitute_axes(position, index);
    return view(x.builder->at(x.node().inputs[0]), std::move(shape), std::move(composed));
  }
  if (shape == x.node().shape && index == axes_of(shape)) return x;
  return derive(Prim::View, x.dtype(), std::move(shape), {x}, std::move(index));
}

Value reshape(Value x, Shape shape) {
  const Shape from = x.shape();
  if (from == shape) return x;
  // Runs of axes with equal products map to each other alone, which keeps dynamic sizes out of each other's way.
  const std::vector<Expr> axes = axes_of(shape);
  IndexMap index;
  size_t first = 0, last = 0;
  for (size_t end = 1; end <= from.size(); ++end) {
    const auto source = std::span(from).subspan(index.size(), end - index.size());
    const Expr count = element_count(source);
    for (last = first; last < shape.size(); ++last) {
      if (end < from.size() && count != 0 && element_count(std::span(shape).subspan(first, last - first)) == count)
        break;
    }
    if (last == shape.size() && end < from.size()) continue;
    const auto target = std::span(shape).subspan(first, last - first);
    const Expr flat = dot(std::span(axes).subspan(first, last - first), dense_strides(target));
    for (Expr& position : unflatten(flat, source)) index.push_back(std::move(position));
    first = last;
  }
  const Expr surplus = element_count(from) - element_count(shape);
  if (surplus.is_constant() && surplus != 0) {
    fail(ErrorKind::InvalidArgument, "cannot reshape {} to {}", to_string(std::span(from)),
         to_string(std::span(shape)));
  }
  return view(x, std::move(shape), std::move(index));
}

Value permute(Value x, std::span<const int> order) {
  Shape shape;
  IndexMap index(order.size());
  for (const int source : order) {
    index[axis_of(index, source)] = Expr::axis(static_cast<int>(shape.size()), x.size(source));
    shape.push_back(x.size(source));
  }
  return view(x, std::move(shape), std::move(index));
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Shape shape = a;
  for (size_t i = 0; i < b.size(); ++i) {
    Expr& size = shape[a.size() - b.size() + i];
    if (size == 1) size = b[i];
    if (size != b[i] && b[i] != 1) {
      fail(ErrorKind::InvalidArgument, "shapes {} and {} do not broadcast", to_string(std::span(a)),
           to_string(std::span(b)));
    }
  }
  return shape;
}

Value broadcast_to(Value x, Shape shape) {
  const Shape from = x.shape();
  if (from == shape) return x;
  if (broadcast_shapes(from, shape) != shape) {
    fail(ErrorKind::InvalidArgument, "cannot broadcast {} to {}", to_string(std::span(from)),
         to_string(std::span(shape)));
  }
  IndexMap index;
  for (const Expr& size : from)
    index.push_back(Expr::axis(static_cast<int>(shape.size() - from.size() + index.size()), size));
  return view(x, std::move(shape), std::move(index));
}

Value slice(Value x, int axis, const Expr& start, const Expr& length, const Expr& step) {
  Shape shape = x.shape();
  shape[axis_of(shape, axis)] = length;
  IndexMap index = axes_of(shape);
  index[axis] = start + index[axis] * step;
  return view(x, std::move(shape), std::move(index));
}

Value view_or(Value x, const Shape& shape, IndexMap index, Scalar value) {
  Builder& builder = *x.builder;
  const Shape from = x.shape();
  if (element_count(from) == 0) return builder.fill(x.dtype(), shape, value);
  Value inside;
  const auto require = [&](const Expr& low, const Expr& high) {
    if (provably_less_equal(low, high)) return;
    const Value holds = apply(Op::LessEqual, {builder.index(shape, low), builder.index(shape, high)});
    inside = inside ? apply(Op::And, {inside, holds}) : holds;
  };
  for (size_t axis = 0; axis < from.size(); ++axis) {
    if (!provably_less_equal(index[axis] + 1, from[axis])) x = never_empty(x, static_cast<int>(axis), shape);
    require(0, index[axis]);
    require(index[axis], from[axis] - 1);
    index[axis] = max(min(index[axis], from[axis] - 1), 0);
  }
  const Value nearest = view(x, shape, std::move(index));
  return inside ? select(inside, nearest, fill_like(nearest, value)) : nearest;
}

Value pad(Value x, std::span<const Expr> before, std::span<const Expr> after, Scalar value) {
  Shape shape = x.shape();
  for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = before[axis] + shape[axis] + after[axis];
  IndexMap index = axes_of(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) index[axis] = index[axis] - before[axis];
  return view_or(x, shape, std::move(index), value);
}

Value gather(Value data, Shape shape, IndexMap index, std::vector<Value> indices) {
  for (Value& operand : indices) operand = broadcast_to(operand, shape);
  for (int axis = 0; axis < std::ssize(index); ++axis) {
    if (depends_on(index[axis], Atom::Kind::Value)) data = never_empty(data, axis, shape);
  }
  indices.insert(indices.begin(), data);
  return derive(Prim::Gather, data.dtype(), std::move(shape), indices, std::move(index));
}

Value scatter(Value base, Value updates, IndexMap index, std::vector<Value> indices, std::optional<Op> combine) {
  for (Value& operand : indices) operand = broadcast_to(operand, updates.shape());
  indices.insert(indices.begin(), {base, updates});
  return derive(Prim::Scatter, base.dtype(), base.shape(), indices, ScatterAttr{std::move(index), combine});
}

Value concat(std::span<const Value> parts, int axis) {
  if (parts.empty()) fail(ErrorKind::InvalidArgument, "there is nothing to concatenate");
  std::vector<Value> kept;
  std::copy_if(parts.begin(), parts.end(), std::back_inserter(kept), [&](Value part) { return part.size(axis) != 0; });
  if (kept.size() <= 1) return kept.empty() ? parts[0] : kept[0];
  Shape shape = kept[0].shape();
  shape[axis_of(shape, axis)] = 0;
  for (const Value& part : kept) shape[axis] = shape[axis] + part.size(axis);
  return derive(Prim::Concat, kept[0].dtype(), std::move(shape), kept, AxisAttr{axis});
}

Value reduce(Op op, Value x, std::vector<int> axes) {
  Shape shape = x.shape();
  std::sort(axes.begin(), axes.end());
  std::erase_if(axes, [&](int axis) { return shape[axis_of(shape, axis)] == 1; });
  for (const int axis : axes) shape[axis] = 1;
  return axes.empty() ? x : derive(Prim::Reduce, x.dtype(), std::move(shape), {x}, ReduceAttr{op, std::move(axes)});
}

Value scan(Op op, Value x, int axis) { return derive(Prim::Scan, x.dtype(), x.shape(), {x}, ScanAttr{op, axis}); }

Value argsort(Value x, int axis, bool descending) {
  return derive(Prim::Sort, DType::I64, x.shape(), {x}, SortAttr{axis, descending});
}

Value matmul(Value a, Value b) { return derive(Prim::MatMul, a.dtype(), {a.size(0), a.size(1), b.size(1)}, {a, b}); }

Value conv(Value x, Value weight, ConvAttr attr) {
  const size_t spatial = attr.stride.size();
  const std::array ranks = {x.shape().size() - 2, weight.shape().size() - 2, attr.dilation.size(),
                            attr.pad_before.size(), attr.pad_after.size()};
  // With ranks that disagree there is no shape to compute, and the verifier says why.
  const bool consistent = std::all_of(ranks.begin(), ranks.end(), [&](size_t rank) { return rank == spatial; });
  Shape shape = consistent ? conv_shape(x.shape(), weight.shape(), attr) : Shape{};
  return derive(Prim::Conv, x.dtype(), std::move(shape), {x, weight}, std::move(attr));
}

Value attention(Value q, Value k, Value v, Value mask, AttentionAttr attr) {
  std::vector<Value> inputs = {q, k, v};
  if (mask) inputs.push_back(broadcast_to(mask, {q.size(0), q.size(2), q.size(1), k.size(1)}));
  return derive(Prim::Attention, q.dtype(), {q.size(0), q.size(1), q.size(2), v.size(3)}, inputs, attr);
}

}  // namespace cupola
