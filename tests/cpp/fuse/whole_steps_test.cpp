// The steps that fusion makes for a backend that pairs columns, runs whole excitations, and runs steps side by side.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "cases/cases.hpp"
#include "fuse/program.hpp"
#include "plan/plan.hpp"
#include "plan/roofline.hpp"
#include "plan/samples.hpp"

namespace cupola::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;

constexpr FuseOptions kAll{.norm_cores = true, .pairs = true, .stages = true, .waves = true};

TEST(WholeSteps, EachFusedCaseIsOneStepBesideItsAttention) {
  Cases cases;
  add_fused_cases(cases);
  for (const Case& test_case : cases.list) {
    SCOPED_TRACE(test_case.name);
    Model m;
    test_case.define(m);
    std::vector<std::string> steps;
    for (const Step& step : fuse(m.graph, kAll).steps) steps.push_back(describe(step.group));
    if (test_case.name.starts_with("pairs_rotary")) {
      // The last step copies attention's result to the caller.
      EXPECT_THAT(steps, ElementsAre(HasSubstr("in pairs"), StartsWith("attention"), StartsWith("pointwise")));
    } else if (test_case.name.starts_with("reduce")) {
      EXPECT_THAT(steps, ElementsAre(StartsWith("reduce")));
    } else {
      EXPECT_THAT(steps, ElementsAre(HasSubstr(test_case.name.starts_with("pairs") ? "in pairs" : "excite")));
    }
  }
}

TEST(WholeSteps, OnlyPlainArithmeticIsRepeatedForARotation) {
  Model m;
  const Value x = m.input(DType::F32, {50, 64}), y = apply(Op::Sin, {x / reduce(Op::Add, x, {1})});
  m.output(y + concat(std::vector{slice(y, 1, 32, 32), slice(y, 1, 0, 32)}, 1));
  int sines = 0;
  for (const Step& step : fuse(m.graph, kAll).steps) {
    for (const Instruction& here : step.group.program.code)
      sines += here.code == Instruction::Code::Apply && here.op == Op::Sin ? 1 : 0;
  }
  EXPECT_EQ(sines, 1);
}

TEST(WholeSteps, AProductTakesInThePoolingOrTheProductAfterIt) {
  for (const Case& test_case : all_cases()) {
    const bool pools = test_case.name.starts_with("conv_pooled");
    if (!pools && !test_case.name.starts_with("matmul_then")) continue;
    Model m;
    test_case.define(m);
    const Schedule schedule = fuse(m.graph, {.stages = true, .images = true});
    std::string steps;
    for (const Step& step : schedule.steps) steps += describe(step.group) + "\n";
    EXPECT_THAT(steps, HasSubstr(pools ? "pooled" : "then matmul")) << test_case.name;
  }
}

TEST(WholeSteps, AProductStoresTheSampleOfItsRowsThatWouldBeCopied) {
  for (const char* name : {"matmul_with_a_sample", "matmul_then_matmul_with_a_sample"}) {
    Model m;
    std::ranges::find(all_cases(), name, &Case::name)->define(m);
    EXPECT_EQ(fuse(m.graph, {.stages = true}).steps.size(), 1) << name;
  }
}

TEST(WholeSteps, OnlyWhatIsReadWhereItIsWrittenMayBeOverwritten) {
  const auto overwritable_slots = [](const std::function<Value(Model&, Value x)>& result) {
    Model m;
    m.output(result(m, m.input(DType::F16, {1, 64, 64})));
    const Group group = fuse(m.graph).steps.at(0).group;
    int count = 0;
    for (int slot = 0; slot < std::ssize(group.slots); ++slot)
      count += updates_in_place(group, result_of(group), slot) ? 1 : 0;
    return count;
  };
  const auto product = [](Model& m, Value x) { return matmul(x, m.weight(DType::F16, {1, 64, 64})); };
  EXPECT_EQ(overwritable_slots([&](Model& m, Value x) { return x + product(m, m.input(x.dtype(), x.shape())); }), 1);
  EXPECT_EQ(overwritable_slots([&](Model& m, Value x) { return x + product(m, x); }), 0);
  EXPECT_EQ(overwritable_slots([](Model&, Value x) { return x * x; }), 1);
  EXPECT_EQ(overwritable_slots([](Model&, Value x) { return x * permute(x, {0, 2, 1}); }), 0);
  EXPECT_EQ(overwritable_slots([](Model&, Value x) { return -permute(x, {0, 2, 1}); }), 0);
}

