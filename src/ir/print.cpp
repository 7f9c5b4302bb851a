// The text form of a graph, for logs and tests.
#include <fmt/format.h>

#include "ir/graph.hpp"
#include "ir/plugin.hpp"

namespace cupola {
namespace {

struct AttrPrinter {
  std::string operator()(std::monostate) const { return ""; }
  std::string operator()(const ConstantAttr& attr) const { return attr.name; }
  std::string operator()(Scalar value) const {
    return std::visit([](auto number) { return fmt::format("{}", number); }, value);
  }
  std::string operator()(const Expr& expr) const { return to_string(expr); }
  std::string operator()(Op op) const { return std::string(info(op).name); }
  std::string operator()(const IndexMap& index) const { return to_string(std::span(index)); }
  std::string operator()(const ScatterAttr& attr) const {
    return fmt::format("{} {}", attr.combine ? info(*attr.combine).name : "set", (*this)(attr.index));
  }
  std::string operator()(const AxisAttr& attr) const { return fmt::format("axis {}", attr.axis); }
  std::string operator()(const ReduceAttr& attr) const {
    return fmt::format("{} over {}", info(attr.op).name, fmt::join(attr.axes, ","));
  }
  std::string operator()(const ScanAttr& attr) const {
    return fmt::format("{} along {}", info(attr.op).name, attr.axis);
  }
  std::string operator()(const SortAttr& attr) const {
    return fmt::format("{} along {}", attr.descending ? "descending" : "ascending", attr.axis);
  }
  std::string operator()(const ConvAttr& attr) const {
    return fmt::format("stride {} dilation {} pad {}/{} groups {}", fmt::join(attr.stride, ","),
                       fmt::join(attr.dilation, ","), fmt::join(attr.pad_before, ","), fmt::join(attr.pad_after, ","),
                       attr.groups);
  }
  std::string operator()(const AttentionAttr& attr) const {
    return fmt::format("scale {}{}", attr.scale, attr.causal ? " causal" : "");
  }
  std::string operator()(const NormAttr& attr) const {
    return fmt::format("{} norm, epsilon {}", attr.centred ? "layer" : "rms", attr.epsilon);
  }
  std::string operator()(const PluginAttr& attr) const {
    return fmt::format("result {} of use {}: {}", attr.result, attr.use, to_string(*attr.call));
  }
  std::string operator()(const QuantiseAttr& attr) const {
    const std::string values =
        attr.values ? fmt::format("{} by {} from {}, ", name_of(*attr.values), attr.scale, attr.zero_point) : "";
    return fmt::format("{}{} weights{}", values, name_of(attr.weights), attr.from_model ? ", the model's" : "");
  }
  std::string operator()(const LoopAttr& attr) const {
    return fmt::format("over {} sequences\n{}", attr.sequences, to_string(*attr.body));
  }
};

}  // namespace

std::string to_string(const Attr& attr) { return std::visit(AttrPrinter{}, attr); }

std::string to_string(const Graph& graph) {
  std::string text;
  for (size_t id = 0; id < graph.symbols.size(); ++id) {
    const Symbol& symbol = graph.symbols[id];
    text += fmt::format("s{} = {} in [{}, {}]\n", id, symbol.name, symbol.min,
                        symbol.max == kUnbounded ? "inf" : std::to_string(symbol.max));
  }
  for (const Guard& guard : graph.guards) text += fmt::format("require {}\n", guard.text);
  for (const GraphInput& input : graph.inputs) {
    text += fmt::format("{} {} = %{}\n", input.initial_state ? "state" : "input", input.name, input.node);
  }
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    text +=
        fmt::format("%{}: {}{} = {}", id, name_of(node.dtype), to_string(std::span(node.shape)), name_of(node.prim));
    for (const NodeId input : node.inputs) text += fmt::format(" %{}", input);
    if (const std::string attr = to_string(node.attr); !attr.empty()) text += " {" + attr + "}";
    text += node.module.empty() ? "\n" : "  # " + node.module + "\n";
  }
  for (const Update& update : graph.updates) {
    text += fmt::format("update {} = %{}\n", graph.inputs[update.input].name, update.node);
  }
  for (const GraphOutput& output : graph.outputs) {
    text += fmt::format("{} {} = %{}\n", output.symbol ? "count" : "output", output.name, output.node);
  }
  return text;
}

}  // namespace cupola
