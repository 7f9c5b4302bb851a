#include "onnx/export.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "ir/error.hpp"
#include "onnx/legalise.hpp"
#include "onnx/limits.hpp"
#include "onnx/translator.hpp"
#include "passes/order_matmul_rows.hpp"
#include "passes/passes.hpp"

namespace cupola::onnx {
namespace {

// Only the passes that remove work. Those that suit our own kernels would hide the patterns that TensorRT looks for.
Graph prepared(const Graph& original, const Evaluator& evaluator) {
  const auto fold = [&](const Graph& graph) { return simplify(fold_constants(hoist_broadcasts(graph), evaluator)); };
  Graph graph = simplify_attention(fold(simplify(recognise_attention(fold(simplify(original))))));
  graph = fold(fold_scales(fold(order_matmul_rows(graph))));
  if (const std::optional<Refusal> refusal = find_refusal(graph)) {
    fail(ErrorKind::Unsupported, "cannot export {}{}: TensorRT's ONNX operators do not cover that", refusal->what,
         refusal->module.empty() ? "" : fmt::format(", in module '{}'", refusal->module));
  }
  return simplify(legalise(graph));
}

std::vector<const Graph*> branches_of(const Graph& graph) {
  std::vector<const Graph*> graphs = {&graph};
  for (const Graph& alternative : graph.alternatives) graphs.push_back(&alternative);
  return graphs;
}

// An alternative has ranges of its own, as well as guards.
std::vector<Guard> conditions_of(const Graph& branch, const Graph& whole) {
  std::vector<Guard> guards = branch.guards;
  for (int id = 0; id < std::ssize(whole.symbols); ++id) {
    const Symbol &all = whole.symbols[id], &own = branch.symbols[id];
    const Expr size = Expr::symbol(id, all.min, all.max), outside = max(own.min - size, 0) + max(size - own.max, 0);
    if (own.min <= all.min && own.max >= all.max) continue;
    guards.push_back({outside, fmt::format("{} <= {} <= {}", own.min, all.name, std::min(own.max, all.max))});
  }
  return guards;
}

// The results of one branch, which have the shapes that the whole graph promises.
std::vector<Wire> translate(Writer& writer, const Graph& branch, const Graph& whole, const Evaluator& evaluator) {
  if (!std::ranges::equal(branch.updates, whole.updates, {}, &Update::input, &Update::input)) {
    fail(ErrorKind::Unsupported, "cannot export a model that writes to different tensors at different sizes");
  }
  const Graph graph = prepared(branch, evaluator);
  std::vector<Wire> inputs = writer.inputs();
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i].shape = graph[graph.inputs[i].node].shape;
  std::vector<Wire> results = Translator(writer, graph, inputs, evaluator).results();
  auto result = results.begin();
  for (const GraphOutput& output : whole.outputs) result++->shape = whole[output.node].shape;
  for (const Update& update : whole.updates) result++->shape = whole[update.node].shape;
  return results;
}

// A chain of If.
std::vector<Wire> translate(Writer& writer, std::span<const Graph* const> branches, const Graph& whole,
                            const Evaluator& evaluator) {
  if (branches.size() == 1) return translate(writer, *branches[0], whole, evaluator);
  Expr broken = 0;
  for (const Guard& guard : conditions_of(*branches[0], whole)) {
    broken = broken + max(guard.must_be_zero, -guard.must_be_zero);
  }
  const Wire holds = writer.reshape(writer.compare("Equal", writer.sizes({broken}), writer.sizes({0})), {});
  const auto body = [&](std::span<const Graph* const> some) {
    return writer.subgraph({}, [&](const std::vector<Wire>&) { return translate(writer, some, whole, evaluator); });
  };
  const auto taken = body(branches.first(1)), other = body(branches.subspan(1));
  return writer.add_several("If", {holds}, taken->outputs, {{"then_branch", taken}, {"else_branch", other}});
}

// ONNX has no place for ranges. These are written as trtexec's options take them.
void describe_sizes(const Graph& graph, Model& model) {
  const std::vector<int64_t> hints = graph.size_hints();
  const auto add = [&](const char* key, const std::function<int64_t(const Expr&)>& pick) {
    std::vector<std::string> shapes;
    for (const Wire& input : model.main.inputs) {
      if (is_fixed(input.shape)) continue;
      std::vector<int64_t> sizes;
      for (const Expr& size : input.shape) sizes.push_back(pick(size));
      if (std::ranges::max(sizes) >= kUnbounded) return;
      shapes.push_back(fmt::format("{}:{}", model.names.at(input.id), fmt::join(sizes, "x")));
    }
    if (!shapes.empty()) model.metadata[key] = fmt::format("{}", fmt::join(shapes, ","));
  };
  add("minShapes", [](const Expr& size) { return std::max<int64_t>(size.range().min, 0); });
  add("optShapes", [&](const Expr& size) { return evaluate(size, hints); });
  add("maxShapes", [](const Expr& size) { return size.range().max; });
  std::vector<std::string> branches;
  for (const Graph* branch : branches_of(graph)) {
    std::vector<std::string> conditions;
    for (const Guard& guard : conditions_of(*branch, graph)) conditions.push_back(guard.text);
    if (conditions.empty()) return;
    branches.push_back(fmt::format("({})", fmt::join(conditions, " and ")));
  }
  model.metadata["conditions"] = fmt::format("{}", fmt::join(branches, " or "));
}

}  // namespace

