// Finds the writes that can go straight into an input, so that a step of a key-value cache copies nothing.
#include <algorithm>

#include "fuse/stages.hpp"

namespace cupola {
namespace {

// For each node, the last stored node whose step reads it, leaving aside scatters that have it as their base.
std::vector<NodeId> find_last_readers(const Graph& graph, const std::vector<Storage>& storage) {
  std::vector<NodeId> last(graph.nodes.size(), -1);
  for (const GraphOutput& output : graph.outputs) last[output.node] = graph.size();
  for (const Update& update : graph.updates) last[update.node] = graph.size();
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (storage[id] == Storage::Dead) continue;
    const NodeId reader = storage[id] == Storage::Stored ? id : last[id];
    // A base that is not stored is computed from others, which the scatter's step then reads like any step.
    const bool has_stored_base = node.prim == Prim::Scatter && storage[node.inputs[0]] == Storage::Stored;
    for (const NodeId input : std::span(node.inputs).subspan(has_stored_base ? 1 : 0)) {
      last[input] = std::max(last[input], reader);
    }
  }
  return last;
}

}  // namespace

std::vector<bool> find_scatters_in_place(const Graph& graph, const std::vector<Storage>& storage) {
  std::vector<bool> in_place(graph.nodes.size());
  // A call can still fail after an early phase, and must then have changed nothing.
  const auto is_count = [](const GraphOutput& output) { return output.symbol.has_value(); };
  if (graph.updates.empty() || std::ranges::any_of(graph.outputs, is_count)) return in_place;

  const std::vector<NodeId> last_reader = find_last_readers(graph, storage);
  std::vector<int> scatters_onto(graph.nodes.size());
  NodeId last_plugin = -1;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].prim == Prim::Scatter) ++scatters_onto[graph[id].inputs[0]];
    if (graph[id].prim == Prim::Plugin) last_plugin = id;
  }
  for (const Update& update : graph.updates) {
    std::vector<NodeId> chain;
    NodeId id = update.node;
    for (; graph[id].prim == Prim::Scatter; id = graph[id].inputs[0]) {
      const NodeId base = graph[id].inputs[0];
      if (scatters_onto[base] > 1 || last_reader[base] >= id) break;
      if (id < last_plugin) break;  // a user's kernel can fail too
      chain.push_back(id);
    }
    if (id != graph.inputs[update.input].node) continue;
    for (const NodeId link : chain) in_place[link] = true;
  }
  return in_place;
}

}  // namespace cupola
