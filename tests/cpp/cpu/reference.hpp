// Evaluates a graph one node and one element at a time, in the widest types. It shares no code with fusion or a
// backend.
#pragma once

#include <vector>

#include "ir/graph.hpp"

namespace cupola::testing {

// Inputs are row-major, and indices are in range.
std::vector<Tensor> evaluate_plainly(const Graph& graph, const std::vector<Tensor>& inputs, Sizes sizes);

}  // namespace cupola::testing
