// Rewrites a primitive graph into one that gives the same results with less work.
#pragma once

#include <functional>
#include <vector>

#include "ir/graph.hpp"
#include "passes/target.hpp"

namespace cupola {

// Runs a graph that has no inputs and no symbols, and returns its outputs. See plan/evaluate.hpp.
using Evaluator = std::function<std::vector<Tensor>(const Graph&)>;

// Inputs, outputs, updates, symbols and guards stay as they are. The same arguments give the same graph.
Graph optimise(const Graph& graph, const Target& target, const Evaluator& evaluator);

}  // namespace cupola
