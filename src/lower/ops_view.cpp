// Operators whose result shares its storage with their operand.
#include <algorithm>
#include <utility>

#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

// One size may be -1, and takes what the others leave.
Shape complete_shape(Builder& builder, Shape shape, const Expr& count) {
  const auto unknown = std::find(shape.begin(), shape.end(), Expr(-1));
  if (unknown != shape.end()) {
    *unknown = 1;
    *unknown = divide_evenly(builder, count, element_count(shape));
  }
  for (const Expr& size : shape) require_at_most(builder, 0, size);
  require_equal(builder, element_count(shape), count);
  return shape;
}

Shape requested_shape(Call& c) {
  if (!c.has("other") && !c["shape"].get<Item::List>()) {
    fail(ErrorKind::Unsupported, "reading a tensor's bits as another type is not supported");
  }
  return complete_shape(c.builder(), c.has("other") ? c.alias("other")->shape() : c.sizes("shape"),
                        element_count(c.alias()->shape()));
}

Shape with_sizes(const Shape& shape, int first, int end, const Shape& sizes) {
  return joined(joined({shape.begin(), shape.begin() + first}, sizes), {shape.begin() + end, shape.end()});
}

Item flatten(Call& c) {
  const Value x = at_least_1d(c.alias()->stand_in());
  const int first = c.axis(x.rank(), 0, "start_dim"), end = c.axis(x.rank(), -1, "end_dim") + 1;
  return c.alias()->reshaped(with_sizes(x.shape(), first, end, {element_count(sizes_between(x, first, end))}));
}

Value unflatten_axis(Call& c, Value x) {
  const int axis = c.axis(x.rank());
  const Shape sizes = complete_shape(c.builder(), c.sizes("sizes"), x.size(axis));
  return reshape(x, with_sizes(x.shape(), axis, axis + 1, sizes));
}

Value permute_axes(Call& c, Value x) {
  const std::vector<int> order = c.axes(x.rank(), "dims");
  if (std::ssize(order) != x.rank()) fail(ErrorKind::InvalidArgument, "it must name each of the {} axes", x.rank());
  return permute(x, order);
}

Value reverse_axes(Call&, Value x) {
  std::vector<int> order = axis_range(0, x.rank());
  std::reverse(order.begin(), order.end());
  return permute(x, order);
}

Value move_axes(Call& c, Value x) {
  const std::vector<int> from = c.axes(x.rank(), "source"), to = c.axes(x.rank(), "destination");
  std::vector<int> order(x.shape().size(), -1);
  for (size_t i = 0; i < std::max(from.size(), to.size()); ++i) order[to.at(i)] = from.at(i);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::count(from, axis) == 0) *std::ranges::find(order, -1) = axis;
  }
  return permute(x, order);
}

Value squeeze(Call& c, Value x) {
  std::vector<int> axes = c.has("dim") ? c.axes(x.rank()) : axis_range(0, x.rank());
  std::erase_if(axes, [&](int axis) { return !decide_equal(c.builder(), x.size(axis), 1); });
  return remove_axes(x, axes);
}

Value expand_to(Call& c, Value x) {
  Shape shape = c.has("other") ? c.alias("other")->shape() : c.sizes("size");
  for (int axis = -std::ssize(shape); axis < 0; ++axis) {
    Expr& size = shape.end()[axis];
    if (size == -1 && -axis <= x.rank()) size = x.size(axis);
    require_at_most(c.builder(), 0, size);
  }
  return expand(x, shape);
}

Expr from_start(Builder& builder, const Expr& position, const Expr& size) {
  return decide_at_most(builder, 0, position) ? position : position + size;
}

// Python's x[start:end:step].
Value python_slice(Value x, int axis, const Expr& start, const Expr& end, const Expr& step = 1) {
  Builder& builder = *x.builder;
  const Expr size = x.size(axis);
  const auto clamped = [&](const Expr& position) {
    if (position.is_constant() && position.offset() <= -kUnbounded) return Expr(0);
    return decide_at_most(builder, 0, position) ? min(position, size) : max(position + size, 0);
  };
  require_at_most(builder, 1, step);
  const Expr first = clamped(start), stride = min(step, kUnbounded / 2);
  return slice(x, axis, first, ceil_div(max(clamped(end) - first, 0), stride), stride);
}

Value slice_axis(Call& c, Value x) {
  const int axis = c.axis(x.rank(), 0);
  return python_slice(x, axis, c.size("start", 0), c.size("end", x.size(axis)), c.size("step", 1));
}

Value checked_slice(Value x, int axis, const Expr& start, const Expr& length) {
  require_at_most(*x.builder, 0, start);
  require_at_most(*x.builder, 0, length);
  require_at_most(*x.builder, start + length, x.size(axis));
  return slice(x, axis, start, length);
}

Value narrow(Call& c, Value x) {
  const int axis = c.axis(x.rank());
  return checked_slice(x, axis, from_start(c.builder(), c.size("start"), x.size(axis)), c.size("length"));
}

