// Joining, padding, repeating and shuffling. Each gives a new tensor.
#include <algorithm>

#include "lower/counts.hpp"
#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

std::vector<Value> promoted_parts(Call& c) {
  DType dtype = DType::Bool;
  std::vector<Value> parts;
  for (const Item& item : c.list("tensors")) dtype = promote(dtype, parts.emplace_back(item.read()).dtype());
  if (parts.empty()) fail(ErrorKind::InvalidArgument, "there is nothing to join");
  for (Value& part : parts) part = cast(part, dtype);
  return parts;
}

Value join(std::vector<Value> parts, int64_t dim) {
  // A tensor of shape [0] joins with anything.
  const Value first = parts.at(0);
  std::erase_if(parts, [](Value part) { return part.shape() == Shape{0}; });
  if (parts.empty()) return first;
  const int axis = wrap_axis(dim, parts[0].rank());
  Shape shape = parts[0].shape();
  for (Value& part : parts) {
    shape.at(axis) = part.size(axis);
    part = conform(part, shape);
  }
  return concat(parts, axis);
}

Value stack(Call& c) {
  std::vector<Value> parts = promoted_parts(c);
  for (Value& part : parts) part = unsqueeze(part, c.axis(part.rank() + 1, 0));
  return join(parts, c.integer("dim", 0));
}

template <int rank, int axis>
Value stack_with_rank(Call& c) {
  std::vector<Value> parts = promoted_parts(c);
  for (Value& part : parts) {
    part = c.op() == "column_stack" && part.rank() < 2 ? along_axis(part, 0, 2) : at_least(part, rank);
  }
  return join(parts, std::min(axis, parts[0].rank() - 1));
}

Value repeat(Call& c) {
  const Value x = c.self();
  Shape repeats = c.shape("repeats");
  repeats.insert(repeats.begin(), std::max<int64_t>(x.rank() - std::ssize(repeats), 0), 1);
  const Shape sizes = joined(Shape(repeats.size() - x.rank(), 1), x.shape());
  Value result = reshape(x, sizes);
  for (int axis = 0; axis < result.rank(); ++axis) {
    result = remap_axis(result, axis, sizes[axis] * repeats[axis], [&](const Expr& i) { return mod(i, sizes[axis]); });
  }
  return result;
}

// Position i of the result comes from the element whose run of repeats covers it.
Value repeated_positions(Call& c, Value repeats) {
  const Expr total = c.has("output_size") ? c.size("output_size") : total_of(repeats);
  const Value ends = scan(Op::Add, cast(repeats, DType::I64), 0);
  const Value runs_ending = scatter(c.builder().fill(DType::I64, {total + 1}, int64_t{0}), fill_like(ends, int64_t{1}),
                                    {Expr::value(0, total + 1)}, {ends}, Op::Add);
  return scan(Op::Add, slice(runs_ending, 0, 0, total), 0);
}

Value repeat_interleave(Call& c) {
  if (!c.has("self")) return cast(repeated_positions(c, c.tensor("repeats")), c.tensor("repeats").dtype());
  const Value x = c.has("dim") ? at_least_1d(c.self()) : flattened(c.self());
  const int axis = c.axis(x.rank(), 0);
  if (c["repeats"].is_tensor()) {
    return index_select(x, axis, repeated_positions(c, expand(c.tensor("repeats"), {x.size(axis)})));
  }
  const Expr repeats = c.shape("repeats").at(0);
  return remap_axis(x, axis, x.size(axis) * repeats, [&](const Expr& i) { return floor_div(i, repeats); });
}

Value flip(Value x, const std::vector<int>& axes) {
  for (const int axis : axes) x = slice(x, axis, x.size(axis) - 1, x.size(axis), -1);
  return x;
}

Value rotate(Call& c) {
  const Value x = c.self();
  const std::vector<int> axes = c.has("dims") ? c.axes(x.rank(), "dims") : std::vector{0, 1};
  const int64_t turns = mod(c.integer("k", 1), 4).constant();
  if (turns % 2 == 0) return turns == 0 ? x : flip(x, axes);
  return transpose(flip(x, {axes.at(turns == 1 ? 1 : 0)}), axes.at(0), axes.at(1));
}

