// Reads and writes at positions that come from tensors.
#include <algorithm>

#include "lower/counts.hpp"
#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

bool is_mask(Value index) { return index && (index.dtype() == DType::Bool || index.dtype() == DType::U8); }

// A mask stands for one index tensor for each of its axes.
std::vector<Value> without_masks(Value x, const std::vector<Value>& indices) {
  std::vector<Value> plain;
  for (const Value index : indices) {
    const int axis = static_cast<int>(plain.size());
    if (!is_mask(index)) {
      plain.push_back(index);
      continue;
    }
    if (index.rank() == 0) fail(ErrorKind::Unsupported, "its mask has no axes");
    if (axis + index.rank() > x.rank()) fail(ErrorKind::InvalidArgument, "its mask has more axes than its tensor");
    const std::vector<Value> columns = true_positions(conform(index, sizes_between(x, axis, axis + index.rank())));
    plain.insert(plain.end(), columns.begin(), columns.end());
  }
  return plain;
}

// NumPy's advanced indexing. The index tensors' common axes take the place of the axes that they index, or go first
// where those are not neighbours.
Selection advanced_index(Value x, const std::vector<Value>& given) {
  const std::vector<Value> indices = without_masks(x, given);
  if (std::ssize(indices) > x.rank()) fail(ErrorKind::InvalidArgument, "it has more indices than its tensor has axes");
  Selection selection;
  std::vector<int> indexed, sliced;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Value index = axis < std::ssize(indices) ? indices[axis] : Value{};
    (index ? indexed : sliced).push_back(axis);
    if (index) selection.indices.push_back(wrap_index(index, x.size(axis)));
  }
  broadcast_all(selection.indices);
  const Shape common = selection.indices.at(0).shape();
  const int place = indexed.back() - indexed.front() + 1 == std::ssize(indexed) ? indexed.front() : 0;
  for (const int axis : sliced) selection.shape.push_back(x.size(axis));
  selection.shape.insert(selection.shape.begin() + place, common.begin(), common.end());
  const IndexMap axes = axes_of(selection.shape);
  selection.map.resize(x.shape().size());
  for (int i = 0; i < std::ssize(sliced); ++i) selection.map[sliced[i]] = axes[i < place ? i : i + common.size()];
  for (int i = 0; i < std::ssize(indexed); ++i) {
    selection.map[indexed[i]] = Expr::value(i, x.size(indexed[i]));
    selection.indices[i] =
        view(selection.indices[i], selection.shape, {axes.begin() + place, axes.begin() + place + std::ssize(common)});
  }
  return selection;
}

Op accumulation(DType dtype) { return dtype == DType::Bool ? Op::Max : Op::Add; }

// Halves accumulate in F32.
Value write(Value x, const Selection& selection, Value updates, std::optional<Op> combine = {}) {
  const DType wide = combine && is_half(x.dtype()) ? DType::F32 : x.dtype();
  updates = expand(cast(updates, wide), selection.shape);
  return cast(scatter(cast(x, wide), updates, selection.map, selection.indices, combine), x.dtype());
}

// x[mask] = value needs no list of positions where the value is the same for all of them. Otherwise it is empty.
Value put_where(Call& c, const std::vector<Value>& indices, Value values) {
  const Value x = c.self();
  const auto mask = std::ranges::find_if(indices, is_mask);
  const int first = static_cast<int>(mask - indices.begin()), trailing = x.rank() - first - mask->rank();
  const auto is_given = [](Value index) { return static_cast<bool>(index); };
  if (std::ranges::count_if(indices, is_given) > 1 || trailing < 0) return {};
  if (values.rank() > trailing) {
    if (values.size(-trailing - 1) != 1) return {};
    for (int i = 1; i < mask->rank(); ++i) values = unsqueeze(values, -trailing - 1);
  }
  values = expand(remove_axes(values, axis_range(0, values.rank() - x.rank())), x.shape());
  const Value chosen = reshape(conform(cast(*mask, DType::Bool), sizes_between(x, first, first + mask->rank())),
                               joined(sizes_between(x, first, first + mask->rank()), Shape(trailing, 1)));
  return where(chosen, c.flag("accumulate") ? binary(accumulation(x.dtype()), x, values) : values, x);
}

Value index_put(Call& c) {
  const Value x = c.self(), values = c.operand("values", x.dtype());
  const std::vector<Value> indices = c.tensors("indices");
  if (const Value selected = std::ranges::any_of(indices, is_mask) ? put_where(c, indices, values) : Value{})
    return selected;
  const Selection selection = advanced_index(x, indices);
  const Value trimmed = remove_axes(values, axis_range(0, values.rank() - static_cast<int>(selection.shape.size())));
  return write(x, selection, trimmed, c.flag("accumulate") ? std::optional(accumulation(x.dtype())) : std::nullopt);
}

