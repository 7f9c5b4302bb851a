// A schedule made ready to run on one backend: a kernel for each step, and the constants on the device.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fuse/schedule.hpp"
#include "plan/backend.hpp"
#include "plan/options.hpp"

namespace cupola {

size_t bytes_of(const Buffer& buffer, Sizes sizes);

struct PlannedStep {
  std::shared_ptr<const Kernel> kernel;  // null where the step is empty at every size
  std::string tactic;
  double seconds = 0;                                 // alone, at the size hints; 0 where it was not timed
  std::vector<std::span<const std::byte>> constants;  // for each slot, its bytes on the device if it is constant
};

// The launches of one call at fixed sizes. It points into its plan, which must outlive it.
class Binding {
 public:
  // `steps` has one entry for each step of the schedule. With no `phase` it runs them all, whatever they count.
  Binding(const Schedule& schedule, std::span<const PlannedStep> steps, Sizes sizes, std::optional<int> phase = {});

  size_t arena_bytes() const { return arena_bytes_; }
  // Points the temporaries and workspaces into `arena`, which is 256-byte aligned. It may be called again.
  void set_arena(void* arena);
  // Points the external slots at the caller's memory: one address for each of Graph::inputs, the state included, and
  // one for each Output buffer, each a multiple of 16 bytes. It allocates nothing.
  void set_externals(std::span<void* const> inputs, std::span<void* const> outputs);

  // Steps that write nothing at these sizes have no launch. A step in a loop has one for each trip.
  std::span<const Launch> launches() const { return launches_; }
  std::span<const int> steps() const { return steps_; }  // for each launch, its step in the schedule

 private:
  static constexpr int kWorkspace = -1;
  struct Site {
    int launch;
    int slot;                       // or kWorkspace
    size_t where;                   // an offset in the arena, or the index of an input or output
    size_t within = 0, stride = 0;  // a slice's offset in its buffer, and what each trip adds to it
  };

  // Makes the launches from `first` on, which are one trip of a loop, into all of its trips.
  void repeat_from(int first, int64_t trips);

  size_t arena_bytes_ = 0;
  std::vector<Launch> launches_;
  std::vector<int> steps_;
  std::vector<Site> in_arena_, in_inputs_, in_outputs_;
};

// Immutable, so threads may share it. The backend must outlive it.
class Plan {
 public:
  // Builds and tunes the kernels, and uploads the constants. `hints` has the size to tune for of each symbol.
  Plan(Schedule schedule, Backend& backend, Sizes hints, const PlanOptions& options = {});

  // Its constants keep their shapes, but their bytes on the host are let go.
  const Schedule& schedule() const { return schedule_; }
  std::span<const PlannedStep> steps() const { return steps_; }  // for each step of the schedule
  const Choices& choices() const { return choices_; }
  size_t constant_bytes() const { return constant_bytes_; }

  // Lays out the arena for these values of the symbols. It compiles nothing and does not touch the device.
  Binding bind(Sizes sizes, std::optional<int> phase = {}) const { return {schedule_, steps_, sizes, phase}; }

  // The plans of Graph::alternatives, in order. Add them before any thread shares this one.
  void add_alternative(Plan plan) { alternatives_.push_back(std::move(plan)); }
  const Plan& branch(std::optional<size_t> alternative) const {
    return alternative ? alternatives_[*alternative] : *this;
  }
  std::vector<const Plan*> branches() const;  // this one first

 private:
  Schedule schedule_;
  std::vector<PlannedStep> steps_;
  Choices choices_;
  std::vector<Memory> constants_;
  size_t constant_bytes_ = 0;
  std::vector<Plan> alternatives_;
};

}  // namespace cupola
