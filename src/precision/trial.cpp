#include "precision/trial.hpp"

#include <algorithm>

#include "ir/builder.hpp"
#include "passes/match.hpp"

namespace cupola::precision {

void Bench::report(std::string_view phase, size_t done, size_t total) const {
  if (progress) progress(phase, static_cast<int>(done), static_cast<int>(total));
}

Trial::Trial(Graph graph, const Bench& bench) {
  graph.alternatives.clear();
  for (Symbol& symbol : graph.symbols) symbol.profiles.clear();
  Settings settings;
  settings.set("optimization_level", "0");
  engine_ = std::make_unique<Engine>(make_blueprint(std::move(graph), bench.settings), settings, Progress{},
                                     bench.device, backend_for(bench.device));
}

Batch Trial::run(const Batch& inputs) const {
  Backend& backend = engine_->backend();
  std::vector<Memory> memory;
  const auto room_for = [&](Tensor& tensor) {
    memory.push_back(backend.allocate(std::max<size_t>(tensor.bytes(), 1)));
    return TensorRef{memory.back().get(), engine_->device(), static_cast<int32_t>(tensor.shape.size()),
                     external_dtype(tensor.dtype), tensor.shape.data()};
  };
  Batch given = inputs, results;
  std::vector<TensorRef> sources, targets(engine_->signature().outputs().size());
  for (Tensor& input : given) {
    sources.push_back(room_for(input));
    if (input.bytes() > 0) backend.upload(sources.back().data, input.data.get(), input.bytes());
  }
  const auto allocate = [&](Sizes sizes) {
    for (const Port& port : engine_->signature().outputs()) {
      results.push_back(Tensor::allocate(port.dtype, evaluate(port.shape, sizes)));
    }
    std::ranges::transform(results, targets.begin(), room_for);
    return std::span<const TensorRef>(targets);
  };
  engine_->runner().reset_state();
  engine_->runner().run_allocating(sources, allocate, nullptr);
  engine_->runner().synchronize(nullptr);
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].bytes() > 0) backend.download(results[i].data.get(), targets[i].data, results[i].bytes());
  }
  return results;
}

void add_probes(Graph& graph, std::span<const NodeId> probes) {
  Builder builder(graph);
  for (const NodeId probe : probes) builder.output("probe", builder.at(probe));
}

size_t output_count(const Graph& graph) {
  return std::ranges::count_if(graph.outputs, [](const GraphOutput& output) { return !output.symbol; });
}

std::vector<bool> constant_nodes(const Graph& graph) {
  std::vector<bool> constant(graph.nodes.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    constant[id] = node.prim != Prim::Input && node.prim != Prim::Plugin && is_static(node) &&
                   std::ranges::all_of(node.inputs, [&](NodeId input) -> bool { return constant[input]; });
  }
  return constant;
}

}  // namespace cupola::precision
