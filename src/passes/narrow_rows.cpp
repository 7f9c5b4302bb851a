#include <algorithm>

#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// Some rows of a tensor, where a row runs along the last axis and rows are counted in row-major order.
struct Rows {
  Expr count;
  Expr row;  // over Expr::axis(1, count)
  bool operator==(const Rows&) const = default;
};

std::span<const Expr> leading(const Shape& shape) { return std::span(shape).first(shape.size() - 1); }

Shape narrow_shape(const Rows& rows, const Shape& shape) { return {1, rows.count, shape.back()}; }

// Where the elements of a narrowed tensor lie in the whole one.
IndexMap positions_of(const Rows& rows, const Shape& shape) {
  IndexMap index = unflatten(rows.row, leading(shape));
  index.push_back(Expr::axis(2, shape.back()));
  return index;
}

// The rows of its source that these rows of a view read, if each reads one row whole.
std::optional<Rows> through_view(NodeRef view, const Rows& rows) {
  const Shape& source = view.source()->shape;
  if (source.empty()) return std::nullopt;
  const IndexMap index = compose(view.index(), positions_of(rows, view->shape));
  const Expr row = dot(leading(index), dense_strides(leading(source)));
  const bool whole =
      source.back() == 1 || (source.back() == view->shape.back() && index.back() == Expr::axis(2, source.back()));
  return whole && !depends_on(row, Atom::Kind::Axis, 2) ? std::optional(Rows{rows.count, row}) : std::nullopt;
}

// How many of its first operands give each row of the node from the same row of their own; 0 where it mixes rows.
size_t rowwise_operands(NodeRef x) {
  if (x.is(Prim::Pointwise) || x.is(Prim::Cast) || x.is(Prim::Quantise)) return x->inputs.size();
  if (x.is(Prim::Reduce)) return x->as<ReduceAttr>().axes == std::vector{x->rank() - 1} ? 1 : 0;
  return x.is(Prim::MatMul) && x->shape[0] == 1 ? 1 : 0;
}

// For each node, the only rows of it that anything reads, where those are fewer than all and it can be narrowed.
std::vector<std::optional<Rows>> find_wanted_rows(const Graph& graph) {
  std::vector<std::optional<Rows>> wanted(graph.nodes.size());
  std::vector<bool> whole(graph.nodes.size());
  const auto want = [&](NodeId id, const std::optional<Rows>& rows) {
    whole[id] = whole[id] || !rows || (wanted[id] && wanted[id] != rows);
    wanted[id] = rows;
  };
  for (const GraphOutput& output : graph.outputs) want(output.node, {});
  for (const Update& update : graph.updates) want(update.node, {});
  for (NodeId id = graph.size(); id-- > 0;) {
    const NodeRef node(graph, id);
    const size_t rowwise = rowwise_operands(node);
    if (whole[id] || (rowwise == 0 && !node.is(Prim::View))) wanted[id].reset();
    if (node.is(Prim::View) && node->rank() > 0) {
      const Expr count = element_count(leading(node->shape));
      std::optional<Rows> rows = through_view(node, wanted[id].value_or(Rows{count, Expr::axis(1, count)}));
      const Expr all = rows ? element_count(leading(node.source()->shape)) : 0;
      if (rows && (rows->count == all || !provably_less_equal(rows->count, all))) rows.reset();
      // The source may be computed before the count is known.
      if (rows && (graph.depends_on_a_count(rows->count) || graph.depends_on_a_count(rows->row))) rows.reset();
      want(node->inputs[0], rows);
      continue;
    }
    for (size_t i = 0; i < node->inputs.size(); ++i) want(node->inputs[i], i < rowwise ? wanted[id] : std::nullopt);
  }
  return wanted;
}

}  // namespace

Graph narrow_rows(const Graph& graph) {
  const std::vector<std::optional<Rows>> wanted = find_wanted_rows(graph);
  std::vector<Value> narrowed(graph.nodes.size());
  // A narrowed node also keeps its whole form, which nothing then reads.
  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeRef old) -> Value {
    const std::optional<Rows>& rows = wanted[old.id()];
    if (old.is(Prim::View)) {
      const Value source = narrowed[old->inputs[0]];
      if (!source) return {};
      const Value spread = broadcast_to(source, {1, source.size(1), old->shape.back()});
      if (!rows) return reshape(spread, old->shape);
      narrowed[old.id()] = spread;
    } else if (rows) {
      std::vector<Value> operands;
      for (int i = 0; i < std::ssize(old->inputs); ++i) {
        const NodeRef input = old.input(i);
        Value operand = narrowed[input.id()] ? narrowed[input.id()] : rewriter[input];
        if (!narrowed[input.id()] && static_cast<size_t>(i) < rowwise_operands(old)) {
          operand = view(operand, narrow_shape(*rows, input->shape), positions_of(*rows, input->shape));
        }
        operands.push_back(operand);
      }
      const Attr attr = old.is(Prim::Reduce) ? Attr(ReduceAttr{old->as<ReduceAttr>().op, {2}}) : old->attr;
      narrowed[old.id()] =
          rewriter.builder().add(old->prim, old->dtype, narrow_shape(*rows, old->shape), operands, attr);
    }
    return {};
  });
}

}  // namespace cupola
