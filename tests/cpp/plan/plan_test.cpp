#include "plan/plan.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "plan/arena.hpp"
#include "plan/contest.hpp"
#include "planning.hpp"

namespace cupola {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST_F(Planning, LongShotsGoToTheGroupsThatTakeTheTime) {
  const Schedule small = chain(1000, {weight(2)}), large = chain(int64_t{1} << 28, {weight(2)});
  std::array contests{Contest{.group = &small.steps[0].group, .steps = {0}},
                      Contest{.group = &large.steps[0].group, .steps = {1}}};
  share_out(contests, {});
  const Tactic long_shot{.long_shot = true, .rank = 20};
  EXPECT_FALSE(contests[0].is_worth_building(long_shot));
  EXPECT_TRUE(contests[1].is_worth_building(long_shot));
  EXPECT_TRUE(contests[0].is_worth_building({.rank = 20}));
  contests[0].steps.resize(6);
  EXPECT_TRUE(contests[0].is_worth_building(long_shot));
}

TEST(Arena, BlocksThatAreAliveTogetherNeverOverlap) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<Lifetime> blocks;
    for (int i = 0; i < 60; ++i) {
      const int first = static_cast<int>(random() % 40);
      blocks.push_back({random() % 4 * (random() % 3 == 0 ? random() % 5000 : 1000), first,
                        first + static_cast<int>(random() % (i % 5 == 0 ? 30 : 3))});
    }
    const ArenaLayout layout = lay_out_arena(blocks);
    for (size_t a = 0; a < blocks.size(); ++a) {
      const size_t end = layout.offsets[a] + blocks[a].bytes;
      ASSERT_EQ(layout.offsets[a] % kDeviceAlignment, 0);
      ASSERT_LE(end, layout.bytes);
      for (size_t b = 0; b < a; ++b) {
        const bool together = blocks[a].first <= blocks[b].last && blocks[b].first <= blocks[a].last;
        const bool overlap =
            std::max(layout.offsets[a], layout.offsets[b]) < std::min(end, layout.offsets[b] + blocks[b].bytes);
        ASSERT_FALSE(together && overlap) << "round " << round;
      }
    }
  }
}

TEST(Arena, AChainNeedsTwoBlocks) {
  std::vector<Lifetime> blocks;
  for (int step = 0; step < 100; ++step) blocks.push_back({1024, step, step + 1});
  EXPECT_EQ(lay_out_arena(blocks).bytes, 2048);
}

TEST(Arena, ReusesTheBlockThatDiedLast) {
  const ArenaLayout layout = lay_out_arena(std::vector<Lifetime>{{1024, 0, 1}, {1024, 1, 3}, {1024, 4, 5}});
  EXPECT_EQ(layout.offsets[2], layout.offsets[1]);
}

TEST(Arena, OnlyOneResultOfAStepReplacesEachOperand) {
  struct Overwriting : Kernel {
    bool may_overwrite(int written_slot, int read_slot) const override { return written_slot > 1 && read_slot <= 1; }
  };
  const Slot read{DType::F32, 64}, written{.dtype = DType::F32, .count = 64, .written = true};
  const Program program{{64}, 1, {{.code = Instruction::Code::Constant}}};
  Schedule schedule{std::vector(5, Buffer{Buffer::Kind::Temporary, DType::F32, 64})};
  schedule.steps = {{{{}, program, {written, written}}, {0, 1}},
                    {{{}, program, {read, read, written, written, written}}, {0, 1, 2, 3, 4}}};
  const std::vector steps(2, PlannedStep{.kernel = std::make_shared<Overwriting>()});
  Binding binding(schedule, steps, {}, {});
  std::vector<std::byte> arena(binding.arena_bytes());
  binding.set_arena(arena.data());
  ASSERT_EQ(binding.launches().size(), 2);
  const std::vector<void*>& slots = binding.launches()[1].slots;
  EXPECT_EQ(slots[2], slots[0]);
  EXPECT_EQ(slots[3], slots[1]);
  EXPECT_EQ(std::ranges::count(slots, slots[4]), 1);
}