Value roll(Call& c) {
  const Shape shifts = c.sizes("shifts");
  const bool flat = c.list("dims").empty();
  const std::vector<int64_t> axes = flat ? std::vector<int64_t>{0} : c.integers("dims");
  Value x = flat ? flattened(c.self()) : at_least_1d(c.self());
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = wrap_axis(axes[i], x.rank());
    const Expr size = x.size(axis), shift = shifts.at(i);
    x = remap_axis(x, axis, size, [&](const Expr& position) { return mod(position - shift, size); });
  }
  return reshape(x, c.alias()->shape());
}

// The amounts come in pairs, last axis first.
Value pad_with(Call& c, Name mode) {
  Value x = c.self();
  const Shape amounts = c.sizes("pad");
  Shape befores(x.shape().size()), afters = befores;
  for (size_t i = 0; i < amounts.size(); i += 2) {
    const int axis = wrap_axis(-1 - static_cast<int64_t>(i / 2), x.rank());
    const Expr size = x.size(axis), before = befores.at(axis) = amounts[i], after = afters.at(axis) = amounts.at(i + 1);
    require_at_most(c.builder(), 0, before + size + after);
    if (mode == "constant") continue;
    if (mode == "replicate") require_at_most(c.builder(), 1, size);
    if (mode != "replicate") require_at_most(c.builder(), max(before, after), mode == "reflect" ? size - 1 : size);
    x = remap_axis(x, axis, before + size + after, [&](const Expr& i) {
      const Expr at = i - before, last = size - 1;
      if (mode == "replicate") return min(max(at, 0), last);
      if (mode == "reflect") return max(min(max(at, -at), last * 2 - at), 0);
      // Circular padding wraps what is left after cropping.
      const Expr first = max(-before, 0);
      return first + mod(at - first, size - first - max(-after, 0));
    });
  }
  if (mode != "constant") return x;
  const Value value = c.has("value") ? c.element("value", x.dtype()) : fill_like(x, int64_t{0});
  if (value.node().prim != Prim::Fill) fail(ErrorKind::Unsupported, "its value must be a constant");
  return pad(x, befores, afters, value.node().as<Scalar>());
}

Value pixel_shuffle(Call& c) {
  const Value x = c.self();
  const Expr factor = c.size("factor"), channels = divide_evenly(c.builder(), x.size(-3), factor * factor);
  const Shape batch = sizes_between(x, 0, x.rank() - 3);
  const Value split = reshape(x, joined(batch, {channels, factor, factor, x.size(-2), x.size(-1)}));
  return reshape(move_axis(move_axis(split, -3, -1), -3, -4),
                 joined(batch, {channels, x.size(-2) * factor, x.size(-1) * factor}));
}

Value pixel_unshuffle(Call& c) {
  const Value x = c.self();
  const Expr factor = c.size("factor");
  const Expr rows = divide_evenly(c.builder(), x.size(-2), factor),
             columns = divide_evenly(c.builder(), x.size(-1), factor);
  const Shape batch = sizes_between(x, 0, x.rank() - 3);
  const Value split = reshape(x, joined(batch, {x.size(-3), rows, factor, columns, factor}));
  return reshape(move_axis(move_axis(split, -4, -3), -1, -3),
                 joined(batch, {x.size(-3) * factor * factor, rows, columns}));
}

Value channel_shuffle(Call& c) {
  const Value x = c.self();
  const Expr groups = c.size("groups"), width = divide_evenly(c.builder(), x.size(1), groups);
  return remap_axis(x, 1, x.size(1), [&](const Expr& i) { return mod(i, groups) * width + floor_div(i, groups); });
}

Value embed_diagonal(Value x, const Expr& offset, int64_t rows, int64_t columns) {
  const Expr length = x.size(-1), size = length + max(offset, -offset);
  const Shape shape = joined(sizes_between(x, 0, x.rank() - 1), {size, size});
  if (length == 0) return x.builder->fill(x.dtype(), shape, int64_t{0});
  IndexMap index = axes_of(shape);
  const Expr column = index.back(), row = index.end()[-2];
  index.pop_back();
  index.back() = min(min(row, column), length - 1);
  const Value matrix = where(equals(x.builder->index(shape, column - row - offset), 0), view(x, shape, index), 0);
  const int first = wrap_axis(rows, matrix.rank()), second = wrap_axis(columns, matrix.rank());
  const Value ordered = first < second ? matrix : transpose(matrix, -2, -1);
  return move_axis(move_axis(ordered, -2, std::min(first, second)), -1, std::max(first, second));
}

