#pragma once

#include <span>
#include <vector>

#include "precision/trial.hpp"

namespace cupola::precision {

// The largest finite magnitude of each input, and 0 for one that is not a float.
std::vector<double> input_magnitudes(std::span<const Batch> batches);

// A calibrated layer would turn an infinity into a number, and in INT8 a NaN too. This makes a call fail instead. Only
// what can hold one is looked at, so most models check their inputs alone, or the statistics of their last norms.
// `magnitudes` are those of the calibration data, or empty.
void refuse_lost_nans(Graph& graph, std::span<const double> magnitudes, const Bench& bench);

}  // namespace cupola::precision
