#include "precision/calibrate.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "ir/builder.hpp"
#include "ir/error.hpp"
#include "ir/rounding.hpp"
#include "platform/parallel.hpp"

namespace cupola::precision {
namespace {

// Of each layer, over all the batches. Minima and maxima are exact, and only the shape between them is sampled.
constexpr int64_t kSampledValues = 1 << 18;
// A prime, so that the rows it steps to spread over any number of them.
constexpr int64_t kRowStep = 1000003;
// A channel that the calibration data hardly uses may matter for other data, so it keeps some range.
constexpr float kLargestFactor = 16;
// A few values, as after a global pool, say little of a channel's range. The largest factor takes this many.
constexpr float kTrustedRows = 1024;
constexpr int kBins = 2048;

// What has been seen of one activation, whose last axis has `lows.size()` channels.
struct Observed {
  std::vector<float> lows, highs, samples;
  int64_t rows = 0;
};

// With its channels last. Where it has no one axis of them, it is as the first product reads it.
Value channels_last(Builder& builder, const Layer& layer) {
  if (!layer.channels) return builder.at(builder.graph()[layer.products[0]].inputs[0]);
  const Value site = builder.at(layer.site);
  std::vector<int> order(site.rank());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + *layer.channels, order.begin() + *layer.channels + 1, order.end());
  return permute(site, order);
}

// The least and the greatest of each channel, for each sample apart, which keeps a GPU busy; how many rows there are;
// and some of them whole.
void add_observers(Builder& builder, const Layer& layer, int64_t sampled_values, std::vector<NodeId>& probes) {
  const Value x = channels_last(builder, layer);
  const Shape shape = x.shape();
  std::vector<int> axes(std::max(x.rank() - 2, 0));
  std::iota(axes.begin(), axes.end(), 1);
  for (const Op op : {Op::Min, Op::Max}) probes.push_back(cast(reduce(op, x, axes), DType::F32).id);
  const auto leading = std::span(shape).first(shape.size() - 1);
  probes.push_back(builder.index({}, element_count(leading)).id);
  if (sampled_values == 0) return;
  const Expr rows = element_count(leading), count = min(rows, divide_up(sampled_values, shape.back().constant()));
  IndexMap index = unflatten(mod(Expr::axis(0, count) * kRowStep, rows), leading);
  index.push_back(Expr::axis(1, shape.back()));
  probes.push_back(cast(view(x, {count, shape.back()}, index), DType::F32).id);
}

void observe(Observed& seen, std::span<const Tensor> probes, const Layer& layer) {
  const std::vector<float> lows = as_floats(probes[0]), highs = as_floats(probes[1]);
  const auto channels = static_cast<size_t>(probes[0].shape.back());
  seen.lows.resize(channels);
  seen.highs.resize(channels);
  for (size_t i = 0; i < lows.size(); ++i) {
    if (lows[i] > highs[i]) continue;  // of no values
    if (!std::isfinite(lows[i]) || !std::isfinite(highs[i])) {
      fail(ErrorKind::InvalidArgument, "on the calibration data, the input of '{}' holds a NaN or an infinity",
           layer.modules[0]);
    }
    seen.lows[i % channels] = std::min(seen.lows[i % channels], lows[i]);
    seen.highs[i % channels] = std::max(seen.highs[i % channels], highs[i]);
  }
  seen.rows += as_int(probes[2].at(0));
  if (probes.size() < 4) return;
  const std::vector<float> samples = as_floats(probes[3]);
  seen.samples.insert(seen.samples.end(), samples.begin(), samples.end());
}

// The square root shares the differences between channels equally between the activation and the weights.
std::vector<float> balancing_factors(const Observed& seen) {
  std::vector<float> factors(seen.lows.size());
  for (size_t i = 0; i < factors.size(); ++i) factors[i] = std::max(-seen.lows[i], seen.highs[i]);
  const float largest = std::ranges::max(factors);
  const float most = kLargestFactor * std::sqrt(std::min(static_cast<float>(seen.rows) / kTrustedRows, 1.0F));
  if (largest == 0 || most <= 1) return {};
  for (float& factor : factors) {
    // Every float type holds eight bits, so the graph's factor is the one that the range was found for.
    const float wanted = std::sqrt(largest / std::max(factor, largest / (most * most)));
    factor = static_cast<float>(as_double(round_to(DType::BF16, double{wanted})));
  }
  return factors;
}

Scales scales_of(Observed seen, bool balances, const RangeRule& rule) {
  Scales scales{balances ? balancing_factors(seen) : std::vector<float>()};
  const auto factor = [&](size_t i) { return scales.factors.empty() ? 1 : scales.factors[i % scales.factors.size()]; };
  for (size_t i = 0; i < seen.lows.size(); ++i) {
    scales.low = std::min(scales.low, seen.lows[i] * factor(i));
    scales.high = std::max(scales.high, seen.highs[i] * factor(i));
  }
  std::vector<float>& magnitudes = seen.samples;
  if (magnitudes.empty()) return scales;
  for (size_t i = 0; i < magnitudes.size(); ++i) magnitudes[i] = std::abs(magnitudes[i]) * factor(i);
  float limit = 0;
  if (rule.algorithm == "entropy") {
    limit = entropy_threshold(magnitudes, scales.low < 0 ? 128 : 256);
  } else {
    const auto rank = static_cast<ptrdiff_t>(rule.percentile / 100 * static_cast<double>(magnitudes.size() - 1));
    std::ranges::nth_element(magnitudes, magnitudes.begin() + rank);
    limit = magnitudes[rank];
  }
  if (limit == 0) return scales;
  scales.low = std::max(scales.low, -limit);
  scales.high = std::min(scales.high, limit);
  return scales;
}

// Of the histogram cut off after `bins`, from what `levels` steps can tell of it.
double divergence(const std::vector<double>& histogram, int bins, int levels, double total) {
  const double kept = std::accumulate(histogram.begin(), histogram.begin() + bins, 0.0);
  double sum = 0;
  for (int level = 0; level < levels; ++level) {
    const int first = level * bins / levels, last = (level + 1) * bins / levels;
    const auto count_in = [&](int bin) { return histogram[bin] + (bin == bins - 1 ? total - kept : 0); };
    double mass = 0, used = 0;
    for (int bin = first; bin < last; ++bin) {
      mass += histogram[bin];
      used += count_in(bin) > 0 ? 1 : 0;
    }
    // Outliers beyond a gap land in a step that had no values.
    mass = std::max(mass, 1.0);
    for (int bin = first; bin < last; ++bin) {
      if (count_in(bin) == 0) continue;
      sum += count_in(bin) / total * std::log(count_in(bin) / total / (mass / used / kept));
    }
  }
  return sum;
}

}  // namespace

