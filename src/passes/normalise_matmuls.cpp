#include "passes/linear.hpp"
#include "passes/order_matmul_rows.hpp"
#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// Batches that share `b` are more rows of one batch.
Value join_batches(Value x) {
  const Value a = operand(x, 0), b = operand(x, 1);
  if (x.size(0) == 1 || depends_on_axis(NodeRef(b).index(), 0) || !NodeRef(b).source().constant()) return {};
  const Value rows = reshape(a, {1, a.size(0) * a.size(1), a.size(2)});
  return reshape(matmul(rows, slice(b, 0, 0, 1)), x.shape());
}

// Where the rows are those of a tensor whose two leading axes were swapped, as sequence-first layers do, the swap moves
// to the result. There the next swap usually undoes it, and nothing is copied.
Value read_rows_in_order(Value x) {
  const Value a = operand(x, 0), source = source_of(a);
  const Expr rows = a.size(1), depth = a.size(2);
  if (x.size(0) != 1 || element_count(source.shape()) != rows * depth) return {};
  IndexMap index = axes_of(x.shape());
  for (const Expr& inner : divisors_of_axis(NodeRef(a).index(), 1)) {
    const std::optional<Expr> outer = exact_div(rows, inner);
    if (!outer) continue;
    const Expr row = mod(index[1], inner) * *outer + floor_div(index[1], inner);
    if (NodeRef(a).position() != dot(IndexMap{row, Expr::axis(2, depth)}, Shape{depth, 1})) continue;
    index[1] = row;
    return view(matmul(reshape(source, a.shape()), operand(x, 1)), x.shape(), index);
  }
  return {};
}

// A depth of one leaves nothing to add up, as in a table of positions times frequencies.
Value outer_product(Value x) { return operand(x, 0) * permute(operand(x, 1), {0, 2, 1}); }

Value normalised(Value x) {
  if (operand(x, 0).size(2) == 1) return outer_product(x);
  const Value joined = join_batches(x);
  return joined ? joined : read_rows_in_order(x);
}

}  // namespace

Graph order_matmul_rows(const Graph& graph) {
  return Rewriter::run_on_copies(graph, [](Value x) { return NodeRef(x).is(Prim::MatMul) ? normalised(x) : Value{}; });
}

Graph normalise_matmuls(const Graph& graph, const Target& target) {
  return Rewriter::run_on_copies(
      graph, [&](Value x) { return NodeRef(x).is(Prim::MatMul) ? normalised(x) : conv_as_matmul(x, target); });
}

}  // namespace cupola
