#include <algorithm>

#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// The nodes that end up stored: in a constant, or as a mask. Fusion makes the others cheap as they are.
std::vector<bool> nodes_to_shrink(const Graph& graph) {
  std::vector<bool> from_input(graph.nodes.size()), wanted(graph.nodes.size());
  const std::vector<bool> from_indices = index_arithmetic(graph);
  for (NodeId id = 0; id < graph.size(); ++id) {
    from_input[id] = graph[id].prim == Prim::Input ||
                     std::ranges::any_of(graph[id].inputs, [&](NodeId input) { return from_input[input]; });
  }
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const NodeRef node(graph, id);
    if (!from_input[id] && !from_indices[id]) wanted[id] = true;
    if (node.is(Prim::Attention) && node->inputs.size() == 4) wanted[node->inputs[3]] = true;
    if (!wanted[id] || !(node.is_elementwise() || node.is(Prim::Gather))) continue;
    for (const NodeId input : node->inputs) wanted[input] = true;
  }
  return wanted;
}

// An empty view may hold any index. One that has lost its empty axis may not.
bool may_read_out_of_range(NodeRef view) {
  const IndexMap index = view.index();
  for (size_t axis = 0; axis < index.size(); ++axis) {
    if (!provably_less_equal(0, index[axis]) || !provably_less_equal(index[axis] + 1, view.source()->shape[axis])) {
      return true;
    }
  }
  return false;
}

bool is_repeated_along(NodeRef x, int axis) {
  if (x.is(Prim::Fill)) return true;
  if (x.is(Prim::Index)) return !depends_on(x->as<Expr>(), Atom::Kind::Axis, axis);
  return x.is(Prim::View) && !depends_on_axis(x->as<IndexMap>(), axis) &&
         (x->shape[axis].range().min > 0 || !may_read_out_of_range(x));
}

Value hoist(Rewriter& rewriter, NodeRef old) {
  std::vector<Value> operands;
  for (int position = 0; position < std::ssize(old->inputs); ++position) {
    operands.push_back(rewriter[old.input(position)]);
  }
  // A gather's data has a shape of its own.
  const std::span<Value> shaped = std::span(operands).subspan(old.is(Prim::Gather) ? 1 : 0);

  Shape small = old->shape;
  for (int axis = 0; axis < old->rank(); ++axis) {
    if (old.is(Prim::Gather) && depends_on_axis(old->as<IndexMap>(), axis)) continue;
    if (std::ranges::all_of(shaped, [&](Value x) { return is_repeated_along(x, axis); })) small[axis] = 1;
  }
  if (small == old->shape || element_count(old->shape) == 0) return {};

  Builder& builder = rewriter.builder();
  for (Value& x : shaped) {
    const Node& node = x.node();
    x = node.prim == Prim::View ? view(x, small, axes_of(small))
                                : builder.add(node.prim, node.dtype, small, {}, node.attr);
  }
  return broadcast_to(builder.add(old->prim, old->dtype, small, operands, old->attr), old->shape);
}

}  // namespace

Graph hoist_broadcasts(const Graph& graph) {
  const std::vector<bool> wanted = nodes_to_shrink(graph);
  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeRef old) {
    const bool computes = old.is(Prim::Pointwise) || old.is(Prim::Cast) || old.is(Prim::Gather);
    return wanted[old.id()] && computes ? hoist(rewriter, old) : Value{};
  });
}

}  // namespace cupola
