// Calibration data as users have it, made into inputs that a graph takes.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "ir/graph.hpp"
#include "runtime/settings.hpp"

namespace cupola::precision {

// Drops labels, converts types, and regroups samples into batches of a size that the graph takes.
// Throws where the data does not fit the model or holds a NaN. `what` names it, as "calibration batch".
std::vector<Batch> fit_batches(const Graph& graph, std::span<const Batch> batches, std::string_view what);

// Evenly spread batches that hold about this many samples, or all if there are fewer.
std::vector<Batch> some_of(std::span<const Batch> batches, int64_t samples);

// Ranges look better on the data that set them than on any other, so about a quarter is kept apart to judge them.
struct Split {
  std::vector<Batch> setting, judging;  // where there is only one batch, `setting` is empty
};
Split split_for_judging(std::span<const Batch> batches);

// A tensor's elements, for work on the host.
std::vector<float> as_floats(const Tensor& tensor);

}  // namespace cupola::precision
