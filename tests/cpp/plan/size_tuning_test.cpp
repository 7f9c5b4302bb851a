#include <gmock/gmock.h>

#include <array>

#include "plan/tuning_points.hpp"
#include "planning.hpp"

namespace cupola {
namespace {

using testing::Contains;
using testing::Each;
using testing::HasSubstr;
using testing::Truly;

class SizeTuning : public Planning {
 protected:
  static constexpr size_t kBytes = 3 * kWeights * sizeof(float);

  SizeTuning() {
    backend_.scripts = {{.name = "reference", .reference_only = true},
                        {.name = "small", .best_size = 16},
                        {.name = "middling", .best_size = 256},
                        {.name = "large", .best_size = 4096}};
  }

  Plan ranged(PlanOptions options = {}) {
    backend_.builds = backend_.timings = 0;
    options.symbols = {symbol_};
    return {chain(size_, {weight(2), weight(3), weight(5)}), backend_, std::array{symbol_.hint}, options};
  }

  static std::string tactic_at(const Plan& plan, int64_t size) {
    return FakeBackend::kernel_of(plan.bind(std::array{size}).launches()[0]).script.name;
  }
  float run_at(const Plan& plan, int64_t size) { return run(plan, std::array{size}); }

  Symbol symbol_{"n", 1, 8192, 256};
  const Expr size_ = Expr::symbol(0, 1, 8192);
};

TEST_F(SizeTuning, EachSizeRunsItsOwnWinnerAndBindingBuildsNothing) {
  const Plan plan = ranged();
  EXPECT_EQ(backend_.builds, 4);
  backend_.builds = backend_.timings = 0;
  for (const auto& [size, name] :
       {std::pair(1, "small"), {19, "small"}, {200, "middling"}, {300, "middling"}, {3000, "large"}, {8192, "large"}}) {
    EXPECT_EQ(tactic_at(plan, size), name) << size;
    EXPECT_EQ(run_at(plan, size), 30);
  }
  EXPECT_EQ(backend_.builds + backend_.timings, 0);
  EXPECT_EQ(plan.steps()[0].tactic, "middling");
  EXPECT_EQ(plan.constant_bytes(), kBytes);
}

TEST_F(SizeTuning, TheCacheAndTheChoicesGiveTheWinnersBackUntimed) {
  const Choices choices = ranged().choices();
  for (const PlanOptions& options : {PlanOptions{}, PlanOptions{.choices = choices, .read_cache = false}}) {
    const Plan again = ranged(options);
    EXPECT_EQ(again.choices(), choices);
    EXPECT_EQ(backend_.builds, 3);
    EXPECT_EQ(backend_.timings, 0);
    EXPECT_EQ(tactic_at(again, 5000), "large");
  }
  symbol_.max = 4000;
  ranged();
  EXPECT_GT(backend_.timings, 0);
}

TEST_F(SizeTuning, ChoicesThatDoNotFitAreTunedAfresh) {
  Choices choices = ranged().choices();
  for (const char* table : {"1 256 256 gone\n", "1 0 -5 small\n", "1 256", "nonsense"}) {
    choices.begin()->second = table;
    EXPECT_EQ(tactic_at(ranged({.choices = choices, .read_cache = false}), 8), "small") << table;
  }
}

TEST_F(SizeTuning, AFileWithOneWinnerIsNotTunedAgain) {
  const Plan old(chain(size_, {weight(2), weight(3), weight(5)}), backend_, std::array{symbol_.hint});
  EXPECT_EQ(tactic_at(ranged({.choices = old.choices()}), 8), "middling");
  EXPECT_EQ(backend_.timings, 0);
}

TEST_F(SizeTuning, WeightsAreKeptInASecondPackingOnlyForALargeGain) {
  backend_.scripts[3].packs = true;
  const Plan both = ranged();
  EXPECT_EQ(both.constant_bytes(), 2 * kBytes);
  for (const int64_t size : {8, 256, 8000}) EXPECT_EQ(run_at(both, size), 30);

  backend_.scripts.push_back({.name = "nearly as good", .seconds = 1.1, .best_size = 4096});
  const Plan one = ranged({.read_cache = false});
  EXPECT_EQ(one.constant_bytes(), kBytes);
  EXPECT_EQ(tactic_at(one, 4096), "nearly as good");
}

TEST_F(SizeTuning, WhatIsWrongAtOneSizeIsUsedAtNone) {
  const auto spoil = [](std::span<float> y, const Launch&) { y[0] += y.size() > 5000 ? 1 : 0; };
  backend_.scripts.push_back({.name = "faulty", .seconds = 0.01, .spoil = spoil});
  const Plan plan = ranged();
  for (const int64_t size : {8, 256, 8000}) EXPECT_NE(tactic_at(plan, size), "faulty");
  EXPECT_THAT(warnings_, Contains(HasSubstr("tactic faulty")));
}

TEST_F(SizeTuning, ALibraryMustWinByAMargin) {
  backend_.scripts.push_back({.name = "library", .seconds = 0.95, .prepares_each_size = true});
  const Plan plan = ranged();
  EXPECT_EQ(tactic_at(plan, 256), "middling");
  EXPECT_EQ(tactic_at(plan, 1), "library");
}

TEST_F(SizeTuning, ProfilesAreTunedAndSizesThatBreakAGuardAreNot) {
  symbol_.profiles = {1232};
  ranged({.guards = {{mod(size_, 16), "a multiple of 16"}}});
  EXPECT_THAT(backend_.timed_sizes, Contains(1232));
  EXPECT_THAT(backend_.timed_sizes, Each(Truly([](int64_t size) { return size % 16 == 0; })));
}

TEST(TuningPoints, ACallTakesThePointAboveItUnlessThatIsFarOff) {
  const auto of = [](int64_t tuned, int64_t called) { return misfit(std::array{tuned}, std::array{called}); };
  EXPECT_LT(of(2048, 1025), of(1024, 1025));
  EXPECT_LT(of(1024, 1025), of(16384, 1025));
}

}  // namespace
}  // namespace cupola
