// Checks every CUDA tactic of every step of every case against the CPU backend. Without a GPU it only compiles some.
// A kernel that faults leaves its process without a GPU, so run families apart: --gtest_filter='*OnTheGpu*/conv_*'.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <future>
#include <map>
#include <random>

#include "backends/cpu/backend.hpp"
#include "backends/cuda/backend.hpp"
#include "backends/cuda/tactics.hpp"
#include "cases/cases.hpp"
#include "cases/step_runner.hpp"
#include "fuse/program.hpp"
#include "plan/samples.hpp"
#include "platform/parallel.hpp"

namespace cupola::testing {

void PrintTo(const Case& test_case, std::ostream* out) { *out << test_case.name; }

namespace {

constexpr std::array kArchitectures = {75, 87, 90, 120};

const std::vector<Case>& gpu_cases() {
  static const std::vector<Case> list = [] {
    Cases cases{all_cases()};
    add_byte_cases(cases);
    add_recurrent_cases(cases);
    return cases.list;
  }();
  return list;
}

// An attention with an 8-bit result, as one into an extra slot and a loop nest.
std::vector<Group> split_saturation(Group wide) {
  auto& core = std::get<AttentionCore>(wide.core);
  const int result = std::exchange(core.result.slot, static_cast<int>(wide.slots.size()));
  const Slot extra{.dtype = wide.slots[core.q.slot].dtype, .count = wide.slots[result].count};
  wide.slots.push_back(extra);
  Group loops{{}, {{extra.count}, 1, {}}, wide.slots};
  ProgramWriter writer(loops.program);
  const Expr index = Expr::axis(0, extra.count);
  const int factor = writer.load(core.factor->slot, DType::F32, core.factor->offset);
  const int scaled = writer.apply(Op::Mul, writer.load(core.result.slot, extra.dtype, index), factor);
  writer.store(result, index, writer.saturate(scaled, wide.slots[result].dtype));
  core.factor.reset();
  std::swap(wide.slots[result].written, wide.slots.back().written);
  return {wide, loops};
}

// The rounding of a sum may tip a narrow product's 8-bit result over, so it is compared as a float.
Tensor as_compared(const Group& group, const Tensor& result) {
  if (!is_narrow(group) || !is_integer(result.dtype)) return result;
  const Tensor floats = Tensor::allocate(DType::F32, result.shape);
  for (int64_t i = 0, count = result.count(); i < count; ++i) floats.set(i, as_double(result.at(i)));
  return floats;
}

struct Candidate {
  Tactic tactic;
  std::shared_ptr<const Kernel> kernel;
  std::string failure;

  void build() {
    try {
      kernel = tactic.build();
    } catch (const std::exception& error) {
      failure = error.what();
    }
  }
};

struct Subject {
  void define(const Case& test_case) {
    test_case.define(model);
    model.options.norm_cores = model.options.pairs = model.options.stages = model.options.images = true;
    model.options.recurrences = true;
    schedule = fuse(model.graph, model.options);
  }

  // What each buffer holds before the first step. All but the inputs are poisoned.
  std::vector<Tensor> initial_buffers(Sizes sizes) const {
    std::vector<Tensor> buffers(schedule.buffers.size());
    for (size_t id = 0; id < buffers.size(); ++id) {
      const Buffer& buffer = schedule.buffers[id];
      const std::vector<int64_t> shape = {evaluate(buffer.count, sizes)};
      if (buffer.kind == Buffer::Kind::Input) {
        buffers[id] = make_tensor(buffer.dtype, shape, model.input_values[buffer.index], buffer.index);
      } else if (buffer.kind != Buffer::Kind::Constant) {
        buffers[id] = Tensor::allocate(buffer.dtype, shape);
        std::fill_n(buffers[id].data.get(), buffers[id].bytes(), kPoison);
      }
    }
    return buffers;
  }

