#include <algorithm>
#include <map>
#include <utility>

#include "ir/error.hpp"
#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// A folded value may have this many elements, or a few times those of the constants that it is made from.
constexpr int64_t kSmallCount = int64_t{1} << 20;
constexpr int64_t kMostGrowth = 8;
// Values are found this much at a time, so that a large model's weights never exist both before and after a fold.
constexpr size_t kBatchBytes = size_t{128} << 20;

struct Fact {
  bool known = false;   // it can be evaluated now
  int64_t sources = 0;  // about how many elements of constants it is made from
  std::string weight;   // the name of one of them
  bool fits = false;    // it is known, and small enough to keep
};

std::vector<Fact> gather_facts(const Graph& graph) {
  std::vector<Fact> facts(graph.nodes.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const NodeRef node(graph, id);
    Fact& fact = facts[id];
    fact.known = !node.is(Prim::Input) && !node.is(Prim::Plugin) &&
                 std::ranges::all_of(node->inputs, [&](NodeId input) { return facts[input].known; }) &&
                 is_static(graph[id]);
    if (!fact.known) continue;
    if (const ConstantAttr* constant = node.constant()) {
      fact.sources = constant->tensor.count();
      fact.weight = constant->name;
    }
    const int64_t count = element_count(node->shape).constant();
    for (const NodeId input : node->inputs) {
      const int64_t sources = facts[input].sources;
      const int64_t joined = node.is(Prim::Concat) ? std::min(fact.sources + sources, count) : 0;
      fact.sources = std::max({fact.sources, sources, joined});
      if (fact.weight.empty()) fact.weight = facts[input].weight;
    }
    fact.fits = count <= std::max(kSmallCount, kMostGrowth * fact.sources);
  }
  return facts;
}

// What a value's users need of it, weakest first.
enum class Need : uint8_t { Nothing, Elements, Memory, Dense };

Need need_of_operand(NodeRef user, int position, Need of_user) {
  switch (user->prim) {
    case Prim::MatMul:
    case Prim::NormMatMul:
    case Prim::Conv: return position == 1 ? Need::Dense : Need::Memory;
    case Prim::Loop: {
      const auto& [body, sequences] = user->as<LoopAttr>();
      return position >= std::ssize(body->outputs) + sequences ? Need::Dense : Need::Elements;
    }
    case Prim::Plugin: return Need::Dense;
    case Prim::Attention:
    case Prim::Moments:
    case Prim::Scan:
    case Prim::Sort: return Need::Memory;
    case Prim::View: return std::min(of_user, Need::Memory);
    default: return Need::Elements;
  }
}

bool is_broadcast(NodeRef x) {
  for (int axis = 0; x.is(Prim::View) && axis < x->rank(); ++axis) {
    if (x->shape[axis] != 1 && !depends_on_axis(x->as<IndexMap>(), axis)) return true;
  }
  return false;
}

// The nodes to turn into constants: the last known ones on the way to each result.
std::vector<bool> find_frontier(const Graph& graph, const std::vector<Fact>& facts) {
  const std::vector<bool> from_indices = index_arithmetic(graph);
  std::vector<Need> needs(graph.nodes.size(), Need::Nothing);
  for (const GraphOutput& output : graph.outputs) needs[output.node] = Need::Elements;
  for (const Update& update : graph.updates) needs[update.node] = Need::Elements;

  std::vector<bool> frontier(graph.nodes.size());
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const NodeRef node(graph, id);
    const Need need = needs[id];
    if (need == Need::Nothing || node.is(Prim::Constant)) continue;
    if (node.is(Prim::View)) {
      frontier[id] = facts[id].fits && need == Need::Dense && !is_broadcast(node);
    } else if (node.is(Prim::Fill)) {
      frontier[id] = facts[id].fits && need == Need::Dense;
    } else {
      frontier[id] = facts[id].fits && (!from_indices[id] || need >= Need::Memory);
    }
    for (int position = 0; !frontier[id] && position < std::ssize(node->inputs); ++position) {
      Need& of_operand = needs[node->inputs[position]];
      of_operand = std::max(of_operand, need_of_operand(node, position, need));
    }
  }
  return frontier;
}

std::map<NodeId, Tensor> evaluate_batch(const Graph& graph, const std::vector<NodeId>& batch,
                                        const Evaluator& evaluator) {
  std::map<NodeId, Tensor> values;
  std::vector<GraphOutput> wanted;
  for (const NodeId id : batch) {
    const NodeRef node(graph, id);
    if (const ConstantAttr* whole = node.source().constant(); whole && node.is_reshape()) {
      values[id] = {node->dtype, evaluate(node->shape, {}), whole->tensor.data};
    } else {
      wanted.push_back({std::to_string(id), id});
    }
  }
  if (wanted.empty()) return values;

  std::vector<Tensor> results = evaluator(without_dead_nodes({.nodes = graph.nodes, .outputs = wanted}));
  if (results.size() != wanted.size()) fail(ErrorKind::Internal, "the evaluator gave the wrong number of results");
  for (size_t i = 0; i < wanted.size(); ++i) values[wanted[i].node] = std::move(results[i]);
  return values;
}

// Makes a node a constant, and lets go of the bytes of those that only it needed.
void replace(Graph& graph, NodeId id, ConstantAttr constant, std::vector<int>& uses) {
  std::vector<NodeId> released = std::exchange(graph.nodes[id].inputs, {});
  graph.nodes[id].prim = Prim::Constant;
  graph.nodes[id].attr = std::move(constant);
  while (!released.empty()) {
    const NodeId input = released.back();
    released.pop_back();
    if (--uses[input] > 0) continue;
    Node& dead = graph.nodes[input];
    if (auto* old = std::get_if<ConstantAttr>(&dead.attr)) old->tensor.data = nullptr;
    released.insert(released.end(), dead.inputs.begin(), dead.inputs.end());
  }
}

}  // namespace

Graph fold_constants(Graph graph, const Evaluator& evaluator) {
  const std::vector<Fact> facts = gather_facts(graph);
  const std::vector<bool> frontier = find_frontier(graph, facts);
  std::vector<int> uses = graph.use_counts();
  for (NodeId next = 0; next < graph.size();) {
    std::vector<NodeId> batch;
    for (size_t bytes = 0; next < graph.size() && bytes < kBatchBytes; ++next) {
      if (!frontier[next]) continue;
      batch.push_back(next);
      bytes += element_count(graph[next].shape).constant() * size_of(graph[next].dtype);
    }
    for (auto& [id, value] : evaluate_batch(graph, batch, evaluator)) {
      replace(graph, id, {std::move(value), facts[id].weight}, uses);
    }
  }
  return Rewriter::run(graph, [](Rewriter& /*rewriter*/, NodeRef /*old*/) { return Value{}; });
}

}  // namespace cupola
