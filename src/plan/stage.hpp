// Runs a schedule outside any engine, on memory of its own: to check tactics, to time them, or to fold constants.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "plan/plan.hpp"

namespace cupola {

// One step as a schedule of its own: it reads inputs and its real constants, and writes outputs.
Schedule isolate(const Schedule& schedule, const Step& step);

class Stage {
 public:
  // Each input and output is followed by this many spare bytes, where a write past its end can be seen.
  static constexpr size_t kGuardBytes = 1024;

  // Allocates the inputs and outputs. All three arguments must outlive it.
  Stage(const Schedule& schedule, Backend& backend, Sizes sizes);

  std::byte* address(const Buffer& input_or_output) const;
  // Puts an output in other memory, which has no spare bytes.
  void move_output(int index, void* address) { outputs_[index] = address; }
  // Chooses what `run` and `time` do, and returns the arena. The steps' kernels and constants must stay alive.
  std::span<std::byte> load(std::span<const PlannedStep> steps);
  // Returns when the work has finished. False where an index was out of range.
  bool run(Queue& queue);
  double time() { return backend_.time(binding_->launches(), sizes_); }

 private:
  const Schedule& schedule_;
  Backend& backend_;
  Sizes sizes_;
  Memory externals_, arena_;
  size_t arena_capacity_ = 0;
  std::vector<void*> inputs_, outputs_;
  std::optional<Binding> binding_;
};

}  // namespace cupola
