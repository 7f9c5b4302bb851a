// Where the time of a call goes.
#pragma once

#include <span>
#include <vector>

#include "plan/plan.hpp"
#include "plan/roofline.hpp"
#include "runtime/signature.hpp"

namespace cupola {

struct StepProfile {
  int step = 0;
  int64_t runs = 0;    // more than one in a loop
  double seconds = 0;  // of all its runs, as is its work
  Work work;
};

struct Profile {
  std::vector<int64_t> sizes;
  double seconds = 0;  // of the whole, run without a break
  std::vector<StepProfile> steps;
};

// Runs the plan on memory of its own, from the state's first values, so it changes nothing. `inputs` are copied on
// `stream`, and have passed the checks that gave `sizes`. With none it makes some up.
Profile profile(const Graph& graph, const Plan& plan, const Signature& signature, Backend& backend, Sizes sizes,
                std::span<const TensorRef> inputs, Stream stream);

}  // namespace cupola
