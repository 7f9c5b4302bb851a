// Reductions and scans along axes.
#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

// No axes, or an empty list, means all of them.
std::vector<int> reduced_axes(Call& c) {
  const int rank = c.self().rank();
  return c.list("dim").empty() ? axis_range(0, rank) : c.axes(rank);
}

Value finish(Call& c, Value kept, DType dtype) {
  return cast(c.flag("keepdim") ? kept : remove_axes(kept, reduced_axes(c)), dtype);
}

// Sums and products of integers are I64.
DType accumulated_type(Call& c) { return c.dtype(is_float(c.self().dtype()) ? c.self().dtype() : DType::I64); }

Op on_bools(Op op, DType dtype) { return dtype != DType::Bool ? op : op == Op::Add ? Op::Max : Op::Min; }

Value without_nan(Value x) { return is_float(x.dtype()) ? where(is_nan(x), 0.0, x) : x; }

template <Op op>
Value accumulate(Call& c) {
  const DType dtype = accumulated_type(c);
  const Value x = cast(c.op() == "nansum" ? without_nan(c.self()) : c.self(), dtype);
  return finish(c, reduce(on_bools(op, dtype), x, reduced_axes(c)), dtype);
}

// A float reduction of several steps: `formula` gets self widened, and the axes.
template <Value (*formula)(Call&, Value, const std::vector<int>&)>
Value on_floats(Call& c) {
  const DType dtype = float_type(c.dtype(c.self().dtype()));
  return finish(c, formula(c, widen(cast(c.self(), dtype)), reduced_axes(c)), dtype);
}

Value average(Call&, Value x, const std::vector<int>& axes) { return mean(x, axes); }

Value nan_average(Call&, Value x, const std::vector<int>& axes) {
  return sum(without_nan(x), axes) / sum(cast(~is_nan(x), x.dtype()), axes);
}

Value variance(Call& c, Value x, const std::vector<int>& axes) {
  const double correction = c.real("correction", 1);
  const Value count = size_value(c.builder(), count_along(x, axes), x.dtype());
  const Value spread = sum(square(x - mean(x, axes)), axes) / maximum(count - correction, 0);
  return c.op().starts_with("std") ? unary(Op::Sqrt, spread) : spread;
}

Value log_sum_exp(Call&, Value x, const std::vector<int>& axes) {
  const Value largest = reduce(Op::Max, x, axes), shift = where(less(magnitude(largest), kInfinity), largest, 0.0);
  return logarithm(sum(exponential(x - shift), axes)) + shift;
}

Value norm(Call& c, Value x, const std::vector<int>& axes) {
  const bool named = c["ord"].get<std::string>() != nullptr;
  const bool of_matrix = c.op() == "linalg_matrix_norm" || (c.op() == "linalg_norm" && axes.size() == 2);
  if (!c.has("ord") || (named && c.text("ord", "") == "fro")) return vector_norm(x, 2, axes);
  const double order = named ? 2 : c.real("ord");
  if (!of_matrix && !named) return vector_norm(x, order, axes);
  if (std::abs(order) == 2) fail(ErrorKind::Unsupported, "norms that need singular values are not supported");
  const size_t summed = std::abs(order) == 1 ? 0 : 1;
  return vector_norm(sum(magnitude(x), {axes.at(summed)}), order * kInfinity, {axes.at(1 - summed)});
}

Value matrix_norm(Call& c) {
  const Value x = c.self();
  if (c.has("dim")) return on_floats<norm>(c);
  const std::vector<int> axes = {wrap_axis(-2, x.rank()), x.rank() - 1};
  const Value kept = cast(norm(c, widen(cast(x, c.dtype(x.dtype()))), axes), c.dtype(x.dtype()));
  return c.flag("keepdim") ? kept : remove_axes(kept, axes);
}

// Eager has no answer for an empty axis.
template <Op op>
Value extreme(Call& c) {
  for (const int axis : reduced_axes(c)) require_at_most(c.builder(), 1, c.self().size(axis));
  return finish(c, reduce(op, c.self(), reduced_axes(c)), c.self().dtype());
}

// The first position of the extreme, where NaN counts as one.
template <Op op>
Value position_of_extreme(Call& c) {
  const Value x = cast(c.has("dim") ? at_least_1d(c.self()) : flattened(c.self()), compute_type(c.self().dtype()));
  const int axis = c.axis(x.rank(), 0);
  require_at_most(c.builder(), 1, x.size(axis));
  const Value is_best = equals(x, reduce(op, x, {axis})) | is_nan(x);
  const Value last = size_value(c.builder(), x.size(axis) - 1, DType::I64);
  const Value first = reduce(Op::Min, where(is_best, positions(c.builder(), x.shape(), axis), last), {axis});
  Shape kept = c.self().shape();
  for (const int reduced : reduced_axes(c)) kept[reduced] = 1;
  return finish(c, reshape(first, kept), DType::I64);
}

