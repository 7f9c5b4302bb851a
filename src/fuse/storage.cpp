#include <algorithm>

#include "fuse/stages.hpp"

namespace cupola {
namespace {

// Bounds the size of one inlined expression, and with it the depth of recursion.
constexpr int kMostInlinedNodes = 96;
constexpr size_t kMostInlinedParts = 4;
constexpr int kMostRepeatedNodes = 12;

bool has_core(const Node& node) { return node.prim >= Prim::Scan; }

// Costs nothing to repeat, so its readers count as readers of its source.
bool is_transparent(const Graph& graph, const Node& node) {
  return node.prim == Prim::View ||
         (node.prim == Prim::Cast && size_of(node.dtype) > size_of(graph[node.inputs[0]].dtype));
}

bool is_narrow_product(const Graph& graph, const Node& node) {
  return (node.prim == Prim::MatMul || node.prim == Prim::Conv) && node.dtype != graph[node.inputs[1]].dtype;
}

// Inlined, a concatenation reads every part at every position, which an empty part cannot bear.
bool may_have_an_empty_part(const Graph& graph, const Node& concat) {
  return std::ranges::any_of(concat.inputs, [&](NodeId part) {
    return !provably_less_equal(1, graph[part].shape[concat.as<AxisAttr>().axis]);
  });
}

// They would have to store the parts anyway.
bool joins_convolutions(const Graph& graph, const Node& concat) {
  return std::ranges::all_of(concat.inputs, [&](NodeId part) {
    return graph[graph[part].prim == Prim::View ? graph[part].inputs[0] : part].prim == Prim::Conv;
  });
}

struct Demand {
  int reads = 0;           // of each element; 2 stands for any more
  bool by_core = false;    // a core reads it from memory
  bool by_other = false;   // something but a pointwise operation reads it
  bool by_concat = false;  // an inlined concatenation reads it, as in a rotary embedding
  bool by_rest = false;    // something but those two reads it, or it is broadcast
};

// Stored, its parts can be written in place; inlined, it saves a kernel for a reader that is pointwise.
bool may_inline_concat(const Graph& graph, const Node& concat, const Demand& demand) {
  return !demand.by_other && concat.inputs.size() <= kMostInlinedParts && !may_have_an_empty_part(graph, concat) &&
         !joins_convolutions(graph, concat);
}

bool repeats_its_input(const Graph& graph, const Node& node, NodeId input) {
  return !provably_less_equal(element_count(node.shape), element_count(graph[input].shape));
}

std::vector<Demand> find_demand(const Graph& graph) {
  std::vector<Demand> demand(graph.nodes.size());
  const auto read = [&](NodeId id, Demand more) {
    demand[id] = {std::min(demand[id].reads + more.reads, 2), demand[id].by_core || more.by_core,
                  demand[id].by_other || more.by_other, demand[id].by_concat || more.by_concat,
                  demand[id].by_rest || more.by_rest};
  };
  constexpr Demand kByCaller{.reads = 1, .by_other = true, .by_rest = true};
  for (const GraphOutput& output : graph.outputs) read(output.node, kByCaller);
  for (const Update& update : graph.updates) read(update.node, kByCaller);
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    const bool is_other = node.prim != Prim::Pointwise;
    const bool joins = node.prim == Prim::Concat && demand[id].reads == 1 && may_inline_concat(graph, node, demand[id]);
    for (size_t i = 0; i < node.inputs.size() && demand[id].reads > 0; ++i) {
      const NodeId input = node.inputs[i];
      Demand more{1, has_core(node), is_other, joins, is_other && !joins};
      if (node.prim == Prim::Pointwise && i > 0 && input == node.inputs[i - 1]) continue;
      if (is_transparent(graph, node) && (node.prim == Prim::View || !demand[id].by_core)) more = demand[id];
      const bool repeats = repeats_its_input(graph, node, input);
      if (repeats && (node.prim == Prim::View || (node.prim == Prim::Gather && i == 0))) {
        more.reads = 2;
        more.by_rest = true;
      }
      read(input, more);
    }
  }
  return demand;
}

bool is_plain_arithmetic(Op op) { return op == Op::Add || op == Op::Sub || op == Op::Mul || op == Op::Div; }

// How a value depends on a reduction.
enum class Statistic : uint8_t {
  None,
  Itself,  // it has one element for each reduced row
  Spread,  // it is computed in place by plain arithmetic from that, and from values that do not depend on it
  Costly,  // such a value is read from memory, or goes through some other function
};

Statistic statistic_of(const Graph& graph, const Node& node, const std::vector<Statistic>& known) {
  if (node.prim == Prim::Reduce) return Statistic::Itself;
  Statistic most = Statistic::None;
  for (const NodeId input : node.inputs) most = std::max(most, known[input]);
  if (most == Statistic::Itself && repeats_its_input(graph, node, node.inputs[0])) return Statistic::Spread;
  if (most == Statistic::Spread && node.prim == Prim::Pointwise && !is_plain_arithmetic(node.as<Op>()))
    return Statistic::Costly;
  return has_core(node) ? Statistic::None : most;
}

}  // namespace

std::vector<Storage> choose_storage(const Graph& graph) {
  const std::vector<Demand> demand = find_demand(graph);
  std::vector<Statistic> statistics(graph.nodes.size());
  std::vector<Storage> storage(graph.nodes.size(), Storage::Dead);
  std::vector<int> inlined_nodes(graph.nodes.size());
  std::vector<bool> reads_memory(graph.nodes.size()), reads_sums(graph.nodes.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (demand[id].reads == 0) continue;
    int nodes = 1;
    bool loads = false, sums = false;
    for (const NodeId input : node.inputs) {
      nodes += inlined_nodes[input];
      loads = loads || reads_memory[input];
      sums = sums || reads_sums[input];
    }
    statistics[id] = statistic_of(graph, node, statistics);
    // An RMS norm's few products cost less to repeat than a kernel, and its rotation then merges with its reduction.
    const bool is_worth_repeating = demand[id].by_concat && !demand[id].by_rest &&
                                    statistics[id] == Statistic::Spread && nodes <= kMostRepeatedNodes;
    bool stored = true;
    switch (node.prim) {
      case Prim::View: stored = false; break;
      case Prim::Concat:
        if (!may_inline_concat(graph, node, demand[id])) break;
        [[fallthrough]];
      case Prim::Fill:
      case Prim::Index:
      case Prim::Pointwise:
      case Prim::Cast:
      case Prim::Quantise:
      case Prim::Gather:
        stored = demand[id].by_core || nodes > kMostInlinedNodes ||
                 (demand[id].reads > 1 && loads && !is_transparent(graph, node) && !is_worth_repeating);
        break;
      default: break;
    }
    // What waits in memory should be the rounded value, never the F32 sums of a narrow product.
    stored = stored || (sums && node.prim == Prim::Cast && is_half(node.dtype));
    reads_sums[id] = stored ? is_narrow_product(graph, node) : sums;
    storage[id] = stored ? Storage::Stored : Storage::Inline;
    inlined_nodes[id] = stored ? 0 : nodes;
    reads_memory[id] = stored || loads;
    if (stored && statistics[id] == Statistic::Spread) statistics[id] = Statistic::Costly;
  }
  return storage;
}

}  // namespace cupola
