#include "plan/launch_times.hpp"

#include <algorithm>

namespace cupola {
namespace {

// On a GPU a launch overlaps its neighbours, which a clock between them would prevent. So its time is how much longer
// a piece of the list takes for ending with it. The list is divided into windows, whose pieces start a little early.
// Both numbers are even, since launches alternate in their direction.
constexpr size_t kWindow = 24, kRunUp = 4;

using Pieces = std::vector<std::span<const Launch>>;

// For each window, the time from the start of its piece until its first launch, and until the end of each.
std::vector<std::vector<double>> time_windows(Backend& backend, std::span<const Launch> launches, Sizes sizes,
                                              const std::function<void()>& restore) {
  std::vector<std::vector<double>> ends((launches.size() + kWindow - 1) / kWindow, std::vector<double>(kWindow + 1));
  // The pieces of neighbouring windows overlap, so every other window is timed in one round.
  for (const size_t parity : {0, 1}) {
    for (size_t length = 0; length <= kWindow; ++length) {
      Pieces pieces;
      std::vector<std::pair<size_t, size_t>> timed;  // a window, and its piece
      size_t done = 0;
      const auto cut = [&](size_t end) {
        if (end > done) pieces.push_back(launches.subspan(done, end - done));
        done = end;
      };
      for (size_t window = parity; window < ends.size(); window += 2) {
        const size_t first = window * kWindow, end = first + length;
        if (end == 0 || end > launches.size()) continue;
        cut(first - std::min(first, kRunUp));
        timed.emplace_back(window, pieces.size());
        cut(end);
      }
      if (timed.empty()) continue;
      cut(launches.size());
      restore();
      const std::vector<double> seconds = backend.time_pieces(pieces, sizes);
      for (const auto& [window, piece] : timed) ends[window][length] = seconds[piece];
    }
  }
  return ends;
}

}  // namespace

std::vector<double> time_launches(Backend& backend, std::span<const Launch> launches, Sizes sizes,
                                  const std::function<void()>& restore) {
  if (!backend.is_asynchronous()) {
    Pieces pieces;
    for (const Launch& launch : launches) pieces.emplace_back(&launch, 1);
    restore();
    return backend.time_pieces(pieces, sizes);
  }
  std::vector<double> seconds;
  for (std::vector<double>& ends : time_windows(backend, launches, sizes, restore)) {
    for (size_t i = 1; i <= kWindow && seconds.size() < launches.size(); ++i) {
      ends[i] = std::max(ends[i], ends[i - 1]);  // noise can hide a short launch
      seconds.push_back(ends[i] - ends[i - 1]);
    }
  }
  return seconds;
}

}  // namespace cupola
