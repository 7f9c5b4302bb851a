#include "precision/budget.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "precision/batches.hpp"

namespace cupola::precision {
namespace {

constexpr int64_t kJudgedSamples = 32, kRankedSamples = 4;
// The spread of fewer values says little.
constexpr int64_t kShortestRow = 8;
// In units of the median sample's norm. A much larger sample would hide the others' errors.
constexpr double kHeaviestSample = 8;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Sums of squares, of one sample's values and of their errors.
struct Squares {
  double size = 0, error = 0, centred_size = 0, centred_error = 0;

  void add_row(std::span<const float> actual, std::span<const float> expected) {
    double count = 0, sum = 0, squares = 0, errors = 0, error_squares = 0;
    for (size_t i = 0; i < actual.size(); ++i) {
      // What the model itself does not keep finite, or uses as a mask, has no size to compare with.
      if (!(std::abs(expected[i]) < 1e30F)) continue;
      if (!std::isfinite(actual[i])) error = kInfinity;
      const double value = expected[i], gap = std::isfinite(actual[i]) ? actual[i] - value : 0;
      count += 1;
      sum += value;
      squares += value * value;
      errors += gap;
      error_squares += gap * gap;
    }
    size += squares;
    error += error_squares;
    if (count < kShortestRow) return;
    centred_size += squares - sum * sum / count;
    centred_error += std::max(error_squares - errors * errors / count, 0.0);
  }
};

// Of one output, over several batches.
class Difference {
 public:
  void add(const Tensor& actual, const Tensor& expected) {
    if (actual.shape != expected.shape) {
      count_ += static_cast<double>(std::max<int64_t>(expected.count(), 1));
      wrong_ += static_cast<double>(std::max<int64_t>(expected.count(), 1));
    } else if (is_float(expected.dtype)) {
      const std::vector<float> ours = as_floats(actual), theirs = as_floats(expected);
      const auto length = static_cast<size_t>(expected.shape.empty() ? 1 : expected.shape.back());
      for (size_t first = 0; first < ours.size(); first += length) {
        if (first == 0 || (expected.shape.size() > 1 && first % (ours.size() / expected.shape[0]) == 0))
          samples_.emplace_back();
        samples_.back().add_row(std::span(ours).subspan(first, length), std::span(theirs).subspan(first, length));
      }
    } else {
      count_ += static_cast<double>(expected.count());
      for (int64_t i = 0; i < expected.count(); ++i) wrong_ += actual.at(i) != expected.at(i) ? 1 : 0;
    }
  }

  double error() const { return std::max({ratio(wrong_, count_), error_up_to(kInfinity), error_up_to(heaviest())}); }

 private:
  static double ratio(double part, double whole) { return part == 0 ? 0 : part / whole; }

  double heaviest() const {
    std::vector<double> sizes;
    for (const Squares& sample : samples_) {
      if (sample.size > 0) sizes.push_back(sample.size);
    }
    std::ranges::sort(sizes);
    return sizes.empty() ? 0 : sizes[(sizes.size() - 1) / 2] * kHeaviestSample * kHeaviestSample;
  }

  // A sample with more than `heaviest` counts as if it had that much.
  double error_up_to(double heaviest) const {
    Squares all;
    for (const Squares& sample : samples_) {
      const double weight = sample.size > heaviest ? heaviest / sample.size : 1;
      all.size += weight * sample.size;
      all.error += weight * sample.error;
      all.centred_size += weight * sample.centred_size;
      all.centred_error += weight * sample.centred_error;
    }
    // Logits often share a large offset, which would hide any error in what tells them apart. So rows are also
    // compared without their means, unless they hardly vary.
    const double centred = all.centred_size > 1e-6 * all.size ? ratio(all.centred_error, all.centred_size) : 0;
    return std::sqrt(std::max(ratio(all.error, all.size), centred));
  }

  std::vector<Squares> samples_;
  double count_ = 0, wrong_ = 0;  // of integers
};

Batch switches_for(const std::vector<bool>& narrow) {
  Batch switches;
  for (const bool on : narrow) switches.emplace_back(Tensor::allocate(DType::Bool, {1})).set(0, int64_t{on});
  return switches;
}

}  // namespace

Judge::Judge(const Trial& original, size_t outputs, std::span<const Batch> batches)
    : batches_(some_of(batches, kJudgedSamples)) {
  for (const Batch& batch : batches_) expected_.emplace_back(original.run(batch)).resize(outputs);
}

double Judge::error_of(const Trial& trial, const Batch& switches) const {
  return error_on(batches_.size(), trial, switches);
}

double Judge::rough_error_of(const Trial& trial, const Batch& switches) const {
  return error_on(some_of(batches_, kRankedSamples).size(), trial, switches);
}

double Judge::error_on(size_t count, const Trial& trial, const Batch& switches) const {
  std::vector<Difference> differences(expected_[0].size());
  for (size_t i = 0; i < count; ++i) {
    const size_t batch = i * batches_.size() / count;
    Batch inputs = switches;
    inputs.insert(inputs.end(), batches_[batch].begin(), batches_[batch].end());
    const Batch results = trial.run(inputs);
    for (size_t output = 0; output < results.size(); ++output) {
      differences[output].add(results[output], expected_[batch][output]);
    }
  }
  double worst = 0;
  for (const Difference& difference : differences) worst = std::max(worst, difference.error());
  return worst;
}

Outcome fit_budget(const Graph& graph, std::span<const Layer> layers, std::span<const Marking> markings, double budget,
                   const Judge& judge, const Bench& bench) {
  const size_t count = layers.size();
  Outcome outcome{std::vector(count, true)};
  size_t worst = 0;
  const auto measure = [&] {
    outcome.error = 0;
    for (size_t i = 0; i < markings.size() && outcome.error <= budget; ++i) {
      bench.report("measuring the error", i, markings.size());
      const double error = judge.error_of(Trial(mark_layers(graph, layers, markings[i], outcome.narrow), bench));
      if (error <= outcome.error) continue;
      outcome.error = error;
      worst = i;
    }
    return outcome.error <= budget;
  };
  if (measure()) return outcome;

  std::vector<size_t> order(count);  // the most sensitive first
  std::iota(order.begin(), order.end(), 0);
  const auto raising = [&](size_t raised) {
    std::vector<bool> narrow(count, true);
    for (const size_t layer : std::span(order).first(raised)) narrow[layer] = false;
    return narrow;
  };
  size_t too_few = 0, enough = count;
  {
    // One engine serves for every choice of layers, since building one takes far longer than running it.
    const Trial switched(with_switches(graph, layers, markings[worst]), bench);
    for (size_t layer = 0; layer < count; ++layer) {
      bench.report("measuring each layer", layer, count);
      std::vector<bool> alone(count);
      alone[layer] = true;
      outcome.sensitivities.push_back(judge.rough_error_of(switched, switches_for(alone)));
    }
    std::ranges::stable_sort(order, std::greater(), [&](size_t layer) { return outcome.sensitivities[layer]; });
    while (enough - too_few > 1) {
      bench.report("choosing layers to raise", count - (enough - too_few), count);
      const size_t middle = (too_few + enough) / 2;
      (judge.error_of(switched, switches_for(raising(middle))) <= budget ? enough : too_few) = middle;
    }
  }
  // The engine itself rounds a little differently, and has the last word.
  for (size_t step = 1;; enough = std::min(enough + step, count), step *= 2) {
    outcome.narrow = raising(enough);
    if (measure() || enough == count) return outcome;
  }
}

}  // namespace cupola::precision