TEST(WholeSteps, AnExcitationHasTheWorkAndTheToleranceOfItsProducts) {
  Model m;
  m.output(excited(m, m.input(DType::F32, {16, 3, 3, 32}), 8));
  const Schedule schedule = fuse(m.graph, {.tf32_matmul = true, .stages = true});
  ASSERT_EQ(schedule.steps.size(), 1);
  const Group& group = schedule.steps[0].group;
  EXPECT_EQ(work_of(group, {}).flops, 2 * 2 * 16 * 32 * 8);
  EXPECT_GT(tolerance_of(group), 1e-3);
}

Value linear(Model& m, Value x) { return matmul(x, m.weight(DType::F16, {1, 64, x.size(2).constant()})); }

// Branches of one, two and three products, joined.
Value branches(Model& m, Value x) {
  return concat(std::vector{linear(m, x), linear(m, linear(m, x)), linear(m, linear(m, linear(m, x)))}, 2);
}

TEST(Waves, BranchesAdvanceTogetherAndShareNoMemory) {
  Model m;
  m.output(linear(m, branches(m, m.input(DType::F16, {1, 32, 64}))));
  const Schedule schedule = fuse(m.graph, kAll);
  std::vector<PlannedStep> planned;
  for (const Step& step : schedule.steps) {
    planned.push_back({.kernel = std::make_shared<Kernel>()});
    planned.back().constants.resize(step.buffers.size());
  }
  Binding binding(schedule, planned, {});
  std::vector<std::byte> arena(binding.arena_bytes());
  binding.set_arena(arena.data());

  std::vector<bool> beside;
  std::map<void*, int> buffer_at;  // in this wave
  for (size_t i = 0; i < binding.launches().size(); ++i) {
    const Launch& launch = binding.launches()[i];
    beside.push_back(launch.beside_previous);
    if (!launch.beside_previous) buffer_at.clear();
    for (size_t slot = 0; slot < launch.slots.size(); ++slot) {
      const int buffer = schedule.steps[i].buffers[slot];
      if (launch.slots[slot] == nullptr) continue;
      EXPECT_EQ(buffer_at.try_emplace(launch.slots[slot], buffer).first->second, buffer);
    }
  }
  EXPECT_THAT(beside, ElementsAre(false, true, true, false, true, false, false));
}

TEST(Waves, AScatterWaitsForTheCopyThatItOverwrites) {
  Model m;
  for (int i = 0; i < 3; ++i) {
    const Value base = apply(Op::Exp, {m.input(DType::F32, {8})});
    m.output(scatter(base, m.input(DType::F32, {2}), {Expr::axis(0, 2)}, {}));
  }
  const Schedule schedule = fuse(m.graph, kAll);
  std::map<int, int> wave_that_wrote;
  for (const Step& step : schedule.steps) {
    ASSERT_GE(step.wave, 0);
    for (size_t slot = 0; slot < step.buffers.size(); ++slot) {
      const auto earlier = wave_that_wrote.find(step.buffers[slot]);
      EXPECT_TRUE(earlier == wave_that_wrote.end() || earlier->second < step.wave);
      if (step.group.slots[slot].written) wave_that_wrote[step.buffers[slot]] = step.wave;
    }
  }
}

TEST(Waves, LargeStepsRunInTurn) {
  Model m;
  m.output(branches(m, m.input(DType::F16, {1, 200000, 64})));
  for (const Step& step : fuse(m.graph, kAll).steps) EXPECT_EQ(step.wave, -1);
}

}  // namespace
}  // namespace cupola::testing