template <Op op>
Item extreme_with_position(Call& c) {
  if (c.has("dim")) return tuple({extreme<op>(c), position_of_extreme<op>(c)});
  if (!c.has("other")) return extreme<op>(c);
  const DType dtype = c.promoted_type({"self", "other"});
  const auto [a, b] = broadcast(c.operand("self", dtype), c.operand("other", dtype));
  return binary(op, a, b);
}

// For these an empty list means no axes.
template <Op op>
Value truth(Call& c) {
  const Value x = cast(c.self(), DType::Bool);
  const DType dtype = c.self().dtype() == DType::U8 ? DType::U8 : DType::Bool;
  return c.has("dim") && c.list("dim").empty() ? cast(x, dtype) : finish(c, reduce(op, x, reduced_axes(c)), dtype);
}

Value count_nonzero(Call& c) {
  return finish(c, sum(cast(differs(c.self(), 0), DType::I64), reduced_axes(c)), DType::I64);
}

Value sum_to_size(Call& c) {
  const Value x = cast(c.self(), accumulated_type(c));
  const Shape shape = c.shape("size");
  std::vector<int> axes = axis_range(0, x.rank());
  const int64_t leading = x.rank() - std::ssize(shape);
  std::erase_if(axes, [&](int axis) { return axis >= leading && shape[axis - leading] != 1; });
  return reshape(sum(x, axes), shape);
}

template <Op op>
Value running(Call& c) {
  const DType dtype = accumulated_type(c);
  const Value x = at_least_1d(cast(c.self(), dtype));
  return reshape(scan(on_bools(op, dtype), x, c.axis(x.rank())), c.alias()->shape());
}

// The last position so far that holds the running extreme.
template <Op op>
Item running_extreme(Call& c) {
  const Value x = at_least_1d(c.self());
  const int axis = c.axis(x.rank());
  const Value best = scan(op, x, axis);
  const Value hits = where(equals(x, best) | is_nan(x), positions(c.builder(), x.shape(), axis), 0);
  return tuple({reshape(best, c.alias()->shape()), reshape(scan(Op::Max, hits, axis), c.alias()->shape())});
}

Value trace(Call& c) { return remove_axes(sum(cast(diagonal_of(c.self(), 0), accumulated_type(c)), {0}), {0}); }

constexpr Name kVarianceParameters = "self,dim,correction|unbiased,keepdim";

constexpr Operator kOperators[] = {
    {"sum nansum", "self,dim,keepdim,dtype", accumulate<Op::Add>},
    {"prod", "self,dim,keepdim,dtype", accumulate<Op::Mul>},
    {"mean", "self,dim,keepdim,dtype", on_floats<average>},
    {"nanmean", "self,dim,keepdim,dtype", on_floats<nan_average>},
    {"var std", kVarianceParameters, on_floats<variance>},
    {"var_mean std_mean", kVarianceParameters,
     [](Call& c) {
       return tuple({on_floats<variance>(c), on_floats<average>(c)});
     }},
    {"logsumexp special_logsumexp", "self,dim,keepdim", on_floats<log_sum_exp>},
    {"norm linalg_norm linalg_vector_norm", "self,ord|p,dim,keepdim,dtype", on_floats<norm>},
    {"frobenius_norm", "self,dim,keepdim", on_floats<norm>},
    {"linalg_matrix_norm", "self,ord,dim,keepdim,dtype", matrix_norm},
    {"amax", "self,dim,keepdim", extreme<Op::Max>},
    {"amin", "self,dim,keepdim", extreme<Op::Min>},
    {"aminmax", "self,dim,keepdim",
     [](Call& c) {
       return tuple({extreme<Op::Min>(c), extreme<Op::Max>(c)});
     }},
    {"max", "self,dim,keepdim,other", extreme_with_position<Op::Max>},
    {"min", "self,dim,keepdim,other", extreme_with_position<Op::Min>},
    {"argmax", "self,dim,keepdim", position_of_extreme<Op::Max>},
    {"argmin", "self,dim,keepdim", position_of_extreme<Op::Min>},
    {"any _is_any_true", "self,dim,keepdim", truth<Op::Max>},
    {"all _is_all_true", "self,dim,keepdim", truth<Op::Min>},
    {"count_nonzero", "self,dim", count_nonzero},
    {"sum_to_size", "self,size", sum_to_size},
    {"trace", "self", trace},
    {"cumsum", "self,dim,dtype", running<Op::Add>},
    {"cumprod", "self,dim,dtype", running<Op::Mul>},
    {"cummax", "self,dim", running_extreme<Op::Max>},
    {"cummin", "self,dim", running_extreme<Op::Min>},
};

}  // namespace

Operators reduction_operators() { return kOperators; }

}  // namespace cupola::lowering
