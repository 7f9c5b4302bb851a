#include "passes/rewriter.hpp"

#include "ir/error.hpp"

namespace cupola {
namespace {

template <class Visit>
void for_each_root(Graph& graph, const Visit& visit) {
  for (GraphInput& input : graph.inputs) visit(input.node);
  for (GraphOutput& output : graph.outputs) visit(output.node);
  for (Update& update : graph.updates) visit(update.node);
}

}  // namespace

Value Rewriter::copy(NodeRef old) {
  if (old.is(Prim::View) && NodeRef((*this)[old.input(0)]).is(Prim::View)) {
    return view((*this)[old.input(0)], old->shape, old->as<IndexMap>());
  }
  // It was verified when it was made, and its operands have kept their types and shapes.
  Node& node = new_.nodes.emplace_back(old_[old.id()]);
  for (NodeId& input : node.inputs) input = new_ids_[input];
  return builder_.at(new_.size() - 1);
}

Graph Rewriter::run(const Graph& graph, const Rule& rule) {
  Rewriter rewriter(graph);
  rewriter.new_ = {{}, graph.symbols, graph.guards, graph.inputs, graph.outputs, graph.updates};
  rewriter.new_.nodes.reserve(graph.nodes.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const NodeRef old(graph, id);
    rewriter.builder_.set_module(old->module);
    Value value = old.is(Prim::Input) ? Value{} : rule(rewriter, old);
    if (!value) value = rewriter.copy(old);
    if (value.dtype() != old->dtype || value.node().shape != old->shape) {
      fail(ErrorKind::Internal, "a pass changed the type or shape of a {} in '{}'", name_of(old->prim), old->module);
    }
    rewriter.new_ids_.push_back(value.id);
  }
  for_each_root(rewriter.new_, [&](NodeId& id) { id = rewriter.new_ids_[id]; });
  return without_dead_nodes(std::move(rewriter.new_));
}

Graph Rewriter::run_on_copies(const Graph& graph, const std::function<Value(Value)>& rule) {
  return run(graph, [&](Rewriter& rewriter, NodeRef old) {
    const Value copy = rewriter.copy(old), better = rule(copy);
    return better ? better : copy;
  });
}

Graph without_dead_nodes(Graph graph) {
  std::vector<bool> live(graph.nodes.size());
  for_each_root(graph, [&](NodeId id) { live[id] = true; });
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    if (!live[id]) continue;
    for (const NodeId input : graph[id].inputs) live[input] = true;
  }

  std::vector<NodeId> new_ids(graph.nodes.size(), kNoNode);
  NodeId kept = 0;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!live[id]) continue;
    for (NodeId& input : graph.nodes[id].inputs) input = new_ids[input];
    if (kept != id) graph.nodes[kept] = std::move(graph.nodes[id]);
    new_ids[id] = kept++;
  }
  graph.nodes.resize(kept);
  for_each_root(graph, [&](NodeId& id) { id = new_ids[id]; });
  return graph;
}

}  // namespace cupola
