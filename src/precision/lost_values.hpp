// Finds the few values to look at, so that no NaN or infinity reaches a calibrated layer unseen.
#pragma once

#include <span>
#include <vector>

#include "precision/trial.hpp"

namespace cupola::precision {

// Sets of the values that are not finite.
using Kinds = unsigned;
constexpr Kinds kNan = 1, kAbove = 2, kBelow = 4, kInfinities = kAbove | kBelow, kAll = kNan | kInfinities;

// A model's own rounding loses them in eager too.
bool is_calibrated(const Node& node);

// A call must fail where the node holds one of these kinds.
struct Check {
  NodeId node;
  Kinds kinds;
  double limit;                // a magnitude above it counts as an infinity. Only an input's is below its type's
  bool is_statistic = false;   // one number for each row of a norm, which costs next to nothing
  bool follows_input = false;  // a float input can be the cause
  std::vector<NodeId> stands_for = {};  // earlier values that it spares a check
};

// `harmful` is what the layers would turn into numbers. `magnitudes` has the largest of each input on the calibration
// data, or is empty.
std::vector<Check> find_checks(const Graph& graph, Kinds harmful, std::span<const double> magnitudes,
                               const Bench& bench);

}  // namespace cupola::precision
