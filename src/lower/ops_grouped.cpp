// Mixtures of experts: counting the rows of each expert, and multiplying each run of rows by its own matrix.
#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

Value histogram(Call& c) {
  if (is_half(c.self().dtype())) fail(ErrorKind::Unsupported, "eager rounds the edges of 16-bit bins in its own way");
  const Value x = flattened(cast(c.self(), compute_type(c.self().dtype())));
  const int64_t bins = c.integer("bins", 100);
  const double given_low = c.real("min", 0), given_high = c.real("max", 0);
  if (bins < 1 || !(given_low <= given_high)) fail(ErrorKind::InvalidArgument, "it needs a bin, and min <= max");
  const auto edge = [&](double value) { return c.builder().fill(x.dtype(), {1}, round_to(x.dtype(), value)); };
  Value low = edge(given_low), high = edge(given_high);
  if (given_low == given_high) {
    const Value least = reduce(Op::Min, x, {0}), most = reduce(Op::Max, x, {0});
    const Value margin = cast(equals(least, most), x.dtype());
    low = least - margin;
    high = most + margin;
  }
  const Value inside = at_most(low, x) & at_most(x, high);
  const Value bin = cast(where(inside, (x - low) * bins / (high - low), 0), DType::I64);
  const Value counts = scatter(c.builder().fill(DType::I64, {bins}, int64_t{0}), cast(inside, DType::I64),
                               {Expr::value(0, bins)}, {clip(bin, 0, bins - 1)}, Op::Add);
  return cast(counts, c.self().dtype());
}

// For each position below `count`, how many of the ascending `ends` it has reached.
Value runs_passed(Value ends, const Expr& count) {
  const Value position = positions(*ends.builder, {count, ends.size(0)}, 0);
  return remove_axes(sum(cast(at_most(ends, position), DType::I64), {1}), {1});
}

// The rows are dealt into blocks of one length, each with one matrix. With blocks as long as the mean run there are at
// most twice as many as runs, whatever the runs' lengths. So no size depends on them, and the call need not wait.
Value grouped_product(Call& c) {
  const Value x = c.tensor("self"), matrices = c.tensor("mat2");
  if (x.rank() != 2 || matrices.rank() != 3 || !c.has("offs") || matrices.size(0) == 0) {
    fail(ErrorKind::Unsupported, "only runs of rows, with a matrix for each, are supported");
  }
  const Expr rows = x.size(0), runs = matrices.size(0), length = ceil_div(rows, runs), blocks = min(rows, runs * 2);
  const auto value_of = [&](const Expr& size) { return size_value(c.builder(), size, DType::I64); };
  const Value ends = conform(cast(c.tensor("offs"), DType::I64), {runs});
  const Value starts = pad_axis(slice(ends, 0, 0, runs - 1), 0, 1, 0, int64_t{0});
  const Value own_blocks = (ends - starts + value_of(length - 1)) / value_of(length);
  const Value block_ends = scan(Op::Add, own_blocks, 0);
  // What to add to a row's position for its place in the blocks.
  const Value shifts = (block_ends - own_blocks) * value_of(length) - starts;

  const Value run_of_block = minimum(runs_passed(block_ends, blocks), value_of(runs - 1));
  const Shape dealt = {blocks, length};
  const Value place = c.builder().index(dealt, dot(axes_of(dealt), dense_strides(dealt)));
  const Value row = clip(place - unsqueeze(index_select(shifts, 0, run_of_block), 1), 0, value_of(rows - 1));
  const Value weights = transpose(index_select(transpose(matrices, 1, 2), 0, run_of_block), 1, 2);
  const Value products = reshape(product(index_select(x, 0, row), weights), {blocks * length, matrices.size(2)});

  const Value run_of_row = runs_passed(ends, rows);
  const Value own_place =
      positions(c.builder(), {rows}, 0) + index_select(shifts, 0, minimum(run_of_row, value_of(runs - 1)));
  const Value result = index_select(products, 0, clip(own_place, 0, value_of(blocks * length - 1)));
  return where(unsqueeze(less(run_of_row, value_of(runs)), 1), result, 0);
}

constexpr Operator kOperators[] = {
    {"histc", "self,bins,min,max", histogram},
    {"_grouped_mm transformers::grouped_mm_fallback", "self|input,mat2|weight,offs", grouped_product},
};

}  // namespace

Operators grouped_operators() { return kOperators; }

}  // namespace cupola::lowering
