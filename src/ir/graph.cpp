#include "ir/graph.hpp"

#include <algorithm>
#include <array>

#include "ir/plugin.hpp"

namespace cupola {

constexpr std::array<std::string_view, 22> kPrimNames = {
    "input", "constant",  "fill",    "index",  "pointwise", "cast",       "quantise", "saturate",
    "view",  "gather",    "scatter", "concat", "reduce",    "scan",       "sort",     "matmul",
    "conv",  "attention", "loop",    "plugin", "moments",   "norm_matmul"};
static_assert(kPrimNames.size() == static_cast<size_t>(Prim::NormMatMul) + 1);

std::string_view name_of(Prim prim) { return kPrimNames[static_cast<size_t>(prim)]; }

std::optional<Prim> prim_named(std::string_view name) {
  for (size_t i = 0; i < kPrimNames.size(); ++i) {
    if (kPrimNames[i] == name) return static_cast<Prim>(i);
  }
  return std::nullopt;
}

constexpr std::array<std::string_view, 4> kWeightFormatNames = {"float", "int8", "fp8", "int4"};

std::string_view name_of(WeightFormat format) { return kWeightFormatNames[static_cast<size_t>(format)]; }

std::optional<WeightFormat> weight_format_named(std::string_view name) {
  const auto position = std::ranges::find(kWeightFormatNames, name) - kWeightFormatNames.begin();
  return position < std::ssize(kWeightFormatNames) ? std::optional(static_cast<WeightFormat>(position)) : std::nullopt;
}

std::vector<int64_t> Graph::size_hints() const {
  std::vector<int64_t> hints;
  hints.reserve(symbols.size());
  for (const Symbol& symbol : symbols) hints.push_back(symbol.hint);
  return hints;
}

std::vector<int> Graph::use_counts() const {
  std::vector<int> counts(nodes.size());
  for (const Node& node : nodes) {
    for (const NodeId input : node.inputs) ++counts[input];
  }
  for (const GraphOutput& output : outputs) ++counts[output.node];
  for (const Update& update : updates) ++counts[update.node];
  return counts;
}

bool Graph::depends_on_a_count(const Expr& size) const {
  for (auto output = outputs.rbegin(); output != outputs.rend() && output->symbol; ++output) {
    if (depends_on(size, Atom::Kind::Symbol, output->symbol)) return true;
  }
  return false;
}

bool uses_symbol(const Node& node, int symbol) {
  const auto uses = [&](const Expr& expr) { return depends_on(expr, Atom::Kind::Symbol, symbol); };
  if (const auto* element = std::get_if<Expr>(&node.attr); element != nullptr && uses(*element)) return true;
  if (const auto* plugin = std::get_if<PluginAttr>(&node.attr)) {
    bool found = false;
    for_each_size(*plugin->call, [&](const Expr& size) { found = found || uses(size); });
    return found;
  }
  const auto* scatter = std::get_if<ScatterAttr>(&node.attr);
  const IndexMap* index = scatter != nullptr ? &scatter->index : std::get_if<IndexMap>(&node.attr);
  return std::ranges::any_of(node.shape, uses) || (index != nullptr && std::ranges::any_of(*index, uses));
}

Shape conv_shape(const Shape& x, const Shape& weight, const ConvAttr& attr) {
  Shape shape = {x[0]};
  for (size_t i = 0; i < attr.stride.size(); ++i) {
    const Expr reach = (weight[i + 1] - 1) * attr.dilation[i] + 1;
    shape.push_back(floor_div(x[i + 1] + attr.pad_before[i] + attr.pad_after[i] - reach, attr.stride[i]) + 1);
  }
  shape.push_back(weight[0]);
  return shape;
}

}  // namespace cupola