Value select_position(Call& c, Value x) {
  const int axis = c.axis(x.rank());
  return remove_axes(checked_slice(x, axis, from_start(c.builder(), c.size("index"), x.size(axis)), 1), {axis});
}

// A position that comes from data, as in x[t.item()], can be read but not written through.
Item select_or_gather(Call& c) {
  if (c["index"].number().exact) return c.alias()->viewed(select_position(c, c.alias()->stand_in()));
  const Value x = c.self();
  const int axis = c.axis(x.rank());
  Shape shape = x.shape();
  shape.at(axis) = 1;
  const Value position = wrap_index(c.operand("index", DType::I64), x.size(axis));
  return Alias::read_only(remove_axes(take_along(x, axis, expand(position, shape)), {axis}));
}

Value diagonal(Call& c, Value x) {
  const int rows = c.axis(x.rank(), 0, "dim1"), columns = c.axis(x.rank(), 1, "dim2");
  if (rows == columns) fail(ErrorKind::InvalidArgument, "its two axes are the same");
  return diagonal_of(move_axis(move_axis(x, rows, -1), columns - (columns > rows ? 1 : 0), -1), c.size("offset", 0));
}

Value unfold(Call& c, Value x) {
  const Expr length = c.size("size"), step = c.size("step");
  if (x.rank() == 0) return checked_slice(unsqueeze(x, 0), 0, 0, length);
  const int axis = c.axis(x.rank(), {}, "dimension");
  require_at_most(c.builder(), length, x.size(axis));
  require_at_most(c.builder(), 1, step);
  Shape shape = joined(x.shape(), {length});
  shape[axis] = floor_div(x.size(axis) - length, step) + 1;
  IndexMap index = axes_of(shape);
  index[axis] = index[axis] * step + index.back();
  index.pop_back();
  return view(x, shape, index);
}

Alias restride(Call& c, const Alias& tensor) {
  return tensor.restrided(c.shape("size"), c.sizes("stride"), c.size("storage_offset", tensor.offset()));
}

// The functional form of a write through a view.
template <Value (*take_view)(Call&, Value)>
Value scatter_view(Call& c) {
  Alias copy(c.self(), std::vector<int>{});
  Alias part = copy.viewed(take_view(c, copy.stand_in()));
  part.write(expand(cast(c.tensor("src"), copy.dtype()), part.shape()));
  return copy.read();
}

Value as_strided_scatter(Call& c) {
  if (c.alias()->offset() != 0) fail(ErrorKind::Unsupported, "it is supported for whole tensors only");
  const Alias copy(c.self(), c.alias()->dense_order());
  Alias part = restride(c, copy);
  part.write(conform(c.tensor("src"), part.shape()));
  return copy.read();
}

// How many parts there are cannot change between calls.
int64_t fixed_count(Builder& builder, const Expr& count) {
  const int64_t value = evaluate(count, builder.graph().size_hints());
  decide_equal(builder, count, value);
  return value;
}

Item split_into(Call& c, int axis, const Shape& lengths) {
  const Value x = c.alias()->stand_in();
  Item::List parts;
  Expr start = 0;
  for (const Expr& length : lengths) {
    require_at_most(c.builder(), 0, length);
    const Value part = slice(x, axis, start, length);
    parts.emplace_back(c.alias()->viewed(c.op() == "unbind" ? remove_axes(part, {axis}) : part));
    start = start + length;
  }
  require_equal(c.builder(), start, x.size(axis));
  return parts;
}

Item split_along(Call& c) {
  const Shape& shape = c.alias()->shape();
  const int axis = c.axis(static_cast<int>(shape.size()), 0);
  const Expr size = shape.at(axis);
  if (c["split_size"].get<Item::List>()) return split_into(c, axis, c.sizes("split_size"));
  if (c.has("chunks") && size == 0) return split_into(c, axis, Shape(c.integer("chunks"), 0));
  const Expr length = c.has("chunks") ? ceil_div(size, c.size("chunks")) : c.size("split_size", 1);
  if (c.op() == "unbind") return split_into(c, axis, Shape(fixed_count(c.builder(), size), 1));
  const int64_t whole = fixed_count(c.builder(), max(ceil_div(size, length), 1)) - 1;
  return split_into(c, axis, joined(Shape(whole, length), {size - length * whole}));
}

Item tensor_split(Call& c) {
  const Value x = c.alias()->stand_in();
  const int implied = c.op() == "dsplit" ? 2 : c.op() == "hsplit" && x.rank() > 1 ? 1 : 0;
  const int axis = c.axis(x.rank(), implied);
  Shape cuts = c.sizes("indices");
  if (!c["indices"].get<Item::List>()) {
    const Expr count = std::exchange(cuts, {}).at(0), size = x.size(axis);
    for (int64_t i = 1; i < count.constant(); ++i)
      cuts.push_back(floor_div(size, count) * i + min(mod(size, count), i));
  }
  cuts.push_back(x.size(axis));
  Item::List parts;
  Expr start = 0;
  for (const Expr& cut : cuts)
    parts.emplace_back(c.alias()->viewed(python_slice(x, axis, std::exchange(start, cut), cut)));
  return parts;
}