  Model model;
  Schedule schedule;
  std::vector<std::vector<Candidate>> candidates;  // for each step
  std::string failure;
};

// Ends the process, naming the kernel, where one never finishes.
class Watchdog {
 public:
  explicit Watchdog(const std::string& label)
      : watcher_(std::async(std::launch::async, [label, done = done_.get_future()] {
          if (done.wait_for(std::chrono::minutes(3)) == std::future_status::ready) return;
          fmt::print("FAIL {}: it hangs\n", label);
          std::fflush(stdout);
          std::_Exit(1);
        })) {}
  ~Watchdog() { done_.set_value(); }

 private:
  std::promise<void> done_;
  std::future<void> watcher_;
};

class OnTheGpu : public ::testing::TestWithParam<Case> {
 protected:
  // Compiling takes most of the time, so the kernels of all the selected cases are built together.
  static void SetUpTestSuite() {
    if (!cuda::has_usable_gpu()) return;
    gpu_ = cuda::make_backend(0);
    std::vector<Candidate*> candidates;
    const ::testing::TestSuite& suite = *::testing::UnitTest::GetInstance()->current_test_suite();
    for (int i = 0; i < suite.total_test_count(); ++i) {
      if (!suite.GetTestInfo(i)->should_run()) continue;
      const Case& test_case = *std::ranges::find(gpu_cases(), suite.GetTestInfo(i)->value_param(), &Case::name);
      Subject& subject = subjects_[test_case.name];
      try {
        subject.define(test_case);
        for (const Step& step : subject.schedule.steps) {
          auto& of_step = subject.candidates.emplace_back();
          for (Tactic& tactic : gpu_->tactics(step.group, subject.model.runs[0])) {
            if (!tactic.long_shot || tactic.rank < 8) of_step.push_back({std::move(tactic)});
          }
          for (Candidate& candidate : of_step) candidates.push_back(&candidate);
        }
      } catch (const std::exception& error) {
        subject.failure = error.what();
      }
    }
    parallel_for(std::ssize(candidates), [&](int64_t task, int) { candidates[task]->build(); });
  }

  static void TearDownTestSuite() {
    subjects_.clear();
    gpu_.reset();
  }

  static bool has_faulted() {
    try {
      gpu_->synchronize(nullptr);
      return false;
    } catch (const std::exception&) {
      return true;
    }
  }

  SlotContents run_on_cpu(const Schedule& schedule, const Step& step, Sizes sizes, const SlotContents& before) {
    const Group& group = step.group;
    if (group.trips) return trip_by_trip(schedule, step, sizes, before);
    if (std::holds_alternative<NormMatMulCore>(group.core) || group.statistics) {
      const auto [first, second] = group.statistics ? split_statistics(group) : split_norm(group);
      return in_parts({first, second}, schedule, step, sizes, before);
    }
    if (!group.before.empty() || pair_distance(group.core) > 0)
      return in_parts(without_pairs_or_stages(group), schedule, step, sizes, before);
    if (const auto* conv = std::get_if<ConvCore>(&group.core); conv != nullptr && is_image(conv->x.shape, conv->attr))
      return in_parts({as_loops(group)}, schedule, step, sizes, before);
    if (is_narrow(group) && group.program.code.empty())
      return in_parts(split_saturation(group), schedule, step, sizes, before);
    std::vector<Tactic> tactics = cpu_->tactics(step.group, sizes);
    std::ranges::stable_sort(tactics, {}, &Tactic::reference_only);
    std::shared_ptr<const Kernel> kernel;
    for (auto tactic = tactics.begin(); !kernel && tactic != tactics.end(); ++tactic) kernel = tactic->build();
    return StepRunner(schedule, step, *cpu_, *cpu_->make_queue(), sizes).run(kernel, before);
  }

  SlotContents in_parts(const std::vector<Group>& parts, const Schedule& schedule, const Step& step, Sizes sizes,
                        const SlotContents& contents) {
    const auto run = [&](const Schedule& owner, const Step& part, const SlotContents& before) {
      return run_on_cpu(owner, part, sizes, before);
    };
    return run_in_parts(parts, schedule, step, sizes, contents, run);
  }