Graph without_idle_random_state(Graph graph) {
  if (random_state_uses(graph) != 1) return graph;
  graph.inputs.pop_back();
  std::erase_if(graph.updates, [&](const Update& update) { return update.input == std::ssize(graph.inputs); });
  for (Graph& alternative : graph.alternatives) alternative = without_idle_random_state(std::move(alternative));
  return graph;
}

// A name that the user gave must be free. One of the graph's makes way.
std::vector<std::string> port_names(const Graph& graph, const Names& given) {
  std::vector<std::string> names, chosen;
  const auto add = [&](std::string_view role, const auto& ports, std::vector<std::string> wanted) {
    if (wanted.size() > ports.size()) {
      fail(ErrorKind::InvalidArgument, "{} {} names were given, but the model has {}", wanted.size(), role,
           ports.size());
    }
    wanted.resize(ports.size());
    for (const auto& port : ports) names.push_back(port.name.empty() ? std::string(role) : port.name);
    chosen.insert(chosen.end(), wanted.begin(), wanted.end());
  };
  add("input", graph.inputs, given.inputs);
  const auto counts = std::ranges::partition_point(graph.outputs, [](const GraphOutput& each) { return !each.symbol; });
  add("output", std::span(graph.outputs.begin(), counts), given.outputs);
  for (const Update& update : graph.updates) {
    names.push_back((chosen[update.input].empty() ? names : chosen)[update.input] + "_updated");
    chosen.emplace_back();
  }
  for (size_t i = 0; i < names.size(); ++i) {
    if (!chosen[i].empty() && std::ranges::count(chosen, chosen[i]) > 1) {
      fail(ErrorKind::InvalidArgument, "two inputs or outputs are named '{}'", chosen[i]);
    }
    if (!chosen[i].empty()) continue;
    while (std::ranges::count(chosen, names[i]) > 0) names[i] += '_';
    chosen[i] = names[i];
  }
  return chosen;
}

Model export_graph(const Graph& graph, const Evaluator& evaluator, const Names& names) {
  require_protobuf();
  if (graph.outputs.empty() && graph.updates.empty()) {
    fail(ErrorKind::Unsupported, "cannot export a model that returns no tensor");
  }
  const std::vector<std::string> ports = port_names(graph, names);
  Writer writer(graph, evaluator);
  std::vector<Wire> results = translate(writer, branches_of(graph), graph, evaluator);
  for (size_t i = 0, count = graph.outputs.size(); i < results.size(); ++i) {
    results[i] =
        writer.cast(results[i], graph[i < count ? graph.outputs[i].node : graph.updates[i - count].node].dtype);
  }
  Model model = writer.finish(results, ports);
  describe_sizes(graph, model);
  return model;
}

}  // namespace cupola::onnx
