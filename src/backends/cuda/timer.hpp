// Times lists of launches as an engine runs them: in a graph, each kernel overlapping the one before.
#pragma once

#include <mutex>
#include <vector>

#include "backends/cuda/launcher.hpp"
#include "backends/cuda/queue.hpp"

namespace cupola::cuda {

class Timer {
 public:
  explicit Timer(const Gpu& gpu);
  // Of one run. Threads take turns.
  double seconds(std::span<const Launch> launches, Sizes sizes);
  // See Backend::time_pieces. Each piece is a graph.
  std::vector<double> seconds(std::span<const std::span<const Launch>> pieces, Sizes sizes);

 private:
  // Enqueues `run` that many times, back to back, and gives the time of each.
  std::vector<double> measure(int times, const std::function<void()>& run);

  std::mutex mutex_;
  Gpu gpu_;
  CUcontext context_;
  Owned<CUstream> stream_;
  MappedFlag flag_;
  std::vector<Owned<CUevent>> events_;
};

}  // namespace cupola::cuda