Value reduce_into(Call& c, Value x, const Selection& selection, Value updates, Name mode) {
  if (mode.empty()) return write(x, selection, updates);
  const bool is_bool = x.dtype() == DType::Bool, multiplies = mode == "prod" || mode == "multiply";
  const Op op = mode == "amax"                              ? Op::Max
                : mode == "amin" || (multiplies && is_bool) ? Op::Min
                : multiplies                                ? Op::Mul
                                                            : accumulation(x.dtype());
  const bool include_self = c.flag("include_self", true);
  if (!include_self) {
    const Scalar identity = op == Op::Max   ? lowest(x.dtype())
                            : op == Op::Min ? highest(x.dtype())
                                            : int64_t{op == Op::Mul ? 1 : 0};
    x = write(x, selection, fill_like(updates, identity));
  }
  const Value result = write(x, selection, updates, op);
  if (mode != "mean") return result;
  const Value start = c.builder().fill(DType::I64, x.shape(), int64_t{include_self ? 1 : 0});
  const Value count = maximum(write(start, selection, c.builder().fill(DType::I64, {}, int64_t{1}), Op::Add), 1);
  if (is_float(x.dtype())) return result / cast(count, x.dtype());
  const Value total = cast(result, DType::I64);
  return cast(where(less(total, 0), total - count + 1, total) / count, x.dtype());
}

// The leading corner of `x` that `index` covers, but for `axis`.
Value corner(Value x, Value index, int axis) {
  if (x.rank() != index.rank()) fail(ErrorKind::InvalidArgument, "its index must have as many axes as its tensors");
  for (int other = 0; other < x.rank(); ++other) {
    if (other == axis) continue;
    require_at_most(*x.builder, index.size(other), x.size(other));
    x = slice(x, other, 0, index.size(other));
  }
  return x;
}

Value gather_elements(Call& c) {
  const Value x = at_least_1d(c.self()), index = at_least_1d(c.tensor("index"));
  if (element_count(index.shape()) == 0) return c.builder().fill(x.dtype(), index.shape(), int64_t{0});
  const int axis = c.axis(x.rank());
  return reshape(take_along(corner(x, index, axis), axis, index), c.alias("index")->shape());
}

Value take_along_dim(Call& c) {
  if (!c.has("dim")) return index_select(flattened(c.self()), 0, flattened(c.tensor("indices")));
  const Value x = at_least_1d(c.self()), index = at_least_1d(c.tensor("indices"));
  const int axis = c.axis(x.rank());
  Shape from = x.shape(), to = index.shape();
  from.at(axis) = to.at(axis) = 1;
  from = to = common_shape(c.builder(), from, to);
  from[axis] = x.size(axis);
  to[axis] = index.size(axis);
  return take_along(expand(x, from), axis, expand(wrap_index(index, x.size(axis)), to));
}

Value scatter_elements(Call& c) {
  const Value x = at_least_1d(c.self()), index = at_least_1d(c.tensor("index"));
  if (element_count(index.shape()) == 0) return c.self();
  const int axis = c.axis(x.rank());
  corner(x, index, axis);
  Selection selection{index.shape(), axes_of(index.shape()), {index}};
  selection.map[axis] = Expr::value(0, x.size(axis));
  const Value source = c.element("src", x.dtype());
  const Value updates = source.rank() == 0 ? source : corner(source, index, -1);
  const std::string mode = c.text("reduce", c.op() == "scatter_add" ? "sum" : "");
  return reshape(reduce_into(c, x, selection, updates, mode), c.alias()->shape());
}

Value write_slices(Call& c) {
  const Value x = at_least_1d(c.self());
  const int axis = c.axis(x.rank());
  Value index = flattened(c.tensor("index")), source = c.element("source", x.dtype());
  if (c.op() == "index_fill") index = wrap_index(index, x.size(axis));
  if (!c.is_default("alpha", 1)) {
    source = binary(x.dtype() == DType::Bool ? Op::And : Op::Mul, source, c.operand("alpha", x.dtype()));
  }
  const std::string mode = c.text("reduce", c.op() == "index_add" ? "sum" : "");
  return reshape(reduce_into(c, x, select_slices(x, axis, index), source, mode), c.alias()->shape());
}

Value take(Call& c) {
  const Value x = flattened(c.self());
  return index_select(x, 0, wrap_index(c.tensor("index"), x.size(0)));
}

Value put(Call& c) {
  const Value x = flattened(c.self());
  const Selection selection = select_slices(x, 0, wrap_index(flattened(c.tensor("index")), x.size(0)));
  return reshape(reduce_into(c, x, selection, flattened(c.tensor("source")), c.flag("accumulate") ? "sum" : ""),
                 c.alias()->shape());
}

Value masked_scatter(Call& c) {
  const auto [x, mask] = broadcast(c.self(), c.tensor("mask"));
  const Value source = flattened(c.tensor("source"));
  if (source.size(0) == 0) return x;
  const Value taken = reshape(scan(Op::Add, cast(flattened(mask), DType::I64), 0), x.shape());
  return where(mask, index_select(source, 0, maximum(taken - 1, 0)), x);
}