  SlotContents trip_by_trip(const Schedule& schedule, const Step& step, Sizes sizes, const SlotContents& before) {
    const std::vector<Slot>& slots = step.group.slots;
    Group trip = step.group;
    SlotContents after = before, now = before;
    for (size_t id = 0; id < slots.size(); ++id) {
      if (slots[id].stride == 0) continue;
      trip.slots[id].count = schedule.buffers[step.buffers[id]].count;
      after[id] = Tensor::allocate(slots[id].dtype, before[id].shape);
      std::copy_n(before[id].data.get(), before[id].bytes(), after[id].data.get());
    }
    for (int64_t index = 0; index < evaluate(step.group.trips.value(), sizes); ++index) {
      const auto place = [&](size_t id) {
        return after[id].data.get() + index * evaluate(slots[id].stride, sizes) * size_of(slots[id].dtype);
      };
      for (size_t id = 0; id < slots.size(); ++id) {
        if (slots[id].stride == 0) continue;
        now[id] = Tensor::allocate(slots[id].dtype, {evaluate(trip.slots[id].count, sizes)});
        std::copy_n(place(id), now[id].bytes(), now[id].data.get());
      }
      now = in_parts(stages_of(trip), schedule, step, sizes, now);
      for (size_t id = 0; id < slots.size(); ++id) {
        if (slots[id].written) std::copy_n(now[id].data.get(), now[id].bytes(), place(id));
        if (slots[id].follows >= 0) now[id] = now[slots[id].follows];
      }
    }
    return after;
  }

  // Each step starts from what the CPU made of the steps before, so an error shows where it is made.
  void check_run(Subject& subject, Sizes sizes) {
    std::vector<Tensor> buffers = subject.initial_buffers(sizes);
    const std::unique_ptr<Queue> queue = gpu_->make_queue();
    for (size_t index = 0; index < subject.schedule.steps.size(); ++index) {
      const Step& step = subject.schedule.steps[index];
      if (is_empty(step.group, sizes)) continue;
      SlotContents before;
      for (size_t slot = 0; slot < step.buffers.size(); ++slot) {
        const Slot& used = step.group.slots[slot];
        // The slices of a recurrence get values of their own.
        const bool is_slice = subject.schedule.buffers[step.buffers[slot]].kind == Buffer::Kind::Slice;
        before.push_back(is_slice ? make_tensor(used.dtype, {evaluate(used.count, sizes)}, {}, slot)
                                  : buffers[step.buffers[slot]]);
      }
      const SlotContents expected = run_on_cpu(subject.schedule, step, sizes, before);
      std::string where = fmt::format("{} step {} ({})", GetParam().name, index, describe(step.group));
      for (const int64_t size : sizes) where += fmt::format(" @{}", size);

      StepRunner runner(subject.schedule, step, *gpu_, *queue, sizes);
      for (Candidate& candidate : subject.candidates[index]) {
        const std::string label = fmt::format("{} [{}]", where, candidate.tactic.name);
        if (candidate.kernel) {
          const Watchdog watchdog(label);
          candidate.failure = check_kernel(runner, candidate.kernel, step.group, before, expected);
        }
        if (candidate.failure.empty()) continue;
        fmt::print("FAIL {}: {:.600}\n", label, std::exchange(candidate.failure, {}));
        candidate.kernel = nullptr;
        ++failures_;
        if (has_faulted()) return;
      }
      for (size_t slot = 0; slot < expected.size(); ++slot) {
        if (step.group.slots[slot].written) buffers[step.buffers[slot]] = expected[slot];
      }
    }
  }

