// A program's edges: inputs, weights, outputs and the writes that outlive a call.
#include "lower/lower.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "lower/assertions.hpp"
#include "lower/failed_calls.hpp"
#include "lower/interpreter.hpp"

namespace cupola {
namespace lowering {
namespace {

// Drops the stand-ins for views, and whatever else no output needs.
void keep_live_nodes(Graph& graph) {
  std::vector<NodeId*> roots;
  for (GraphInput& input : graph.inputs) roots.push_back(&input.node);
  for (GraphOutput& output : graph.outputs) roots.push_back(&output.node);
  for (Update& update : graph.updates) roots.push_back(&update.node);
  std::vector<bool> live(graph.nodes.size());
  for (const NodeId* root : roots) live[*root] = true;
  for (NodeId id = graph.size(); id-- > 0;) {
    for (const NodeId input : graph[id].inputs) live[input] = live[input] || live[id];
  }
  std::vector<NodeId> renumbered;
  for (Node& node : std::exchange(graph.nodes, {})) {
    renumbered.push_back(graph.size());
    if (!live[renumbered.size() - 1]) continue;
    for (NodeId& input : node.inputs) input = renumbered[input];
    graph.nodes.push_back(std::move(node));
  }
  for (NodeId* root : roots) *root = renumbered[*root];
}

class ProgramLowering {
 public:
  explicit ProgramLowering(const aten::Program& program)
      : program_(program), builder_(graph_), interpreter_(builder_, program.device), scope_{program.body} {
    graph_.symbols = program.symbols;
    graph_.guards = program.guards;
    for (const aten::Input& input : program.inputs) declare(input);
    for (const aten::Weight& weight : program.weights) declare(weight);
    interpreter_.run(scope_);
  }

  const std::vector<UnsupportedNode>& failures() const { return interpreter_.failures(); }

  Graph finish() {
    builder_.set_module({});
    for (const aten::Output& output : program_.outputs) {
      if (output.kind == aten::Output::Kind::Constant) continue;
      const Item item = scope_.evaluate(output.value);
      if (!item.is_tensor() && item.number().dtype != DType::I64) {
        fail(ErrorKind::Unsupported, "output '{}' is a Python float or bool; return it as a tensor", output.name);
      }
      builder_.output(output.name, item.is_tensor() ? item.read() : item.number().to_value(builder_, DType::I64));
    }
    apply_mutations();
    for (const Origin& origin : origins_) record_update(origin);
    // On a GPU eager does not outlive a bad index, and the conditions would add kernels to each step of decoding.
    require_at_run_time(builder_, guard_state(builder_, interpreter_.assertions(), program_.device == "cpu"));
    if (const Value calls = interpreter_.random_state()) {
      const Tensor zero = Tensor::allocate(DType::I64, {});
      zero.set(0, int64_t{0});
      add_state("random_state", calls.id, zero, calls + 1);
    }
    keep_live_nodes(graph_);
    verify(graph_);
    return std::move(graph_);
  }

 private:
  // A storage that exists before the call.
  struct Origin {
    Alias whole;
    NodeId initial;
    int input;  // -1 for a weight
    const aten::Weight* weight = nullptr;
  };

  void declare(const aten::Input& input) {
    if (input.constant) {
      scope_.items[input.name] = scope_.evaluate(*input.constant);
      return;
    }
    const int index = static_cast<int>(graph_.inputs.size());
    const Value given = builder_.input(input.name, input.dtype, input.shape, input.order);
    const Value value = cast(given, input.converted_to.value_or(input.dtype));
    origins_.push_back({{value, scope_.order_of(input.name, input.order)}, value.id, index});
    scope_.items[input.name] = origins_.back().whole;
  }

  void declare(const aten::Weight& weight) {
    const Tensor& tensor = weight.tensor;
    const auto [place, is_new] = tied_.try_emplace({tensor.data.get(), tensor.dtype, tensor.shape}, origins_.size());
    if (is_new) {
      // A literal in forward has no name in the state_dict.
      const Value value = builder_.constant(tensor, weight.kind == aten::Weight::Kind::Constant ? "" : weight.name);
      origins_.push_back({{value, scope_.order_of(weight.value)}, value.id, -1, &weight});
    }
    scope_.items[weight.value] = origins_[place->second].whole;
  }

  // All are read before any is written, since one's new value may be another's old one.
  void apply_mutations() {
    std::vector<Value> values;
    for (const aten::Mutation& mutation : program_.mutations)
      values.push_back(scope_.evaluate({mutation.value}).read());
    for (size_t i = 0; i < values.size(); ++i) {
      const Item target = scope_.evaluate({program_.mutations[i].target});
      if (!target.get<TensorRef>()) fail(ErrorKind::BadFile, "the program writes to an input that is not a tensor");
      Alias& tensor = **target.get<TensorRef>();
      tensor.write(expand(cast(values[i], tensor.dtype()), tensor.shape()));
    }
  }

  void record_update(const Origin& origin) {
    const Value last = origin.whole.read();
    if (last.id == origin.initial) return;
    if (origin.input >= 0) {
      graph_.updates.push_back({origin.input, cast(last, graph_[graph_.inputs[origin.input].node].dtype).id});
      return;
    }
    for (const Origin& other : origins_) {
      if (!other.weight || &other == &origin) continue;
      const aten::ByteRange a = origin.weight->source, b = other.weight->source;
      if (std::max(a.begin, b.begin) >= std::min(a.end, b.end)) continue;
      fail(ErrorKind::Unsupported, "the model writes to '{}', which is a different view of the memory of '{}'",
           origin.weight->name, other.weight->name);
    }
    Node& node = graph_.nodes[origin.initial];
    const auto [tensor, name] = std::get<ConstantAttr>(std::exchange(node.attr, {}));
    node.prim = Prim::Input;
    add_state(name.empty() ? fmt::format("state_{}", graph_.inputs.size()) : name, origin.initial, tensor, last);
  }

  void add_state(std::string name, NodeId node, const Tensor& initial, Value next) {
    graph_.updates.push_back({static_cast<int>(graph_.inputs.size()), next.id});
    graph_.inputs.push_back({std::move(name), node, {}, initial});
  }

  const aten::Program& program_;
  Graph graph_;
  Builder builder_;
  Interpreter interpreter_;
  Scope scope_;
  std::vector<Origin> origins_;
  std::map<std::tuple<const std::byte*, DType, std::vector<int64_t>>, size_t> tied_;
};

}  // namespace
}  // namespace lowering

std::string describe(const std::vector<UnsupportedNode>& failures) {
  constexpr size_t kMostListed = 10;
  std::set<std::pair<std::string, std::string>> listed;
  std::string text;
  for (const auto& [node, op, module, reason] : failures) {
    if (listed.size() == kMostListed || !listed.emplace(op, reason).second) continue;
    text += fmt::format("\n  {}{}: {}", op, module.empty() ? "" : fmt::format(" in module '{}'", module), reason);
  }
  if (failures.size() > listed.size()) text += fmt::format("\n  and {} more", failures.size() - listed.size());
  return text;
}

Graph lower(const aten::Program& program) {
  lowering::ProgramLowering lowered(program);
  if (!lowered.failures().empty())
    fail(ErrorKind::Unsupported, "cannot compile the model whole:{}", describe(lowered.failures()));
  Graph graph = lowered.finish();
  for (const aten::Program& other : program.alternatives) graph.alternatives.push_back(lower(other));
  return graph;
}

std::vector<UnsupportedNode> unsupported(const aten::Program& program) {
  return lowering::ProgramLowering(program).failures();
}

}  // namespace cupola
