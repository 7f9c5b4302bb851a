// Runs a graph once, as it is: no passes and no tuning. It folds constants, and serves tests.
#pragma once

#include <span>
#include <vector>

#include "passes/optimise.hpp"
#include "plan/backend.hpp"

namespace cupola {

// `inputs` has one tensor for each of Graph::inputs, laid out in its `order`. They are left unchanged.
std::vector<Tensor> run_graph(const Graph& graph, Backend& backend, std::span<const Tensor> inputs = {},
                              Sizes sizes = {});

// The backend must outlive it.
inline Evaluator make_evaluator(Backend& backend) {
  return [&backend](const Graph& graph) { return run_graph(graph, backend); };
}

}  // namespace cupola