TEST_F(Planning, AWorkspaceLimitRulesOutTacticsButNotForOtherPlans) {
  backend_.scripts = {{.name = "first", .seconds = 2, .workspace = 4096},
                      {.name = "hungry", .seconds = 1, .workspace = 4096},
                      {.name = "lean", .seconds = 3, .workspace = 256}};
  EXPECT_EQ(plan({.workspace_limit = 1024}).steps()[0].tactic, "lean");
  EXPECT_EQ(plan({.workspace_limit = 1}).steps()[0].tactic, "first");
  EXPECT_EQ(plan().steps()[0].tactic, "hungry");
}

TEST_F(Planning, TheFastestWinsAndEqualGroupsAreTunedOnce) {
  backend_.scripts = {{"slow", 9}, {"fast", 1}, {"middling", 5}};
  const Plan tuned = plan();
  for (const PlannedStep& step : tuned.steps()) EXPECT_EQ(step.tactic, "fast");
  EXPECT_EQ(backend_.builds, 3);
  EXPECT_EQ(backend_.timings, 3);
  EXPECT_EQ(run(tuned), 30);
}

TEST_F(Planning, EachTacticIsTimedAsOftenAsAsked) {
  backend_.scripts = {{"slow", 9}, {"fast", 1}};
  plan();
  EXPECT_DOUBLE_EQ(plan({.timings = 4}).steps()[0].seconds, 1);
  EXPECT_EQ(backend_.timings, 8);
}

TEST_F(Planning, AWrongTacticNeverWins) {
  using Result = std::span<float>;
  const std::vector<Script> faults = {
      {.name = "first", .spoil = [](Result y, const Launch&) { y.front() += 0.1F; }},
      {.name = "last", .spoil = [](Result y, const Launch&) { y.back() += 0.1F; }},
      {.name = "slightly",
       .spoil = [](Result y, const Launch&) { std::ranges::for_each(y, [](float& v) { v *= 1.0002F; }); }},
      {.name = "overruns", .spoil = [](Result y, const Launch&) { *(y.data() + y.size()) = 0; }},
      {.name = "fails", .spoil = [](Result, const Launch&) { fail(ErrorKind::Device, "no launch"); }},
      {.name = "trusts its workspace",
       .spoil = [](Result y, const Launch& launch) { y[0] += *static_cast<float*>(launch.workspace); },
       .workspace = 4},
      {.name = "unbuilt", .throws = true},
      {.name = "unfinished", .skips_last = true},
  };
  // The larger result is only sampled.
  for (const int64_t count : {1000, 700001}) {
    backend_.scripts = {{"right", 9}, {.name = "absent", .applies = false}};
    backend_.scripts.insert(backend_.scripts.end(), faults.begin(), faults.end());
    warnings_.clear();
    EXPECT_EQ(plan({}, count).steps()[0].tactic, "right");
    EXPECT_EQ(warnings_.size(), faults.size());
    for (const Script& fault : faults) EXPECT_THAT(warnings_, Contains(HasSubstr("tactic " + fault.name)));
  }
}

TEST_F(Planning, WithoutAReferenceNothingIsTrusted) {
  backend_.scripts = {{.name = "reference", .throws = true}, {"unchecked"}};
  EXPECT_THAT([&] { plan(); }, ThrowsMessage<Error>(AllOf(HasSubstr("layer"), HasSubstr("does not compile"))));
}

TEST_F(Planning, AReferenceWinsOnlyWhereNothingElseWorks) {
  backend_.scripts = {{.name = "reference", .reference_only = true}, {"real", 9}};
  EXPECT_EQ(plan().steps()[0].tactic, "real");
  EXPECT_EQ(backend_.timings, 0);
  EXPECT_EQ(plan({.tuning = Tuning::None}).steps()[0].tactic, "real");
  EXPECT_EQ(backend_.builds, 1);
  backend_.scripts[1].applies = false;
  EXPECT_EQ(plan().steps()[0].tactic, "reference");
}