// Maps each tensor of a list to a view of it. `take_view` also gets the stand-ins of all, and its own position.
template <Value (*take_view)(Call&, const std::vector<Value>&, int)>
Item view_each(Call& c) {
  std::vector<TensorRef> tensors;
  std::vector<Value> stand_ins;
  for (const Item& item : c.list("tensors")) {
    tensors.push_back(item.tensor());
    stand_ins.push_back(tensors.back()->stand_in());
  }
  Item::List views;
  for (const TensorRef& tensor : tensors) {
    views.emplace_back(tensor->viewed(take_view(c, stand_ins, static_cast<int>(views.size()))));
  }
  return views;
}

Value broadcast_one(Call&, const std::vector<Value>& all, int which) {
  std::vector<Value> values = all;
  broadcast_all(values);
  return values[which];
}

Value grid_axis(Call& c, const std::vector<Value>& all, int which) {
  Shape shape;
  for (const Value& vector : all) shape.push_back(element_count(vector.shape()));
  const bool swapped = c.text("indexing", "ij") == "xy" && shape.size() > 1;
  if (swapped) std::swap(shape[0], shape[1]);
  return expand(along_axis(all[which], swapped && which < 2 ? 1 - which : which, static_cast<int>(shape.size())),
                shape);
}

template <int rank>
Value with_rank(Call&, const std::vector<Value>& all, int which) {
  return at_least(all[which], rank);
}

constexpr Operator kOperators[] = {
    {"alias detach lift_fresh positive real conj conj_physical _conj resolve_conj resolve_neg", "self", Form::View,
     [](Call&, Value x) { return x; }},
    {"view _unsafe_view", "self,shape|size|dtype", Form::View,
     [](Call& c, Value x) { return reshape(x, requested_shape(c)); }},
    {"view_as", "self,other", Form::View, [](Call& c, Value x) { return reshape(x, requested_shape(c)); }},
    {"_reshape_copy", "self,shape|size", [](Call& c) { return reshape(c.self(), requested_shape(c)); }},
    {"reshape", "self,shape", [](Call& c) { return Item(c.alias()->reshaped(requested_shape(c))); }},
    {"reshape_as", "self,other", [](Call& c) { return Item(c.alias()->reshaped(requested_shape(c))); }},
    {"flatten ravel", "self,start_dim,end_dim", flatten},
    {"unflatten", "self,dim,sizes", Form::View, unflatten_axis},
    {"permute", "self,dims", Form::View, permute_axes},
    {"transpose swapaxes swapdims", "self,dim0|axis0,dim1|axis1", Form::View,
     [](Call& c, Value x) { return transpose(x, c.axis(x.rank(), {}, "dim0"), c.axis(x.rank(), {}, "dim1")); }},
    {"t numpy_T matrix_H", "self", Form::View, reverse_axes},
    {"mT mH adjoint", "self", Form::View, [](Call&, Value x) { return x.rank() == 0 ? x : transpose(x, -2, -1); }},
    {"movedim moveaxis", "self,source,destination", Form::View, move_axes},
    {"squeeze", "self,dim", Form::View, squeeze},
    {"unsqueeze", "self,dim", Form::View, [](Call& c, Value x) { return unsqueeze(x, c.axis(x.rank() + 1)); }},
    {"expand broadcast_to", "self,size,implicit", Form::View, expand_to},
    {"expand_as", "self,other", Form::View, expand_to},
    {"slice", "self,dim,start,end,step", Form::View, slice_axis},
    {"narrow", "self,dim,start,length", Form::View, narrow},
    {"select", "self,dim,index", select_or_gather},
    {"diagonal", "self,offset,dim1,dim2", Form::View, diagonal},
    {"unfold", "self,dimension,size,step", Form::View, unfold},
    {"as_strided", "self,size,stride,storage_offset", [](Call& c) { return Item(restride(c, *c.alias())); }},
    {"slice_scatter", "self,src,dim,start,end,step", scatter_view<slice_axis>},
    {"select_scatter", "self,src,dim,index", scatter_view<select_position>},
    {"diagonal_scatter", "self,src,offset,dim1,dim2", scatter_view<diagonal>},
    {"as_strided_scatter", "self,src,size,stride,storage_offset", as_strided_scatter},
    {"split split_with_sizes unsafe_split unsafe_split_with_sizes", "self,split_size|split_sizes,dim", split_along},
    {"chunk unsafe_chunk", "self,chunks,dim", split_along},
    {"unbind", "self,dim", split_along},
    {"tensor_split hsplit vsplit dsplit", "self,indices|sections,dim", tensor_split},
    {"broadcast_tensors", "tensors", view_each<broadcast_one>},
    {"meshgrid", "tensors,indexing", view_each<grid_axis>},
    {"atleast_1d", "tensors|self", view_each<with_rank<1>>},
    {"atleast_2d", "tensors|self", view_each<with_rank<2>>},
    {"atleast_3d", "tensors|self", view_each<with_rank<3>>},
};

}  // namespace

Operators view_operators() { return kOperators; }

}  // namespace cupola::lowering