float entropy_threshold(std::span<const float> magnitudes, int levels) {
  const float largest = std::ranges::max(magnitudes);
  if (largest == 0) return 0;
  std::vector<double> histogram(kBins);
  for (const float x : magnitudes) histogram[std::min(static_cast<int>(x / largest * kBins), kBins - 1)] += 1;
  // Zero is exact at any scale, and a ReLU's heap of them would pass for detail that is being lost.
  histogram[0] = histogram[1];
  const double total = std::accumulate(histogram.begin(), histogram.end(), 0.0);
  int best = kBins;
  double least = divergence(histogram, kBins, levels, total);
  for (int bins = levels; bins < kBins; bins += 8) {
    const double lost = divergence(histogram, bins, levels, total);
    if (lost < least) std::tie(best, least) = std::pair(bins, lost);
  }
  return largest * static_cast<float>(best) / kBins;
}

Calibration calibrate(const Graph& graph, std::span<const Layer> layers, WeightFormat format, const RangeRule& rule,
                      const Split& data, const Bench& bench) {
  const size_t total = data.setting.size() + data.judging.size();
  // FP8 keeps its relative precision over its whole range, so it has no use for clipping or balancing.
  const bool integers = format == WeightFormat::Int8, samples = integers && rule.algorithm != "min_max";
  Graph observing = graph;
  Builder builder(observing);
  std::vector<NodeId> probes;
  for (const Layer& layer : layers) {
    add_observers(builder, layer, samples ? divide_up(kSampledValues, static_cast<int64_t>(total)) : 0, probes);
  }
  add_probes(observing, probes);
  const Trial trial(std::move(observing), bench);
  bench.witness(trial);

  const size_t each = probes.size() / layers.size();
  std::vector<Observed> seen(layers.size());
  size_t done = 0;
  const auto scales_after = [&](const std::vector<Batch>& batches) {
    for (const Batch& batch : batches) {
      bench.report("calibrating", done++, total);
      const Batch results = trial.run(batch);
      for (size_t i = 0; i < layers.size(); ++i) {
        observe(seen[i], std::span(results).subspan(output_count(graph) + i * each, each), layers[i]);
      }
    }
    std::vector<Scales> scales(layers.size());
    parallel_for(std::ssize(layers), [&](int64_t i, int /*thread*/) {
      // A factor between a ReLU and its rounding would keep TensorRT from fusing the two into the convolution.
      const bool balances = integers && layers[i].channels && !(bench.for_onnx && layers[i].convolves);
      scales[i] = scales_of(seen[i], balances, rule);
    });
    return scales;
  };
  Calibration found;
  if (!data.setting.empty()) found.judged_scales = scales_after(data.setting);
  found.scales = scales_after(data.judging);
  if (data.setting.empty()) found.judged_scales = found.scales;
  return found;
}

}  // namespace cupola::precision
