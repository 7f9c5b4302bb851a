// Runs graphs on data in host memory, with no tuning, to measure them.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "runtime/engine.hpp"

namespace cupola::precision {

class Trial;

// Where trials run. What it refers to must outlive it.
struct Bench {
  const Settings& settings;
  const Progress& progress;
  Device device;
  bool for_onnx = false;
  // Is shown each trial that only adds probes to a graph, so that it can borrow the results without building another.
  std::function<void(const Trial&)> witness = [](const Trial& /*trial*/) {};

  void report(std::string_view phase, size_t done, size_t total) const;
};

class Trial {
 public:
  Trial(Graph graph, const Bench& bench);

  // Each call starts from the model's first state, and leaves `inputs` unchanged.
  Batch run(const Batch& inputs) const;

 private:
  std::unique_ptr<Engine> engine_;
};

// The graph with these as its outputs, after the caller's.
void add_probes(Graph& graph, std::span<const NodeId> probes);
size_t output_count(const Graph& graph);  // the caller's

// For each node, whether it is computed from constants alone.
std::vector<bool> constant_nodes(const Graph& graph);

}  // namespace cupola::precision
