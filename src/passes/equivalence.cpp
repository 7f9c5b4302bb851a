#include "passes/equivalence.hpp"

#include <fmt/format.h>

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "passes/passes.hpp"

namespace cupola {
namespace {

// A caller's input is known by its position, and a weight or a buffer by its tensor. Each graph makes its own count of
// random draws.
std::string identity_of(const GraphInput& input, size_t position) {
  if (!input.initial_state) return std::to_string(position);
  if (input.name == "random_state") return input.name;
  return fmt::format("at {}", fmt::ptr(input.initial_state->data.get()));
}

// A refit can change any weight, so nothing may be concluded from the values of one.
Graph with_weights_as_inputs(Graph graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    Node& node = graph.nodes[id];
    if (node.prim != Prim::Constant || node.as<ConstantAttr>().name.empty()) continue;
    const auto [tensor, name] = std::get<ConstantAttr>(std::exchange(node.attr, {}));
    node.prim = Prim::Input;
    graph.inputs.push_back({name, id, {}, tensor});
  }
  return graph;
}

// Gives equal numbers to nodes that apply one primitive to operands with equal numbers, in any graph.
class Numbering {
 public:
  // Those of the outputs, and of each update's input and value.
  std::vector<size_t> results_of(const Graph& graph) {
    std::vector<size_t> numbers;
    std::map<NodeId, std::string> inputs;
    for (const GraphInput& input : graph.inputs) inputs.emplace(input.node, identity_of(input, inputs.size()));
    for (const Node& node : graph.nodes) {
      std::string text = fmt::format("{} {} {} {{{}}}", name_of(node.prim), name_of(node.dtype),
                                     to_string(std::span(node.shape)), to_string(node.attr));
      for (const NodeId input : node.inputs) text += fmt::format(" {}", numbers[input]);
      if (node.prim == Prim::Input) text += fmt::format(" {}", inputs.at(static_cast<NodeId>(numbers.size())));
      if (const auto* constant = std::get_if<ConstantAttr>(&node.attr)) {
        text.append(reinterpret_cast<const char*>(constant->tensor.data.get()), constant->tensor.bytes());
      }
      numbers.push_back(known_.try_emplace(std::move(text), known_.size()).first->second);
    }
    std::vector<size_t> results;
    for (const GraphOutput& output : graph.outputs) results.push_back(numbers[output.node]);
    for (const Update& update : graph.updates) {
      results.insert(results.end(), {numbers[graph.inputs[update.input].node], numbers[update.node]});
    }
    return results;
  }

 private:
  std::map<std::string, size_t> known_;
};

Graph plainest(const Graph& graph) {
  return simplify(simplify_attention(simplify(hoist_broadcasts(simplify(with_weights_as_inputs(graph))))));
}

}  // namespace

bool compute_the_same(const Graph& a, const Graph& b) {
  Numbering numbering;
  return numbering.results_of(plainest(a)) == numbering.results_of(plainest(b));
}

}  // namespace cupola
