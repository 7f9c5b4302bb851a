#include "lower/failed_calls.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "lower/values.hpp"

namespace cupola::lowering {
namespace {

std::vector<bool> find_needed(const Graph& graph, const std::vector<Value>& assertions) {
  std::vector<bool> needed(graph.nodes.size());
  for (const GraphOutput& output : graph.outputs) needed[output.node] = true;
  for (const Update& update : graph.updates) needed[update.node] = true;
  for (const Value assertion : assertions) needed[assertion.id] = true;
  for (NodeId id = graph.size(); id-- > 0;) {
    for (const NodeId input : graph[id].inputs) needed[input] = needed[input] || needed[id];
  }
  return needed;
}

// The operands that a gather or a scatter checks, with their extents.
std::map<NodeId, Expr> checked_operands(const Node& node) {
  std::map<NodeId, Expr> extents;
  const bool scatters = node.prim == Prim::Scatter;
  if (!scatters && node.prim != Prim::Gather) return extents;
  for (const Expr& position : scatters ? node.as<ScatterAttr>().index : node.as<IndexMap>()) {
    for_each_atom(position, [&](const Atom& atom) {
      if (atom.kind == Atom::Kind::Value) extents.emplace(node.inputs[atom.id + (scatters ? 2 : 1)], atom.a);
    });
  }
  return extents;
}

// Each index once, where a broadcast repeats them.
Value without_repeats(Value x) {
  for (int axis = 0; axis < x.rank() && x.node().prim == Prim::View; ++axis) {
    const auto varies = [&](const Expr& position) { return depends_on(position, Atom::Kind::Axis, axis); };
    if (x.size(axis).range().min > 0 && std::ranges::none_of(x.node().as<IndexMap>(), varies)) x = slice(x, axis, 0, 1);
  }
  return x;
}

Value all_within(Value given, const Expr& extent) {
  const Value index = cast(without_repeats(given), DType::I64);
  const Value inside = at_most(0, index) & less(index, index.builder->index({}, extent));
  if (element_count(inside.shape()) == 1) return reshape(inside, {});
  return equals(reshape(reduce(Op::Add, flattened(cast(~inside, DType::I64)), {0}), {}), 0);
}

// `cache[layer, positions] = keys` writes to a view, and puts that back. The two become one if the outer is left alone.
NodeId innermost_write(const Graph& graph, NodeId id) {
  const Node &outer = graph[id], &inner = graph[outer.inputs[1]];
  const ScatterAttr& attr = outer.as<ScatterAttr>();
  if (outer.inputs.size() > 2 || attr.combine || inner.prim != Prim::Scatter || inner.rank() == 0) return id;
  const Node& part = graph[inner.inputs[0]];
  const bool puts_back =
      part.prim == Prim::View && part.inputs[0] == outer.inputs[0] && part.as<IndexMap>() == attr.index;
  return puts_back ? outer.inputs[1] : id;
}

// The scatters that make up the update. None where it is anything more.
std::vector<NodeId> writes_to_rows(const Graph& graph, const Update& update) {
  std::vector<NodeId> chain;
  NodeId id = update.node;
  for (; graph[id].prim == Prim::Scatter && graph[id].rank() > 0; id = graph[id].inputs[0]) {
    chain.push_back(innermost_write(graph, id));
  }
  return id == graph.inputs[update.input].node ? chain : std::vector<NodeId>{};
}

// A scatter writes nothing, and reports an error, where one of its indices is out of range.
void skip_unless(Node& scatter, Value holds) {
  const Shape shape = holds.builder->at(scatter.inputs[1]).shape();
  Expr& position = std::get<ScatterAttr>(scatter.attr).index[0];
  position = position + Expr::value(static_cast<int>(scatter.inputs.size()) - 2, 1);
  scatter.inputs.push_back(broadcast_to(cast(~holds, DType::I64), shape).id);
}

}  // namespace

std::vector<Value> guard_state(Builder& builder, std::vector<Value> assertions, bool checks_indices) {
  Graph& graph = builder.graph();
  const NodeId count = graph.size();
  std::vector<bool> writes_rows(count);
  std::vector<Update*> whole_updates;
  bool has_state = false;
  // Such a graph writes nothing in place, and its nodes must keep their order.
  const bool has_counts =
      std::ranges::any_of(graph.outputs, [](const GraphOutput& output) { return output.symbol.has_value(); });
  for (Update& update : graph.updates) {
    if (!graph.inputs[update.input].initial_state) continue;
    has_state = true;
    const std::vector<NodeId> chain = has_counts ? std::vector<NodeId>{} : writes_to_rows(graph, update);
    for (const NodeId link : chain) writes_rows[link] = true;
    if (chain.empty()) whole_updates.push_back(&update);
  }
  if (!has_state || (assertions.empty() && !checks_indices)) return assertions;

  // A node follows its operands, so the graph is written out again with the conditions in their places.
  const std::vector<bool> needed = find_needed(graph, assertions);
  std::vector<NodeId> moved(count);
  Value holds;
  const auto require = [&](Value condition) { holds = holds ? holds & condition : condition; };
  for (NodeId id = 0; id < count; ++id) {
    moved[id] = id;
    if (!needed[id]) continue;
    if (!graph[id].inputs.empty()) {
      Node node = graph[id];
      for (NodeId& input : node.inputs) input = moved[input];
      builder.set_module(node.module);
      if (checks_indices) {
        for (const auto& [operand, extent] : checked_operands(node)) require(all_within(builder.at(operand), extent));
      }
      if (writes_rows[id] && holds) skip_unless(node, holds);
      if (!has_counts) {
        moved[id] = graph.size();
        graph.nodes.push_back(std::move(node));
      }
    }
    if (std::ranges::count(assertions, id, &Value::id) > 0) require(builder.at(moved[id]));
  }
  builder.set_module({});
  if (!holds) return assertions;

  for (GraphOutput& output : graph.outputs) output.node = moved[output.node];
  for (Update& update : graph.updates) update.node = moved[update.node];
  for (Value& assertion : assertions) assertion.id = moved[assertion.id];
  for (Update* update : whole_updates) {
    update->node = select(holds, builder.at(update->node), builder.at(graph.inputs[update->input].node)).id;
  }
  // A bad index whose element nothing reads must not hold back an update in silence.
  return whole_updates.empty() ? assertions : std::vector{holds};
}

}  // namespace cupola::lowering
