#include "plan/plan.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <random>

#include "fake_backend.hpp"
#include "plan/arena.hpp"
#include "plan/stage.hpp"
#include "platform/log.hpp"
#include "platform/system.hpp"

namespace cupola {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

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

class Planning : public testing::Test {
 protected:
  static constexpr int64_t kWeights = 64;

  Planning() {
    set_environment_variable("CUPOLA_CACHE_DIR", to_utf8(cache_));
    set_log_level(LogLevel::Warning);
    set_log_sink([this](LogLevel /*level*/, std::string_view message) { warnings_.emplace_back(message); });
  }
  ~Planning() override {
    set_log_sink({});
    std::filesystem::remove_all(cache_);
  }

  static Tensor weight(double value) {
    const Tensor tensor = Tensor::allocate(DType::F32, {kWeights});
    for (int64_t i = 0; i < kWeights; ++i) tensor.set(i, value);
    return tensor;
  }

  // Multiplies the input by each weight in turn.
  static Schedule chain(const Expr& count, const std::vector<Tensor>& weights) {
    using Code = Instruction::Code;
    const Expr i = Expr::axis(0, count);
    const Program program{{count},
                          1,
                          {{.code = Code::Load, .slot = 0, .index = i},
                           {.code = Code::Load, .slot = 1, .index = mod(i, kWeights)},
                           {.code = Code::Apply, .args = {0, 1, -1}, .op = Op::Mul},
                           {.code = Code::Store, .args = {2, -1, -1}, .slot = 2, .index = i}}};
    const Group group{
        {}, program, {{DType::F32, count}, {DType::F32, kWeights, true}, {DType::F32, count, false, false, true}}};
    Schedule schedule{{{Buffer::Kind::Input, DType::F32, count, 0}}};
    for (const Tensor& tensor : weights) {
      const int last = static_cast<int>(schedule.buffers.size()) - 1;
      schedule.buffers.push_back({Buffer::Kind::Constant, DType::F32, kWeights, -1, tensor});
      schedule.buffers.push_back({Buffer::Kind::Temporary, DType::F32, count});
      schedule.steps.push_back({group, {last, last + 1, last + 2}, {"layer"}});
    }
    schedule.buffers.back() = {Buffer::Kind::Output, DType::F32, count, 0};
    return schedule;
  }

  Plan plan(const PlanOptions& options = {}, int64_t count = 1000) {
    backend_.builds = backend_.timings = 0;
    return {chain(count, {weight(2), weight(3), weight(5)}), backend_, {}, options};
  }

  // The last element of the result, for an input of ones.
  float run(const Plan& plan, Sizes sizes = {}) {
    Stage stage(plan.schedule(), backend_, sizes);
    const Buffer& input = plan.schedule().buffers.front();
    const int64_t count = evaluate(input.count, sizes);
    std::fill_n(reinterpret_cast<float*>(stage.address(input)), count, 1.0F);
    stage.load(plan.steps());
    stage.run(*backend_.make_queue());
    return reinterpret_cast<float*>(stage.address(plan.schedule().buffers.back()))[count - 1];
  }

  const std::filesystem::path cache_ =
      std::filesystem::temp_directory_path() / ("cupola-plan-test-" + std::to_string(std::random_device()()));
  FakeBackend backend_;
  std::vector<std::string> warnings_;
};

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
