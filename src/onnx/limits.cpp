#include "onnx/limits.hpp"

#include <algorithm>

#include "ir/plugin.hpp"

namespace cupola::onnx {
namespace {

constexpr int64_t kMostSorted = 3840;
constexpr int64_t kMostIntegerTerms = int64_t{1} << 27;  // a runtime may hold them all at once
constexpr int kMostAxes = 8;

// TensorRT would narrow float64 without a word, and has 8-bit types only for quantised values.
bool is_expressible(DType dtype) {
  return dtype != DType::F64 && dtype != DType::I16 && dtype != DType::I8 && dtype != DType::F8E4M3;
}

std::string obstacle_in(NodeRef node, const Graph& graph) {
  if (!is_expressible(node->dtype)) return std::string(name_of(node->dtype));
  for (const NodeId input : node->inputs) {
    if (!is_expressible(graph[input].dtype)) return std::string(name_of(graph[input].dtype));
  }
  if (node->rank() > kMostAxes) return fmt::format("a tensor of more than {} axes", kMostAxes);
  switch (node->prim) {
    case Prim::Pointwise: {
      const OpInfo& op = info(node->as<Op>());
      const bool on_bits =
          node->dtype != DType::Bool && (op.domain == OpDomain::Bits || op.domain == OpDomain::Integer);
      if (on_bits) return fmt::format("the bitwise operation '{}'", op.name);
      return op.op == Op::Erfc || op.op == Op::Lgamma ? std::string(op.name) : "";
    }
    case Prim::Scan: return node->as<ScanAttr>().op == Op::Mul && is_float(node->dtype) ? "cumprod of floats" : "";
    case Prim::Sort:
      if (provably_less_equal(sorted_count(graph, node.id()), kMostSorted)) return "";
      return fmt::format("a sort or topk that may give more than {} values in a row", kMostSorted);
    case Prim::MatMul:
      if (is_float(node->dtype)) return "";
      if (provably_less_equal(element_count(node->shape) * node.input(0)->shape[2], kMostIntegerTerms)) return "";
      return fmt::format("a matrix product of integers that may have more than {} terms", kMostIntegerTerms);
    case Prim::Conv:
      if (!std::ranges::all_of(node.input(1)->shape, &Expr::is_constant)) {
        return "a convolution whose weight has a dynamic size";
      }
      return is_float(node.input(0)->dtype) ? "" : "a convolution of integers";
    case Prim::Quantise: return node->as<QuantiseAttr>().weights == WeightFormat::Int4 ? "int4 weights" : "";
    case Prim::Loop: return find_refusal(*node->as<LoopAttr>().body).value_or(Refusal()).what;
    case Prim::Plugin: return fmt::format("the plugin '{}'", node->as<PluginAttr>().call->plugin->name);
    case Prim::Saturate:
    case Prim::Moments:
    case Prim::NormMatMul: return std::string(name_of(node->prim));
    default: return "";
  }
}

}  // namespace

int random_state_uses(const Graph& graph) {
  if (graph.inputs.empty() || graph.inputs.back().name != "random_state" || !graph.inputs.back().initial_state)
    return 0;
  return graph.use_counts()[graph.inputs.back().node];
}

Expr sorted_count(const Graph& graph, NodeId sort) {
  const int axis = graph[sort].as<SortAttr>().axis;
  const Expr& length = graph[sort].shape[axis];
  if (std::ranges::count(graph.outputs, sort, &GraphOutput::node) > 0) return length;
  if (std::ranges::count(graph.updates, sort, &Update::node) > 0) return length;
  int64_t most = 0;
  for (NodeId id = sort + 1; id < graph.size(); ++id) {
    if (std::ranges::count(graph[id].inputs, sort) == 0) continue;
    if (graph[id].prim != Prim::View) return length;
    most = std::max(most, graph[id].as<IndexMap>()[axis].range().max + 1);
  }
  return most == 0 ? length : min(length, most);
}

std::optional<Refusal> find_refusal(const Graph& graph, NodeId first) {
  for (const GraphOutput& output : graph.outputs) {
    if (output.symbol && output.node >= first) {
      return Refusal{"a size that depends on the contents of a tensor", graph[output.node].module};
    }
  }
  if (random_state_uses(graph) > 1) return Refusal{"random numbers", ""};
  for (NodeId id = first; id < graph.size(); ++id) {
    if (std::string what = obstacle_in({graph, id}, graph); !what.empty()) return Refusal{what, graph[id].module};
  }
  return std::nullopt;
}

}  // namespace cupola::onnx
