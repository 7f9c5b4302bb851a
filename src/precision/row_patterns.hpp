// Norms, means and softmax, whose results are far smaller than their operands alone would suggest.
#pragma once

#include <optional>

#include "passes/match.hpp"

namespace cupola::precision {

// Values over the root of their own squares: a layer, group or RMS norm. Where they are finite, so is the result.
// Elsewhere it may be a NaN, and is never an infinity.
struct Norm {
  NodeRef values;   // centred already, if the norm does that
  NodeRef source;   // what they were centred and widened from
  NodeRef squares;  // their sum, which is finite only where they all are
  double largest;   // magnitude of the result
};
std::optional<Norm> as_norm(NodeRef x);

// The Reduce that `x` divides by its own number of terms.
std::optional<NodeRef> averaged_sum(NodeRef x);
// The most terms that a Reduce takes for one result.
double most_terms(NodeRef reduce);
double largest_size(const Expr& size);

// The maximum that `x` takes from its first operand, as a softmax does.
std::optional<NodeRef> subtracted_maximum(NodeRef x);
// A sum of which one term is exp(0).
bool is_softmax_divisor(NodeRef sum);

}  // namespace cupola::precision
