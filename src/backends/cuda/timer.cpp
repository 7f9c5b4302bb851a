#include "backends/cuda/timer.hpp"

#include <algorithm>
#include <deque>

namespace cupola::cuda {
namespace {

// Starting a graph takes a few microseconds, so a short list is repeated inside it, up to these limits.
constexpr double kGraphSeconds = 400e-6;
constexpr size_t kMostLaunches = 32;
// A whole plan is timed for longer, since its variants differ by a small part of its time.
constexpr double kShortListSeconds = 1.2e-3;
constexpr double kWholePlanSeconds = 5e-3;
constexpr int kFewestSamples = 3;
constexpr int kMostSamples = 15;
// Work that takes this long has little noise, and is not run again.
constexpr double kSlowSeconds = 20e-3;

}  // namespace

Timer::Timer(const Gpu& gpu)
    : gpu_(gpu), context_(primary_context(gpu.ordinal)), stream_(make_stream(context_)), flag_(context_) {
  for (int i = 0; i <= kMostSamples; ++i) events_.push_back(make_event(context_, CU_EVENT_DEFAULT));
}

std::vector<double> Timer::measure(int times, const std::function<void()>& run) {
  CUPOLA_CU(cuEventRecord, events_[0].get(), stream_.get());
  for (int i = 1; i <= times; ++i) {
    run();
    CUPOLA_CU(cuEventRecord, events_[i].get(), stream_.get());
  }
  check(driver().cuStreamSynchronize(stream_.get()), "A kernel being timed");
  std::vector<double> seconds;
  for (int i = 0; i < times; ++i) {
    float milliseconds = 0;
    CUPOLA_CU(cuEventElapsedTime, &milliseconds, events_[i].get(), events_[i + 1].get());
    seconds.push_back(milliseconds * 1e-3);
  }
  return seconds;
}

double Timer::seconds(std::span<const Launch> launches, Sizes sizes) {
  if (launches.empty()) return 0;
  const std::lock_guard lock(mutex_);
  const SetupScope scope(context_);
  const LaunchSettings settings = launch_settings(gpu_, flag_.device_address());

  // The first run may load code.
  const std::vector<double> plain = measure(2, [&] { launch_plainly(settings, launches, sizes, stream_.get()); });
  const double estimate = std::max(std::ranges::min(plain), 1e-6);
  if (estimate >= kSlowSeconds) return estimate;

  const size_t room = std::max<size_t>(kMostLaunches / launches.size(), 1);
  const size_t repeats = std::clamp<size_t>(static_cast<size_t>(kGraphSeconds / estimate), 1, room);
  std::vector<Launch> repeated;
  for (size_t i = 0; i < repeats; ++i) repeated.insert(repeated.end(), launches.begin(), launches.end());
  const LaunchGraph graph(settings, repeated, sizes, stream_.get());

  const double budget = room > 1 ? kShortListSeconds : kWholePlanSeconds;
  const double graph_seconds = estimate * static_cast<double>(repeats);
  const int count = std::clamp(static_cast<int>(budget / graph_seconds), kFewestSamples, kMostSamples);
  // This one uploads the graph, and keeps the GPU busy while the host enqueues the rest.
  graph.launch(stream_.get());
  std::vector<double> samples = measure(count, [&] { graph.launch(stream_.get()); });
  std::ranges::sort(samples);
  return samples[(samples.size() - 1) / 2] / static_cast<double>(repeats);
}

std::vector<double> Timer::seconds(std::span<const std::span<const Launch>> pieces, Sizes sizes) {
  constexpr size_t kLeadInLaunches = 512;
  constexpr double kBudgetSeconds = 30e-3;
  if (pieces.empty()) return {};
  const std::lock_guard lock(mutex_);
  const SetupScope scope(context_);
  const LaunchSettings settings = launch_settings(gpu_, flag_.device_address());
  std::vector<Launch> all;
  for (const auto piece : pieces) all.insert(all.end(), piece.begin(), piece.end());
  const double estimate = measure(1, [&] { launch_plainly(settings, all, sizes, stream_.get()); })[0];
  const auto rounds = static_cast<size_t>(std::clamp<double>(kBudgetSeconds / estimate, kFewestSamples, kMostSamples));

  std::deque<LaunchGraph> graphs;
  for (const auto piece : pieces) graphs.emplace_back(settings, piece, sizes, stream_.get());
  std::vector<Launch> repeated;
  while (repeated.size() < kLeadInLaunches && (repeated.empty() || estimate < kShortListSeconds)) {
    repeated.insert(repeated.end(), all.begin(), all.end());
  }
  const LaunchGraph lead_in(settings, repeated, sizes, stream_.get());
  while (events_.size() <= rounds * pieces.size()) events_.push_back(make_event(context_, CU_EVENT_DEFAULT));

  // The first launch uploads a graph. The lead-in keeps the GPU busy while the host enqueues the rest.
  for (const LaunchGraph& graph : graphs) graph.launch(stream_.get());
  lead_in.launch(stream_.get());
  size_t launched = 0;
  const std::vector<double> samples = measure(static_cast<int>(rounds * pieces.size()),
                                              [&] { graphs[launched++ % graphs.size()].launch(stream_.get()); });
  std::vector<double> medians, own(rounds);
  for (size_t piece = 0; piece < pieces.size(); ++piece) {
    for (size_t round = 0; round < rounds; ++round) own[round] = samples[round * pieces.size() + piece];
    std::ranges::sort(own);
    medians.push_back(own[(rounds - 1) / 2]);
  }
  return medians;
}

}  // namespace cupola::cuda