Value diag(Call& c) {
  const Value x = c.op() == "diagflat" ? flattened(c.self()) : c.self();
  const Expr offset = c.size("offset", 0);
  return x.rank() == 1 ? embed_diagonal(x, offset, 0, 1) : diagonal_of(x, offset);
}

Value block_diagonal(Call& c) {
  std::vector<Value> blocks = promoted_parts(c);
  Expr width = 0, start = 0;
  for (Value& block : blocks) width = width + (block = at_least(block, 2)).size(1);
  for (Value& block : blocks) {
    const Expr end = start + block.size(1);
    block = pad_axis(block, 1, start, width - end, int64_t{0});
    start = end;
  }
  return concat(blocks, 0);
}

Value difference(Call& c) {
  std::vector<Value> parts;
  DType dtype = DType::Bool;
  for (const Name name : {"prepend", "self", "append"}) {
    if (c.has(name)) dtype = promote(dtype, parts.emplace_back(c.tensor(name)).dtype());
  }
  if (c.integer("n", 1) == 0) return c.self();
  for (Value& part : parts) part = cast(part, dtype);
  Value x = join(parts, c.integer("dim", -1));
  const int axis = c.axis(x.rank(), -1);
  for (int64_t order = c.integer("n", 1); order > 0 && x.size(axis) != 0; --order) {
    const Expr length = max(x.size(axis) - 1, 0);
    x = binary(dtype == DType::Bool ? Op::Xor : Op::Sub, slice(x, axis, 1, length), slice(x, axis, 0, length));
  }
  return x;
}

constexpr Operator kOperators[] = {
    {"cat concat concatenate", "tensors,dim", [](Call& c) { return join(promoted_parts(c), c.integer("dim", 0)); }},
    {"stack", "tensors,dim", stack},
    {"hstack column_stack", "tensors", stack_with_rank<1, 1>},
    {"vstack row_stack", "tensors", stack_with_rank<2, 0>},
    {"dstack", "tensors", stack_with_rank<3, 2>},
    {"repeat tile", "self,repeats|dims", repeat},
    {"repeat_interleave", "self,repeats,dim,output_size", repeat_interleave},
    {"flip", "self,dims", [](Call& c) { return flip(c.self(), c.axes(c.self().rank(), "dims")); }},
    {"flipud", "self", [](Call& c) { return flip(c.self(), {0}); }},
    {"fliplr", "self", [](Call& c) { return flip(c.self(), {1}); }},
    {"rot90", "self,k,dims", rotate},
    {"roll", "self,shifts,dims", roll},
    {"pad", "self,pad,mode,value", [](Call& c) { return pad_with(c, c.text("mode", "constant")); }},
    {"constant_pad_nd", "self,pad,value", [](Call& c) { return pad_with(c, "constant"); }},
    {"reflection_pad1d reflection_pad2d reflection_pad3d", "self,pad|padding",
     [](Call& c) { return pad_with(c, "reflect"); }},
    {"replication_pad1d replication_pad2d replication_pad3d", "self,pad|padding",
     [](Call& c) { return pad_with(c, "replicate"); }},
    {"_pad_circular", "self,pad", [](Call& c) { return pad_with(c, "circular"); }},
    {"pixel_shuffle", "self,factor|upscale_factor", pixel_shuffle},
    {"pixel_unshuffle", "self,factor|downscale_factor", pixel_unshuffle},
    {"channel_shuffle native_channel_shuffle", "self,groups", channel_shuffle},
    {"diag diagflat", "self,offset|diagonal", diag},
    {"diag_embed", "self,offset,dim1,dim2",
     [](Call& c) {
       return embed_diagonal(c.self(), c.size("offset", 0), c.integer("dim1", -2), c.integer("dim2", -1));
     }},
    {"block_diag", "tensors", block_diagonal},
    {"diff", "self,n,dim,prepend,append", difference},
};

}  // namespace

Operators rearranging_operators() { return kOperators; }

}  // namespace cupola::lowering
