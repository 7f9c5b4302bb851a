#include "platform/parallel.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <stdexcept>
#include <vector>

namespace cupola {
namespace {

bool runs_each_task_once(int64_t tasks) {
  std::vector<std::atomic<int>> runs(tasks), busy(thread_count());
  parallel_for(tasks, [&](int64_t task, int thread) {
    runs[task] += ++busy.at(thread);
    --busy[thread];
  });
  return std::ranges::all_of(runs, [](const auto& count) { return count == 1; });
}

TEST(Parallel, CallersOnSeveralThreadsEachGetEveryTaskOnce) {
  const auto repeat = [] {
    for (int round = 0; round < 5000; ++round) ASSERT_TRUE(runs_each_task_once(round % 70));
  };
  const auto other = std::async(std::launch::async, repeat);
  repeat();
}

TEST(Parallel, AnExceptionReachesTheCallerAndThePoolLivesOn) {
  const auto body = [](int64_t task, int) {
    if (task % 10 == 9) throw std::runtime_error("failed");
  };
  EXPECT_THROW(parallel_for(100, body), std::runtime_error);
  EXPECT_TRUE(runs_each_task_once(100));
}

// Where there is fork, a death test runs in a forked child.
TEST(ParallelDeathTest, WorksInAChildProcess) {
  ASSERT_TRUE(runs_each_task_once(100));
  EXPECT_EXIT(std::_Exit(runs_each_task_once(100) ? 0 : 1), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace cupola
