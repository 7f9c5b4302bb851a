// Finds the values that are too large or too small for float16.
#include <algorithm>
#include <cmath>
#include <limits>

#include "passes/passes.hpp"
#include "passes/rewriter.hpp"
#include "precision/autocast.hpp"
#include "precision/batches.hpp"

namespace cupola::precision {
namespace {

// Where even the largest element is below this, most others are subnormal in float16, and have lost digits.
constexpr double kLeastMagnitude = 0x1p-12;
// So many results keep a GPU busy.
constexpr int64_t kLeastResults = 256;

Value magnitudes(Value x, Sizes hints) {
  std::vector<int> axes;
  int64_t results = 1;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (results >= kLeastResults || axis + 1 == x.rank()) axes.push_back(axis);
    results *= evaluate(x.size(axis), hints);
  }
  return reduce(Op::Max, apply(Op::Abs, {x}), axes);
}

}  // namespace

Graph prepare_for_autocast(const Graph& graph) { return simplify(recognise_attention(simplify(graph))); }

std::vector<NodeId> measured_values(const Graph& graph) {
  const std::vector<bool> constant = constant_nodes(graph);
  std::vector<bool> measured(graph.nodes.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const NodeRef node(graph, id);
    if (constant[id] || node.is(Prim::View)) continue;
    measured[id] = true;
    // A table that is indexed stays as it is.
    for (int i = 0; i < std::ssize(node->inputs) && !node.is(Prim::Gather); ++i) {
      measured[node.input(i).source().id()] = true;
    }
  }
  std::vector<NodeId> values;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (measured[id] && graph[id].dtype == DType::F32 && graph[id].prim != Prim::Fill) values.push_back(id);
  }
  return values;
}

Misfits find_misfits(const Graph& graph, double threshold, std::span<const Batch> batches, const Bench& bench) {
  const std::vector<NodeId> values = measured_values(graph);
  const std::vector<bool> constant = constant_nodes(graph);
  Graph observing = batches.empty() ? Graph{graph.nodes} : graph;
  Builder builder(observing);
  std::vector<size_t> positions;
  std::vector<NodeId> probes;
  for (size_t position = 0; position < values.size(); ++position) {
    if (batches.empty() && !constant[values[position]]) continue;
    positions.push_back(position);
    probes.push_back(magnitudes(builder.at(values[position]), graph.size_hints()).id);
  }
  if (probes.empty()) return {};
  const size_t first = output_count(observing);
  add_probes(observing, probes);

  const Trial trial(without_dead_nodes(std::move(observing)), bench);
  bench.witness(trial);
  std::vector<double> largest(probes.size());
  for (size_t done = 0; done < std::max<size_t>(batches.size(), 1); ++done) {
    bench.report("measuring values", done, std::max<size_t>(batches.size(), 1));
    const Batch results = trial.run(batches.empty() ? Batch() : batches[done]);
    for (size_t i = 0; i < probes.size(); ++i) {
      for (const float magnitude : as_floats(results[first + i])) {
        largest[i] = std::max<double>(
            largest[i], magnitude <= std::numeric_limits<float>::max() ? magnitude : std::numeric_limits<float>::max());
      }
    }
  }
  Misfits misfits;
  for (size_t i = 0; i < probes.size(); ++i) {
    // No input can make a constant larger, so it needs no room to spare.
    const double most = constant[values[positions[i]]] ? std::max(threshold, 16384.0) : threshold;
    if (largest[i] > most || (largest[i] > 0 && largest[i] < kLeastMagnitude)) misfits[positions[i]] = largest[i];
  }
  return misfits;
}

}  // namespace cupola::precision
