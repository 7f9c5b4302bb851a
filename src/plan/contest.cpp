#include "plan/contest.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <mutex>
#include <utility>

#include "ir/error.hpp"
#include "plan/caches.hpp"
#include "plan/roofline.hpp"
#include "plan/samples.hpp"
#include "plan/stage.hpp"
#include "platform/log.hpp"
#include "platform/parallel.hpp"
#include "platform/stopwatch.hpp"

namespace cupola {
namespace {

// Every integer type holds the values below this.
constexpr int64_t kIntegerLimit = 100;

// Integers below this are likely to be valid wherever the group uses them as indices.
int64_t index_limit(const Group& group, Sizes hints) {
  // A narrow product must meet bytes whose top bit is set.
  int64_t limit = is_narrow(group) ? 256 : kIntegerLimit;
  for (const Instruction& instruction : group.program.code) {
    for_each_atom(instruction.index, [&](const Atom& atom) {
      if (atom.kind == Atom::Kind::Value) limit = std::min(limit, evaluate(atom.a, hints));
    });
  }
  return std::max<int64_t>(limit, 1);
}

// Runs the kernels of one group on the same made-up inputs.
class Trial {
 public:
  Trial(const Schedule& schedule, const Step& step, Backend& backend, Queue& queue, Sizes hints,
        ConstantPool& constants)
      : group_(step.group),
        schedule_(isolate(schedule, step)),
        backend_(backend),
        queue_(queue),
        hints_(hints),
        stage_(schedule_, backend, hints),
        constants_(constants) {}

  // Makes up the inputs, and remembers what this kernel makes of them. False where none give valid indices.
  bool set_reference(const std::shared_ptr<const Kernel>& kernel) {
    for (const int64_t limit : {index_limit(group_, hints_), int64_t{1}}) {
      for (const Buffer& buffer : schedule_.buffers) {
        if (buffer.kind == Buffer::Kind::Input)
          fill_random(backend_, memory(buffer), buffer.dtype, buffer.index, limit);
      }
      if (!run(kernel)) continue;
      for (const Buffer& buffer : schedule_.buffers) {
        if (buffer.kind != Buffer::Kind::Output) continue;
        expected_.emplace_back(&buffer, sample(buffer));
      }
      return true;
    }
    return false;
  }

  // Throws where the kernel's results are not the reference's.
  void check(const std::shared_ptr<const Kernel>& kernel) {
    if (!run(kernel)) fail(ErrorKind::Internal, "it reports a valid index as out of range");
    for (const auto& [buffer, expected] : expected_) {
      const Tensor actual = sample(*buffer);
      if (const auto difference = expected.difference(actual, tolerance_of(group_))) {
        fail(ErrorKind::Internal, "it gives a wrong result: {}", *difference);
      }
      std::array<std::byte, Stage::kGuardBytes> after{};
      backend_.download(after.data(), guard(*buffer).data(), after.size());
      if (std::ranges::count(after, kPoison) != std::ssize(after)) {
        fail(ErrorKind::Internal, "it writes past the end of its result");
      }
    }
  }

  // The mean of several times.
  double time(const std::shared_ptr<const Kernel>& kernel, int timings) {
    load(kernel);
    double sum = 0;
    for (int i = 0; i < timings; ++i) sum += stage_.time();
    return sum / timings;
  }

 private:
  std::span<std::byte> memory(const Buffer& buffer) const { return {stage_.address(buffer), bytes_of(buffer, hints_)}; }
  std::span<std::byte> guard(const Buffer& buffer) const {
    return {stage_.address(buffer) + bytes_of(buffer, hints_), Stage::kGuardBytes};
  }

  // A recurrence may multiply a rounding error at every trip, so only its first few are compared.
  Tensor sample(const Buffer& buffer) const {
    constexpr size_t kTrips = 6;
    const std::span<std::byte> all = memory(buffer);
    const size_t trip = evaluate(group_.slots[buffer.index].stride, hints_) * size_of(buffer.dtype);
    return read_sample(backend_, trip > 0 ? all.first(std::min(all.size(), kTrips * trip)) : all, buffer.dtype);
  }

  bool combines_into(int slot) const {
    return std::ranges::any_of(group_.program.code, [&](const Instruction& instruction) {
      return instruction.code == Instruction::Code::Combine && instruction.slot == slot;
    });
  }

  // Returns the arena.
  std::span<std::byte> load(const std::shared_ptr<const Kernel>& kernel) {
    std::array steps{PlannedStep{kernel}};
    constants_.place(schedule_, steps);
    return stage_.load(steps);
  }

