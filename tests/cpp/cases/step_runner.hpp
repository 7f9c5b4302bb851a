// Runs one step of a schedule with any kernel, and compares what kernels write.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fuse/schedule.hpp"
#include "plan/constants.hpp"
#include "plan/stage.hpp"

namespace cupola::testing {

// The contents of each slot of a step. Constants are left out.
using SlotContents = std::vector<Tensor>;

class StepRunner {
 public:
  StepRunner(const Schedule& schedule, const Step& step, Backend& backend, Queue& queue, Sizes sizes);
  // Returns the slots that the step writes. Throws where the kernel fails, or writes past the end of one.
  SlotContents run(const std::shared_ptr<const Kernel>& kernel, const SlotContents& before);
  // The same, with the two slots at one address.
  SlotContents run_in_place(const std::shared_ptr<const Kernel>& kernel, SlotContents before, int written, int read);

 private:
  Schedule schedule_;
  Backend& backend_;
  Queue& queue_;
  Stage stage_;
  ConstantPool constants_;
};

// The group as some that every backend takes, on the same slots.
std::vector<Group> without_pairs_or_stages(const Group& group);

// One line on how `actual` differs, unless it is within the relative `tolerance`. Integers must be equal.
std::optional<std::string> difference(const Tensor& expected, const Tensor& actual, double tolerance);

// Runs groups in turn that have a step's slots, and perhaps extra ones after those. Gives what the step's then hold.
using RunStep = std::function<SlotContents(const Schedule&, const Step&, const SlotContents& before)>;
SlotContents run_in_parts(const std::vector<Group>& parts, Schedule schedule, const Step& step, Sizes sizes,
                          SlotContents contents, const RunStep& run);

}  // namespace cupola::testing