// Through a gather, so that a class out of range is reported.
Value one_hot(Call& c) {
  const Expr classes = c.size("num_classes", -1);
  if (classes == -1) fail(ErrorKind::Unsupported, "its size depends on the contents of a tensor; pass num_classes");
  const Value all = positions(c.builder(), {classes}, 0);
  return cast(equals(unsqueeze(index_select(all, 0, c.self()), -1), all), DType::I64);
}

Value embedding_bag(Call& c) {
  enum Mode : uint8_t { kSum, kMean, kMax };
  const int64_t mode = c.integer("mode", kSum);
  const Value indices = cast(flattened(c.tensor("indices")), DType::I64),
              offsets = cast(c.tensor("offsets"), DType::I64);
  const Expr bags = offsets.size(0) - (c.flag("include_last_offset") ? 1 : 0);
  Builder& builder = c.builder();
  // Each bag's start adds one to the bag number of everything from there on.
  const Value nothing = builder.fill(DType::I64, {indices.size(0) + 1}, int64_t{0});
  const Value starts = write(nothing, select_slices(nothing, 0, offsets), fill_like(offsets, int64_t{1}), Op::Add);
  Value bag = slice(scan(Op::Add, starts, 0), 0, 0, indices.size(0)) - 1;
  // One more bag takes the padding, and what follows the last offset.
  const Value spare = size_value(builder, bags, DType::I64);
  const int64_t padding = c.integer("padding_idx", -1);
  bag = where(equals(indices, padding), spare, minimum(bag, spare));
  Value rows = widen(index_select(c.tensor("weight"), 0, indices));
  if (c.has("per_sample_weights")) rows = rows * unsqueeze(widen(flattened(c.tensor("per_sample_weights"))), 1);
  const Value empty = builder.fill(rows.dtype(), {bags + 1, rows.size(1)}, mode == kMax ? -kInfinity : 0.0);
  Value result = write(empty, select_slices(empty, 0, bag), rows, mode == kMax ? Op::Max : Op::Add);
  const Value none = builder.fill(DType::I64, {bags + 1, 1}, int64_t{0});
  const Value count = write(none, select_slices(none, 0, bag), builder.fill(DType::I64, {}, int64_t{1}), Op::Add);
  if (mode == kMean) result = result / cast(maximum(count, 1), result.dtype());
  if (mode == kMax) result = where(equals(count, 0), 0.0, result);
  return cast(slice(result, 0, 0, bags), c.tensor("weight").dtype());
}

// Where the mask is false an index may be out of range.
Value masked_index(Call& c) {
  const Value x = c.self();
  std::vector<Value> indices = c.tensors("indices");
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    if (!indices[axis]) continue;
    const Value last = size_value(c.builder(), x.size(axis) - 1, DType::I64);
    indices[axis] = clip(wrap_index(indices[axis], x.size(axis)), 0, last);
  }
  const auto [mask, values] = broadcast(c.tensor("mask"), advanced_index(x, indices).read(x));
  return where(mask, values, c.element("fill", x.dtype()));
}

Value select_by_vector(Call& c) {
  const Value x = at_least_1d(c.self());
  const Value result = index_select(x, c.axis(x.rank()), flattened(c.tensor("index")));
  return c.self().rank() == 0 ? reshape(result, {}) : result;
}

constexpr Operator kOperators[] = {
    {"index _unsafe_index", "self,indices",
     [](Call& c) { return advanced_index(c.self(), c.tensors("indices")).read(c.self()); }},
    {"index_put _unsafe_index_put _index_put_impl", "self,indices,values,accumulate,unsafe", index_put},
    {"_unsafe_masked_index", "self,mask,indices,fill", masked_index},
    {"index_select", "self,dim,index", select_by_vector},
    {"embedding", "weight,indices,padding_idx,scale_grad_by_freq,sparse",
     [](Call& c) { return index_select(c.tensor("weight"), 0, c.tensor("indices")); }},
    {"embedding_bag _embedding_bag _embedding_bag_forward_only",
     "weight,indices,offsets,scale_grad_by_freq,mode,sparse,per_sample_weights,include_last_offset,padding_idx",
     embedding_bag},
    {"gather", "self,dim,index,sparse_grad", gather_elements},
    {"take_along_dim", "self,indices,dim", take_along_dim},
    {"take", "self,index", take},
    {"put", "self,index,source,accumulate", put},
    {"scatter scatter_add scatter_reduce", "self,dim,index,src|value,reduce,include_self", scatter_elements},
    {"index_copy index_fill index_add", "self,dim,index,source|value,alpha", write_slices},
    {"index_reduce", "self,dim,index,source,reduce,include_self", write_slices},
    {"masked_scatter", "self,mask,source", masked_scatter},
    {"one_hot", "self,num_classes", one_hot},
};

}  // namespace

Operators indexing_operators() { return kOperators; }

}  // namespace cupola::lowering