TEST_F(Planning, KnownChoicesAreBuiltAloneAndNotTimed) {
  backend_.scripts = {{"slow", 9}, {"fast", 1}};
  const Choices choices = plan({.write_cache = false}).choices();
  EXPECT_EQ(plan({.choices = choices}).choices(), choices);
  EXPECT_EQ(backend_.builds, 1);
  EXPECT_EQ(backend_.timings, 0);
  backend_.scripts[1].applies = false;
  EXPECT_EQ(plan({.choices = choices}).steps()[0].tactic, "slow");
}

TEST_F(Planning, TheCacheHoldsForOneDeviceAndOneGroup) {
  backend_.scripts = {{"slow", 9}, {"fast", 1}};
  plan();
  backend_.scripts[1].seconds = 99;
  const PlannedStep remembered = plan().steps()[0];
  EXPECT_EQ(remembered.tactic, "fast");
  EXPECT_EQ(remembered.seconds, 1);
  EXPECT_EQ(backend_.timings, 0);
  EXPECT_EQ(plan({}, 1001).steps()[0].tactic, "slow");
  backend_.device = "another";
  EXPECT_EQ(plan().steps()[0].tactic, "slow");
}

TEST_F(Planning, TheWholePlanDecidesBetweenCloseTacticsAndOnlyItsPackingStays) {
  backend_.scripts = {
      {"alone", 10, 10}, {"worse", 11, 12}, {.name = "together", .seconds = 12, .seconds_in_plan = 8, .packs = true}};
  EXPECT_EQ(plan({.tuning = Tuning::Groups}).steps()[0].tactic, "alone");
  const Plan tuned = plan();
  EXPECT_EQ(tuned.steps()[2].tactic, "together");
  EXPECT_EQ(run(tuned), 30);
  EXPECT_EQ(backend_.allocated, 3 * kWeights * sizeof(float));
}

TEST_F(Planning, ConstantsAreUploadedOnceInOrderOfUse) {
  backend_.scripts = {{"only"}};
  const Tensor shared = weight(2);
  const Plan tied(chain(100, {shared, weight(3), shared}), backend_, {});
  EXPECT_EQ(backend_.timings, 0);
  EXPECT_EQ(tied.constant_bytes(), 2 * shared.bytes());
  EXPECT_EQ(shared.data.use_count(), 1);
  const Binding binding = tied.bind({});
  const auto constant = [&](int launch) { return binding.launches()[launch].constants.at(0).data(); };
  EXPECT_EQ(constant(1), constant(0) + shared.bytes());
  EXPECT_EQ(constant(2), constant(0));
  EXPECT_EQ(run(tied), 12);
}

TEST_F(Planning, OnePlanBindsAtAnySizeAndSkipsEmptySteps) {
  backend_.scripts = {{.name = "only", .workspace = 256}};
  const Plan dynamic(chain(Expr::symbol(0), {weight(2), weight(3)}), backend_, std::array<int64_t, 1>{8});
  EXPECT_TRUE(dynamic.bind(std::array<int64_t, 1>{0}).launches().empty());
  const std::array<int64_t, 1> sizes{256};
  Binding binding = dynamic.bind(sizes);
  EXPECT_EQ(binding.arena_bytes(), 256 * sizeof(float) + 256);
  EXPECT_THAT(binding.steps(), ElementsAre(0, 1));
  float input = 0, output = 0;
  binding.set_externals(std::array<void*, 1>{&input}, std::array<void*, 1>{&output});
  EXPECT_EQ(binding.launches()[0].slots[0], &input);
  EXPECT_EQ(binding.launches()[1].slots[2], &output);
  EXPECT_EQ(run(dynamic, sizes), 6);
}

}  // namespace
}  // namespace cupola
