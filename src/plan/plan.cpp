#include "plan/plan.hpp"

#include <algorithm>
#include <mutex>
#include <sstream>
#include <unordered_map>
#include <utility>

#include "ir/error.hpp"
#include "plan/constants.hpp"
#include "plan/contest.hpp"
#include "platform/cache.hpp"
#include "platform/log.hpp"
#include "platform/parallel.hpp"
#include "platform/stopwatch.hpp"

namespace cupola {
namespace {

constexpr std::string_view kCacheSection = "tuning";

bool is_always_empty(const Group& group, Sizes hints) {
  if (hints.empty()) return is_empty(group, hints);
  const auto outer = std::span(group.program.loops).first(group.program.outer);
  return std::ranges::count(outer, Expr(0)) > 0 ||
         std::ranges::none_of(group.slots, [](const Slot& slot) { return slot.written && slot.count != 0; });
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

constexpr size_t kManyRepeats = 6;

// Takes a schedule's distinct groups from lists of tactics to one kernel each.
class Tuner {
 public:
  Tuner(const Schedule& schedule, Backend& backend, Sizes hints, const PlanOptions& options)
      : schedule_(schedule), backend_(backend), hints_(hints), options_(options) {
    std::unordered_map<std::string, size_t> known;
    for (int id = 0; id < std::ssize(schedule.steps); ++id) {
      const Group& group = schedule.steps[id].group;
      if (is_always_empty(group, hints)) continue;
      const auto [entry, is_new] = known.try_emplace(to_string(group), contests_.size());
      if (is_new) {
        Contest& contest = contests_.emplace_back(Contest{&group, entry->first});
        for (Tactic& tactic : backend.tactics(group, hints)) contest.candidates.push_back({std::move(tactic)});
      }
      contests_[entry->second].steps.push_back(id);
    }
  }

  std::span<Contest> contests() { return contests_; }

  // Settles each contest whose winner is known, or that is not to be tuned, and builds all that the others need.
  void build() {
    std::vector<Job> favourites, entrants;
    for (Contest& contest : contests_) {
      recall(contest);
      if (contest.winner >= 0) favourites.push_back({&contest, contest.winner});
    }
    build_all(favourites);

    for (Contest& contest : contests_) {
      if (contest.winner >= 0 && contest.candidates[contest.winner].kernel) continue;
      contest.winner = -1;
      const int jobs = needs_trials(contest) ? static_cast<int>(contest.candidates.size()) : 0;
      for (int id = 0; id < jobs; ++id) {
        if (!contest.candidates[id].tactic.long_shot || contest.steps.size() >= kManyRepeats)
          entrants.push_back({&contest, id});
      }
      if (jobs == 0) entrants.push_back({&contest, kWithoutTrials});
    }
    build_all(entrants);

    for (const Contest& contest : contests_) {
      if (contest.winner >= 0 || (!contest.candidates.empty() && contest.candidates[0].kernel)) continue;
      fail(ErrorKind::Internal, "cannot build a kernel for {} in '{}': {}", describe(*contest.group),
           module_of(contest),
           contest.candidates.empty() ? "the backend has no tactic" : contest.candidates[0].failure);
    }
  }

  void run_open_contests() {
    const auto total = static_cast<int>(std::ranges::count(contests_, -1, &Contest::winner));
    if (total == 0) return;
    const std::unique_ptr<Queue> queue = backend_.make_queue();
    int done = 0;
    for (Contest& contest : contests_) {
      if (contest.winner >= 0) continue;
      contest.timings = options_.timings;
      try {
        run_trials(contest, schedule_, backend_, *queue, hints_);
      } catch (const Error& error) {
        fail(error.kind(), "{}, while tuning {} in '{}'", error.what(), describe(*contest.group), module_of(contest));
      }
      report("tuning kernels", ++done, total);
    }
  }

  Choices finish() const {
    Choices choices;
    for (const Contest& contest : contests_) {
      const Candidate& winner = contest.candidates[contest.winner];
      choices[hash_text(contest.text)] = winner.tactic.name;
      if (contest.tuned && options_.write_cache) {
        const auto nanoseconds = static_cast<int64_t>(winner.seconds * 1e9);
        write_cache(kCacheSection, cache_key(contest), fmt::format("{} {}", nanoseconds, winner.tactic.name));
      }
      if (options_.tuning != Tuning::None && logs(LogLevel::Debug)) log(LogLevel::Debug, summary_of(contest));
    }
    return choices;
  }

 private:
  static constexpr int kWithoutTrials = -1;
  struct Job {
    Contest* contest;
    int candidate;  // or kWithoutTrials, for the first that builds
  };

  std::string module_of(const Contest& contest) const {
    const std::vector<std::string>& modules = schedule_.steps[contest.steps[0]].modules;
    return modules.empty() ? "" : modules[0];
  }

  void report(std::string_view phase, int done, int total) const {
    if (options_.progress) options_.progress(phase, done, total);
  }

  // It names the tactics too, so that a new one gets its chance.
  std::string cache_key(const Contest& contest) const {
    std::string key =
        fmt::format("{}\n{}\n{}\n", backend_.fingerprint(), static_cast<int>(options_.tuning), contest.text);
    if (options_.workspace_limit > 0) key += fmt::format("workspace {}\n", options_.workspace_limit);
    if (options_.timings > 1) key += fmt::format("timings {}\n", options_.timings);
    for (const int64_t hint : hints_) key += fmt::format("{} ", hint);
    for (const Candidate& candidate : contest.candidates) key += "\n" + candidate.tactic.name;
    return key;
  }

  // Sets the winner where the options or the cache name one.
  void recall(Contest& contest) const {
    std::string name;
    int64_t nanoseconds = 0;
    if (const auto choice = options_.choices.find(hash_text(contest.text)); choice != options_.choices.end()) {
      name = choice->second;
    } else if (options_.read_cache && needs_trials(contest)) {
      std::istringstream entry(read_cache(kCacheSection, cache_key(contest)).value_or(""));
      std::getline(entry >> nanoseconds >> std::ws, name);
    }
    for (int id = 0; id < std::ssize(contest.candidates); ++id) {
      if (contest.candidates[id].tactic.name != name) continue;
      contest.winner = id;
      contest.candidates[id].seconds = static_cast<double>(nanoseconds) / 1e9;
    }
  }

  bool needs_trials(const Contest& contest) const {
    // The debug log gives the time of every group, also where there is no choice.
    return options_.tuning != Tuning::None && (contest.candidates.size() > 1 || logs(LogLevel::Debug)) &&
           can_be_checked(*contest.group, hints_);
  }

  bool build_one(const Contest& contest, Candidate& candidate) const {
    if (!candidate.failure.empty()) return false;
    const Stopwatch stopwatch;
    try {
      candidate.kernel = candidate.tactic.build();
      if (!candidate.kernel) candidate.failure = "does not apply";
      const size_t limit = options_.workspace_limit;
      if (candidate.kernel && limit > 0 && candidate.kernel->workspace_bytes(hints_) > limit) {
        // The first tactic must stay, since it checks the others.
        candidate.tactic.reference_only = true;
        if (&candidate != contest.candidates.data()) {
          candidate.kernel = nullptr;
          candidate.failure = "needs too much workspace";
        }
      }
    } catch (const std::exception& error) {
      contest.drop(candidate, error);
    }
    candidate.build_seconds = stopwatch.seconds();
    return candidate.kernel != nullptr;
  }

  void build_likeliest(Contest& contest) const {
    for (const bool reference_only : {false, true}) {
      for (int id = 0; id < std::ssize(contest.candidates); ++id) {
        Candidate& candidate = contest.candidates[id];
        if (candidate.tactic.reference_only != reference_only || !build_one(contest, candidate)) continue;
        contest.winner = id;
        return;
      }
    }
  }

  void build_all(std::span<const Job> jobs) const {
    std::mutex mutex;
    int done = 0;
    parallel_for(std::ssize(jobs), [&](int64_t task, int /*thread*/) {
      const auto [contest, candidate] = jobs[task];
      if (candidate == kWithoutTrials) {
        build_likeliest(*contest);
      } else {
        build_one(*contest, contest->candidates[candidate]);
      }
      const std::scoped_lock lock(mutex);
      report("building kernels", ++done, static_cast<int>(jobs.size()));
    });
  }

  const Schedule& schedule_;
  Backend& backend_;
  Sizes hints_;
  const PlanOptions& options_;
  std::vector<Contest> contests_;
};

}  // namespace

Plan::Plan(Schedule schedule, Backend& backend, Sizes hints, const PlanOptions& options)
    : schedule_(std::move(schedule)), steps_(schedule_.steps.size()) {
  Stopwatch stopwatch;
  std::string phases;
  const auto end_phase = [&](std::string_view name) {
    phases += fmt::format(", {} {:.2f} s", name, std::exchange(stopwatch, {}).seconds());
  };

  Tuner tuner(schedule_, backend, hints, options);
  end_phase("listing tactics");
  tuner.build();
  end_phase("building");
  tuner.run_open_contests();
  end_phase("trials");

  for (const Contest& contest : tuner.contests()) contest.assign(contest.winner, steps_);
  ConstantPool pool(backend, options.borrow_constants);
  pool.place(schedule_, steps_);
  end_phase("uploading");

  if (options.tuning == Tuning::Whole && backend.is_asynchronous()) {
    refine_in_place(tuner.contests(), schedule_, steps_, pool, backend, hints);
    // Only the packings that won may stay.
    if (std::ranges::any_of(tuner.contests(), &Contest::tuned)) pool = ConstantPool(backend, options.borrow_constants);
    pool.place(schedule_, steps_);
    end_phase("refining");
  }

  choices_ = tuner.finish();
  constants_ = pool.allocations();
  constant_bytes_ = pool.bytes();
  for (Buffer& buffer : schedule_.buffers) buffer.constant.data = nullptr;
  log(LogLevel::Debug, fmt::format("planned {} steps of {} kinds on {}{}", steps_.size(), tuner.contests().size(),
                                   backend.name(), phases));
}

}  // namespace cupola
