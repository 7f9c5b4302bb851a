// Finds the range of each layer's activation on the calibration data.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "precision/batches.hpp"
#include "precision/layers.hpp"
#include "precision/trial.hpp"

namespace cupola::precision {

struct RangeRule {
  std::string algorithm;  // min_max, percentile or entropy
  double percentile;
};

// For each layer: from all the data, and from the part that does not judge.
struct Calibration {
  std::vector<Scales> scales, judged_scales;
};

// Throws where an activation is not finite.
Calibration calibrate(const Graph& graph, std::span<const Layer> layers, WeightFormat format, const RangeRule& rule,
                      const Split& data, const Bench& bench);

// The magnitude at which to cut these off, so that `levels` equal steps lose the least information about them.
float entropy_threshold(std::span<const float> magnitudes, int levels);

}  // namespace cupola::precision
