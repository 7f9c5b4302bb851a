#include "passes/equivalence.hpp"

#include <fmt/format.h>

#include <map>
#include <string>
#include <vector>

#include "passes/passes.hpp"

namespace cupola {
namespace {

// Gives equal numbers to nodes that apply one primitive to operands with equal numbers, in any graph.
class Numbering {
 public:
  // Those of the outputs, and of each update's input and value.
  std::vector<size_t> results_of(const Graph& graph) {
    std::vector<size_t> numbers;
    std::map<NodeId, size_t> inputs;
    for (const GraphInput& input : graph.inputs) inputs.emplace(input.node, inputs.size());
    for (const Node& node : graph.nodes) {
      std::string text = fmt::format("{} {} {} {{{}}}", name_of(node.prim), name_of(node.dtype),
                                     to_string(std::span(node.shape)), to_string(node.attr));
      for (const NodeId input : node.inputs) text += fmt::format(" {}", numbers[input]);
      if (node.prim == Prim::Input) text += fmt::format(" {}", inputs.at(static_cast<NodeId>(numbers.size())));
      // A weight is known by its name, and a literal by its value.
      if (const auto* constant = std::get_if<ConstantAttr>(&node.attr); constant && constant->name.empty()) {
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

Graph plainest(const Graph& graph) { return simplify(simplify_attention(simplify(hoist_broadcasts(simplify(graph))))); }

}  // namespace

bool compute_the_same(const Graph& a, const Graph& b) {
  Numbering numbering;
  return numbering.results_of(plainest(a)) == numbering.results_of(plainest(b));
}

}  // namespace cupola