  static std::string check_kernel(StepRunner& runner, const std::shared_ptr<const Kernel>& kernel, const Group& group,
                                  const SlotContents& before, const SlotContents& expected) {
    try {
      const SlotContents actual = runner.run(kernel, before);
      for (size_t slot = 0; slot < actual.size(); ++slot) {
        if (!group.slots[slot].written) continue;
        if (const auto fault =
                difference(as_compared(group, expected[slot]), as_compared(group, actual[slot]), tolerance_of(group))) {
          return fmt::format("slot {}: {}", slot, *fault);
        }
        for (size_t read = 0; read < actual.size(); ++read) {
          const Slot &from = group.slots[read], &to = group.slots[slot];
          if (from.constant || from.dtype != to.dtype || from.count != to.count || !kernel->may_overwrite(slot, read))
            continue;
          if (const auto fault = difference(actual[slot], runner.run_in_place(kernel, before, slot, read)[slot], 0))
            return fmt::format("slot {} in place of {}: {}", slot, read, *fault);
        }
      }
      return {};
    } catch (const std::exception& error) {
      return error.what();
    }
  }

  static inline std::shared_ptr<Backend> gpu_;
  static inline std::map<std::string, Subject> subjects_;
  std::shared_ptr<Backend> cpu_ = cpu::make_backend();
  int failures_ = 0;
};

TEST_P(OnTheGpu, EveryTacticMatchesTheCpu) {
  if (!gpu_) GTEST_SKIP() << "there is no GPU";
  if (has_faulted()) GTEST_SKIP() << "an earlier kernel faulted";
  Subject& subject = subjects_.at(GetParam().name);
  ASSERT_EQ(subject.failure, "");
  for (const std::vector<Candidate>& of_step : subject.candidates) {
    EXPECT_TRUE(of_step[0].kernel) << "the reference, " << of_step[0].tactic.name << ", was not built";
  }
  for (const std::vector<int64_t>& sizes : subject.model.runs) {
    if (!has_faulted()) check_run(subject, sizes);
  }
  if (failures_ > 0) ADD_FAILURE() << failures_ << " tactics failed";
}

class WithoutAGpu : public ::testing::TestWithParam<Case> {};

// One step of each case, for one architecture. Both are drawn from the case's name and --gtest_random_seed.
TEST_P(WithoutAGpu, SomeTacticsCompile) {
  if (cuda::has_usable_gpu()) GTEST_SKIP() << "the kernels run instead";
  Subject subject;
  subject.define(GetParam());
  const std::string key = GetParam().name + std::to_string(GTEST_FLAG_GET(random_seed));
  std::seed_seq seed(key.begin(), key.end());
  std::mt19937 random(seed);
  subject.schedule.steps = {subject.schedule.steps[random() % subject.schedule.steps.size()]};
  const int arch = kArchitectures[random() % kArchitectures.size()];
  EXPECT_GT(cuda::build_without_device(subject.schedule, subject.model.runs[0], arch, 2), 0);
}

TEST(Recurrences, EachLayerHasAKernelOfItsOwn) {
  Cases cases;
  add_recurrent_cases(cases);
  for (const Case& test_case : cases.list) {
    Subject subject;
    subject.define(test_case);
    const auto step =
        std::ranges::find_if(subject.schedule.steps, [](const Step& each) { return each.group.trips.has_value(); });
    ASSERT_NE(step, subject.schedule.steps.end()) << test_case.name;
    EXPECT_TRUE(
        cuda::all_tactics({cuda::Gpu(), step->group, subject.model.runs[0]}).at(1).name.starts_with("recurrent"))
        << test_case.name;
  }
}

// Takes many minutes: choose cases with --gtest_filter, and add --gtest_also_run_disabled_tests.
TEST_P(WithoutAGpu, DISABLED_EveryHopperTacticCompiles) {
  Subject subject;
  subject.define(GetParam());
  EXPECT_GT(cuda::build_without_device(subject.schedule, subject.model.runs[0], 90), 0);
}

INSTANTIATE_TEST_SUITE_P(, OnTheGpu, ::testing::ValuesIn(gpu_cases()), ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, WithoutAGpu, ::testing::ValuesIn(gpu_cases()), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace cupola::testing