  bool run(const std::shared_ptr<const Kernel>& kernel) {
    // In an engine the workspace holds what other steps left there.
    fill_poison(backend_, load(kernel));
    for (const Buffer& buffer : schedule_.buffers) {
      if (buffer.kind != Buffer::Kind::Output) continue;
      if (combines_into(buffer.index)) {
        fill_random(backend_, memory(buffer), buffer.dtype, buffer.index, kIntegerLimit);
      } else {
        fill_poison(backend_, memory(buffer));
      }
      fill_poison(backend_, guard(buffer));
    }
    return stage_.run(queue_);
  }

  const Group& group_;
  Schedule schedule_;
  Backend& backend_;
  Queue& queue_;
  Sizes hints_;
  Stage stage_;
  ConstantPool& constants_;
  std::vector<std::pair<const Buffer*, ExpectedSample>> expected_;
};

bool contends(const Candidate& candidate) { return candidate.kernel && !candidate.tactic.reference_only; }

// On a CPU a time depends on other processes, and on whether the workers had gone to sleep, so each gets more chances.
void retime_in_turns(Contest& contest, Trial& trial) {
  constexpr int kRounds = 2;
  for (int round = 0; round < kRounds; ++round) {
    for (Candidate& each : contest.candidates) {
      if (contends(each)) each.seconds = std::min(each.seconds, trial.time(each.kernel, contest.timings));
    }
  }
  const auto cost = [](const Candidate& each) { return std::pair(!contends(each), each.weighed_seconds()); };
  contest.winner = std::ranges::min_element(contest.candidates, {}, cost) - contest.candidates.begin();
}

// Methods share their weights on the device, unless no kernel that is worth running reads them as they are.
void drop_second_copies(Contest& contest, const Schedule& schedule, const ConstantPool& constants) {
  const auto copies = [&](const Candidate& candidate) {
    return constants.needs_second_copy(schedule, schedule.steps[contest.steps[0]], *candidate.kernel);
  };
  const auto shares = [&](const Candidate& each) {
    return each.kernel && !each.tactic.reference_only && !copies(each);
  };
  if (std::ranges::none_of(contest.candidates, shares)) return;
  for (Candidate& candidate : std::span(contest.candidates).subspan(1)) {
    if (!candidate.kernel || !copies(candidate)) continue;
    candidate.kernel = nullptr;
    candidate.failure = "needs a second copy of the weights";
  }
}

std::string module_of(const Contest& contest, const Schedule& schedule) {
  const std::vector<std::string>& modules = schedule.steps[contest.steps[0]].modules;
  return modules.empty() ? "" : modules[0];
}

}  // namespace

// What a further tactic gains falls about as the square of its rank, so builds go by the root of a group's time.
bool Contest::is_worth_building(const Tactic& tactic) const {
  constexpr double kRanksForTheWhole = 40;
  // In a chain of repeated layers the winner in the whole plan often comes from far down the list.
  constexpr size_t kManyRepeats = 6;
  return !tactic.long_shot || steps.size() >= kManyRepeats || tactic.rank < kRanksForTheWhole * std::sqrt(share);
}

bool Contest::build(Candidate& candidate, Sizes sizes, size_t workspace_limit) const {
  if (candidate.kernel || !candidate.failure.empty()) return candidate.kernel != nullptr;
  const Stopwatch stopwatch;
  try {
    candidate.kernel = candidate.tactic.build();
    if (!candidate.kernel) candidate.failure = "does not apply";
    if (candidate.kernel && workspace_limit > 0 && candidate.kernel->workspace_bytes(sizes) > workspace_limit) {
      // The first tactic must stay, since it checks the others.
      candidate.tactic.reference_only = true;
      if (&candidate != candidates.data()) {
        candidate.kernel = nullptr;
        candidate.failure = "needs too much workspace";
      }
    }
  } catch (const std::exception& error) {
    drop(candidate, error);
  }
  candidate.build_seconds = stopwatch.seconds();
  return candidate.kernel != nullptr;
}

void Contest::require_reference(const Schedule& schedule) const {
  if (!candidates.empty() && candidates[0].kernel) return;
  fail(ErrorKind::Internal, "cannot build a kernel for {} in '{}': {}", describe(*group), module_of(*this, schedule),
       candidates.empty() ? "the backend has no tactic" : candidates[0].failure);
}

void Contest::assign(int candidate, std::span<PlannedStep> planned) const {
  const Candidate& chosen = candidates[candidate];
  for (const int step : steps) planned[step] = {chosen.kernel, chosen.tactic.name, chosen.seconds};
}

void Contest::drop(Candidate& candidate, const std::exception& error) const {
  candidate.kernel = nullptr;
  candidate.failure = error.what();
  const auto* ours = dynamic_cast<const Error*>(&error);
  if (ours && (ours->kind() == ErrorKind::Unsupported || ours->kind() == ErrorKind::Unavailable)) return;
  log(LogLevel::Warning,
      fmt::format("tactic {} is not used for {}: {}", candidate.tactic.name, describe(*group), candidate.failure));
}

void share_out(std::span<Contest> contests, Sizes hints) {
  // What a large GPU does in the least time that a kernel takes.
  constexpr double kFlops = 1e9, kBytes = 5e6;
  double total = 0;
  for (Contest& contest : contests) {
    const Work work = work_of(*contest.group, hints);
    contest.share = static_cast<double>(contest.steps.size()) * (1 + work.flops / kFlops + work.bytes / kBytes);
    total += contest.share;
  }
  for (Contest& contest : contests) contest.share /= total;
}

std::string cache_key(const Contest& contest, const Backend& backend, Sizes hints, const PlanOptions& options) {
  std::string key = fmt::format("{}\n{}\n{}\n", backend.fingerprint(), static_cast<int>(options.tuning), contest.text);
  if (options.workspace_limit > 0) key += fmt::format("workspace {}\n", options.workspace_limit);
  if (options.shared_constants != nullptr) key += "shared weights\n";
  if (options.timings > 1) key += fmt::format("timings {}\n", options.timings);
  for (const int64_t hint : hints) key += fmt::format("{} ", hint);
  for (const Candidate& candidate : contest.candidates) key += "\n" + candidate.tactic.name;
  return key;
}

std::string summary_of(const Contest& contest) {
  const Candidate& winner = contest.candidates[contest.winner];
  std::string line = fmt::format("{} x{}: {}", describe(*contest.group), contest.steps.size(), winner.tactic.name);
  line += fmt::format(" {:.2f} us, {:.1f} us in all", winner.seconds * 1e6,
                      winner.seconds * 1e6 * static_cast<double>(contest.steps.size()));
  if (!contest.tuned) return line + " (not timed now)";
  for (const Candidate& candidate : contest.candidates) {
    std::string result = fmt::format("{:.2f}", candidate.seconds * 1e6);
    if (candidate.tactic.reference_only) result = "reference";
    if (!candidate.kernel) result = candidate.failure.substr(0, candidate.failure.find('\n'));
    line += fmt::format(" | {} {} ({:.2f} s)", candidate.tactic.name, result, candidate.build_seconds);
  }
  return line;
}

void build_in_parallel(size_t jobs, const PlanOptions& options, const std::function<void(size_t job)>& build) {
  std::mutex mutex;
  int done = 0;
  parallel_for(static_cast<int64_t>(jobs), [&](int64_t job, int /*thread*/) {
    const CacheScope cache(kernel_cache(options));
    build(static_cast<size_t>(job));
    const std::scoped_lock lock(mutex);
    if (options.progress) options.progress("building kernels", ++done, static_cast<int>(jobs));
  });
}

bool can_be_checked(const Group& group, Sizes hints) {
  // A user's kernel need not survive made-up data.
  if (std::holds_alternative<PluginCore>(group.core)) return false;
  // Made-up indices collide, and kernels may settle collisions in any order.
  const auto scatters = [](const Instruction& instruction) {
    return instruction.writes() && depends_on(instruction.index, Atom::Kind::Value);
  };
  return !is_empty(group, hints) && std::ranges::none_of(group.program.code, scatters);
}

void run_trials(Contest& contest, const Schedule& schedule, Backend& backend, Queue& queue, Sizes hints,
                ConstantPool& constants) try {
  std::vector<Candidate>& candidates = contest.candidates;
  contest.winner = 0;
  drop_second_copies(contest, schedule, constants);
  Trial trial(schedule, schedule.steps[contest.steps[0]], backend, queue, hints, constants);
  if (!trial.set_reference(candidates[0].kernel)) return;
  contest.tuned = true;

  // A time that decides nothing is only of use in the log.
  const bool timed = std::ranges::count_if(candidates, contends) > 1 || logs(LogLevel::Debug);
  if (timed && contends(candidates[0])) candidates[0].seconds = trial.time(candidates[0].kernel, contest.timings);

  for (int id = 1; id < std::ssize(candidates); ++id) {
    Candidate& candidate = candidates[id];
    if (!contends(candidate)) continue;
    try {
      const bool was_checked = std::exchange(candidate.checked, true);
      if (!was_checked) trial.check(candidate.kernel);
      if (timed) candidate.seconds = trial.time(candidate.kernel, contest.timings);
      const Candidate& best = candidates[contest.winner];
      if (contends(best) && candidate.seconds >= best.seconds) continue;
      if (was_checked) trial.check(candidate.kernel);
      contest.winner = id;
    } catch (const std::exception& error) {
      contest.drop(candidate, error);
    }
  }
  if (!backend.is_asynchronous() && std::ranges::count_if(candidates, contends) > 1) retime_in_turns(contest, trial);
} catch (const Error& error) {
  fail(error.kind(), "{}, while tuning {} in '{}'", error.what(), describe(*contest.group),
       module_of(contest, schedule));
}

}  // namespace cupola
