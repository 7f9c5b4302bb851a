#include "plan/launch_times.hpp"

#include <gmock/gmock.h>

#include <vector>

#include "plan/fake_backend.hpp"

namespace cupola {
namespace {

// Launch i takes i + 1 seconds. A piece takes 100 to start, and its first launch 7 more for overlapping nothing.
class OverlappingBackend : public FakeBackend {
 public:
  explicit OverlappingBackend(std::span<const Launch> all) : all_(all) {}

  std::vector<double> time_pieces(std::span<const std::span<const Launch>> pieces, Sizes /*sizes*/) override {
    std::vector<double> seconds;
    size_t next = 0;
    for (const auto piece : pieces) {
      EXPECT_FALSE(piece.empty());
      seconds.push_back(107);
      for (const Launch& launch : piece) {
        EXPECT_EQ(&launch, &all_[next]);
        seconds.back() += static_cast<double>(++next);
      }
    }
    EXPECT_EQ(next, all_.size());
    return seconds;
  }

 private:
  std::span<const Launch> all_;
};

TEST(LaunchTimes, AreThoseInsideTheChainAndTakeFewRounds) {
  for (const size_t count : {1, 23, 24, 25, 48, 49, 2000}) {
    const std::vector<Launch> launches(count);
    OverlappingBackend backend(launches);
    std::vector<double> expected = {108};
    while (expected.size() < count) expected.push_back(static_cast<double>(expected.size() + 1));
    int rounds = 0;
    EXPECT_EQ(time_launches(backend, launches, {}, [&] { ++rounds; }), expected);
    EXPECT_LE(rounds, 50);
  }
}

}  // namespace
}  // namespace cupola
