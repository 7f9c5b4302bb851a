// What values a node can hold, judged from the graph's structure and its constants.
#pragma once

#include <limits>
#include <optional>
#include <span>

#include "passes/match.hpp"

namespace cupola::precision {

constexpr double kInfinite = std::numeric_limits<double>::infinity();

// Each element is in [low, high], or is a NaN where `nan` says so.
struct Bounds {
  double low = 0, high = 0;
  bool nan = false;

  bool may_be_infinite() const { return low == -kInfinite || high == kInfinite; }
  bool is_finite() const { return !nan && !may_be_infinite(); }
  bool operator==(const Bounds&) const = default;
};

constexpr Bounds kUnknown{-kInfinite, kInfinite, true};

// The most that one column of a product's weights adds up to, of those above zero and of those below it.
struct WeightSums {
  double positive, negative;  // magnitudes
};

Bounds either(const Bounds& a, const Bounds& b);
Bounds finite_values(DType dtype);
Bounds bounds_of(const Tensor& tensor);
// `known` has the bounds of the earlier nodes. A float that may pass the largest value of `held_in` may be infinite.
Bounds bounds_of(NodeRef x, std::span<const Bounds> known, DType held_in, const std::optional<WeightSums>& weights);

}  // namespace cupola::precision
