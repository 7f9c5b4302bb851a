// Joining an image's convolution with its pooling, as is done for the GPU, changes no bit.
#include <gtest/gtest.h>

#include <algorithm>

#include "cases/step_runner.hpp"
#include "checks.hpp"

namespace cupola::testing {
namespace {

TEST(PooledImages, TheStagesGiveWhatTheStepsDid) {
  for (const char* name : {"conv_pooled_to_bytes", "conv_pooled_ragged"}) {
    Model model;
    std::ranges::find(all_cases(), name, &Case::name)->define(model);
    const std::vector<Tensor> inputs = inputs_of(model, {});
    const Tensor joined = run_guarded(model.graph, inputs, {}, {}, {.stages = true, .images = true})[0];
    EXPECT_EQ(difference(run_guarded(model.graph, inputs, {})[0], joined, 0), std::nullopt) << name;
  }
}

}  // namespace
}  // namespace cupola::testing
