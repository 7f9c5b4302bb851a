// Brings independent steps together, so that a backend can run them at the same time.
#include <algorithm>
#include <set>

#include "fuse/stages.hpp"

namespace cupola {
namespace {

constexpr size_t kMostInAWave = 4;
// Steps move no further than this, so that little more memory is alive at once.
constexpr size_t kLookAhead = 12;
// A step that moves more fills a GPU by itself.
constexpr int64_t kMostBytes = int64_t{12} << 20;
// A graph that forks is slower to launch than a chain, so it must save one step in this many.
constexpr size_t kStepsForEachSaved = 12;

// What a step that moves up would pass.
class Hazards {
 public:
  explicit Hazards(const std::vector<Buffer>& buffers) : buffers_(buffers) {}

  void add(const Draft& step) {
    for (const int buffer : buffers_read(step)) read_.insert(whole_buffer(buffers_, buffer));
    for (const int buffer : buffers_written(step)) {
      written_.insert(whole_buffer(buffers_, buffer));
      if (step.pinned) overwritten_.insert(whole_buffer(buffers_, buffer));
    }
  }

  // Steps that are not pinned write different parts of a buffer.
  bool block(const Draft& step) const {
    const auto meets = [&](const std::vector<int>& buffers, const std::set<int>& others) {
      return std::ranges::any_of(buffers, [&](int buffer) { return others.contains(whole_buffer(buffers_, buffer)); });
    };
    const std::vector<int> written = buffers_written(step);
    return meets(buffers_read(step), written_) || meets(written, read_) ||
           meets(written, step.pinned ? written_ : overwritten_);
  }

 private:
  const std::vector<Buffer>& buffers_;
  std::set<int> read_, written_, overwritten_;
};

bool stands_alone(const Draft& step) { return step.loop >= 0 || std::holds_alternative<PluginCore>(step.core); }

bool is_small(const Draft& step, const std::vector<Buffer>& buffers, Sizes hints) {
  std::set<int> used;
  for (const auto& list : {buffers_read(step), buffers_written(step)}) used.insert(list.begin(), list.end());
  // A loop nest may touch little of a large buffer, such as an embedding table or a cache.
  const int64_t most = step.has_core() ? kUnbounded : evaluate(element_count(step.program.loops), hints);
  int64_t bytes = 0;
  for (const int id : used) {
    bytes += std::min(evaluate(buffers[id].count, hints), most) * static_cast<int64_t>(size_of(buffers[id].dtype));
  }
  return bytes <= kMostBytes;
}

// A recurrence is long and fills little of a device, so it waits for the next where that is independent of it, as the
// other direction of its layer is. Returns whether it found one.
bool bring_recurrences_together(std::span<Draft> steps, const std::vector<Buffer>& buffers) {
  Hazards held(buffers);
  held.add(steps[0]);
  std::vector<size_t> order, later;
  for (size_t next = 1; next < std::min(steps.size(), kLookAhead); ++next) {
    const Draft& step = steps[next];
    if (stands_alone(step) || step.phase != steps[0].phase || (step.trips && held.block(step))) break;
    if (step.trips) {
      order.insert(order.end(), {0, next});
      order.insert(order.end(), later.begin(), later.end());
      std::vector<Draft> moved;
      for (const size_t from : order) moved.push_back(std::move(steps[from]));
      std::ranges::move(moved, steps.begin());
      return true;
    }
    const bool waits = held.block(step);
    if (waits) held.add(step);
    (waits ? later : order).push_back(next);
  }
  return false;
}

std::vector<std::vector<size_t>> find_waves(const Drafts& drafts, Sizes hints) {
  const std::vector<Draft>& steps = drafts.steps;
  std::vector<std::vector<size_t>> waves;
  std::vector<bool> taken(steps.size());
  for (size_t first = 0; first < steps.size(); ++first) {
    if (taken[first]) continue;
    std::vector<size_t>& wave = waves.emplace_back(1, first);
    if (stands_alone(steps[first]) || !is_small(steps[first], drafts.buffers, hints)) continue;
    Hazards passed(drafts.buffers);
    passed.add(steps[first]);
    for (size_t next = first + 1; next < std::min(steps.size(), first + kLookAhead); ++next) {
      const Draft& step = steps[next];
      if (stands_alone(step) || step.phase != steps[first].phase || wave.size() == kMostInAWave) break;
      if (taken[next]) continue;
      taken[next] = !passed.block(step) && is_small(step, drafts.buffers, hints) && (!step.trips || steps[first].trips);
      if (taken[next]) wave.push_back(next);
      passed.add(step);
    }
  }
  return waves;
}

}  // namespace

void form_waves(Drafts& drafts, Sizes hints) {
  bool has_long_pairs = false;
  for (size_t first = 0; first < drafts.steps.size(); ++first) {
    if (drafts.steps[first].trips && (first == 0 || !drafts.steps[first - 1].trips))
      has_long_pairs |= bring_recurrences_together(std::span(drafts.steps).subspan(first), drafts.buffers);
  }
  const std::vector<std::vector<size_t>> waves = find_waves(drafts, hints);
  const size_t saved = drafts.steps.size() - waves.size();
  if (!has_long_pairs && (saved < 2 || saved * kStepsForEachSaved < drafts.steps.size())) return;
  std::vector<Draft> ordered;
  for (size_t wave = 0; wave < waves.size(); ++wave) {
    for (const size_t step : waves[wave]) {
      ordered.push_back(std::move(drafts.steps[step]));
      if (waves[wave].size() > 1) ordered.back().wave = static_cast<int>(wave);
    }
  }
  drafts.steps = std::move(ordered);
}

}  // namespace cupola
