// What the operators that TensorRT's parser documents cannot express.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "passes/match.hpp"

namespace cupola::onnx {

struct Refusal {
  std::string what;  // "float64", "lgamma"
  std::string module;
};

// The first obstacle among the nodes from `first` on.
std::optional<Refusal> find_refusal(const Graph& graph, NodeId first = 0);

// The count of calls that random numbers come from is the last input. One use is its own update.
int random_state_uses(const Graph& graph);

// How many of a Sort's positions its users read.
Expr sorted_count(const Graph& graph, NodeId sort);

}  // namespace cupola::onnx
