#include "plan/plan.hpp"

#include <algorithm>
#include <sstream>
#include <unordered_map>
#include <utility>

#include "ir/error.hpp"
#include "plan/caches.hpp"
#include "plan/constants.hpp"
#include "plan/contest.hpp"
#include "plan/size_tuner.hpp"
#include "platform/cache.hpp"
#include "platform/log.hpp"
#include "platform/pages.hpp"
#include "platform/stopwatch.hpp"

namespace cupola {
namespace {

bool is_always_empty(const Group& group, Sizes hints) {
  if (hints.empty()) return is_empty(group, hints);
  const auto outer = std::span(group.program.loops).first(group.program.outer);
  return std::ranges::count(outer, Expr(0)) > 0 ||
         std::ranges::none_of(group.slots, [](const Slot& slot) { return slot.written && slot.count != 0; });
}

// One for each distinct group.
std::vector<Contest> list_contests(const Schedule& schedule, Backend& backend, Sizes hints, int timings) {
  std::vector<Contest> contests;
  std::unordered_map<std::string, size_t> known;
  for (int id = 0; id < std::ssize(schedule.steps); ++id) {
    const Group& group = schedule.steps[id].group;
    if (is_always_empty(group, hints)) continue;
    const auto [entry, is_new] = known.try_emplace(to_string(group), contests.size());
    if (is_new) {
      Contest& contest = contests.emplace_back(Contest{.group = &group, .text = entry->first, .timings = timings});
      for (Tactic& tactic : backend.tactics(group, hints)) contest.candidates.push_back({std::move(tactic)});
    }
    contests[entry->second].steps.push_back(id);
  }
  share_out(contests, hints);
  return contests;
}

// Takes groups from lists of tactics to one kernel each.
class Tuner {
 public:
  Tuner(std::vector<Contest> contests, const Schedule& schedule, Backend& backend, Sizes hints,
        const PlanOptions& options)
      : schedule_(schedule), backend_(backend), hints_(hints), options_(options), contests_(std::move(contests)) {}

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
        if (contest.is_worth_building(contest.candidates[id].tactic)) entrants.push_back({&contest, id});
      }
      if (jobs == 0) entrants.push_back({&contest, kWithoutTrials});
    }
    build_all(entrants);

    for (const Contest& contest : contests_) {
      if (contest.winner < 0) contest.require_reference(schedule_);
    }
  }

  void run_open_contests() {
    const auto total = static_cast<int>(std::ranges::count(contests_, -1, &Contest::winner));
    if (total == 0) return;
    // A device's compiler leaves tens of megabytes in the heap of each thread that ran it.
    if (backend_.is_asynchronous()) release_free_memory();
    const std::unique_ptr<Queue> queue = backend_.make_queue();
    int done = 0;
    for (Contest& contest : contests_) {
      if (contest.winner >= 0) continue;
      if (options_.progress) options_.progress("tuning kernels", done++, total);
      ConstantPool constants(backend_, /*borrow=*/false, options_.shared_constants);
      run_trials(contest, schedule_, backend_, *queue, hints_, constants);
    }
  }

  Choices finish() const {
    Choices choices;
    for (const Contest& contest : contests_) {
      const Candidate& winner = contest.candidates[contest.winner];
      choices[hash_text(contest.text)] = winner.tactic.name;
      if (contest.tuned && options_.write_cache) {
        const auto nanoseconds = static_cast<int64_t>(winner.seconds * 1e9);
        write_cache(kTuningSection, cache_key(contest, backend_, hints_, options_),
                    fmt::format("{} {}", nanoseconds, winner.tactic.name));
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

  // Sets the winner where the options or the cache name one.
  void recall(Contest& contest) const {
    std::string name;
    int64_t nanoseconds = 0;
    if (const auto choice = options_.choices.find(hash_text(contest.text)); choice != options_.choices.end()) {
      name = choice->second;
    } else if (options_.read_cache && needs_trials(contest)) {
      std::istringstream entry(read_cache(kTuningSection, cache_key(contest, backend_, hints_, options_)).value_or(""));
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
    return contest.build(candidate, hints_, options_.workspace_limit);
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
    build_in_parallel(jobs.size(), options_, [&](size_t task) {
      const auto [contest, candidate] = jobs[task];
      if (candidate == kWithoutTrials) {
        build_likeliest(*contest);
      } else {
        build_one(*contest, contest->candidates[candidate]);
      }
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

  const CacheScope cache(tuning_cache(options));
  std::vector<Contest> contests = list_contests(schedule_, backend, hints, options.timings);
  SizeTuner size_tuner(contests, schedule_, backend, hints, options);
  Tuner tuner(std::move(contests), schedule_, backend, hints, options);
  end_phase("listing tactics");
  tuner.build();
  size_tuner.build();
  end_phase("building");
  tuner.run_open_contests();
  size_tuner.run_open_contests();
  end_phase("trials");

  for (const Contest& contest : tuner.contests()) contest.assign(contest.winner, steps_);
  size_tuner.assign(steps_);
  ConstantPool pool(backend, options.borrow_constants, options.shared_constants);
  pool.place(schedule_, steps_);
  end_phase("uploading");

  if (options.tuning == Tuning::Whole && backend.is_asynchronous()) {
    size_tuner.refine(tuner.contests(), steps_, pool);
    size_tuner.assign(steps_);
    // Only the packings that won may stay.
    if (size_tuner.tuned() || std::ranges::any_of(tuner.contests(), &Contest::tuned))
      pool = ConstantPool(backend, options.borrow_constants, options.shared_constants);
    pool.place(schedule_, steps_);
    end_phase("refining");
  }

  choices_ = tuner.finish();
  size_tuner.finish(choices_);
  pool.publish();
  constants_ = pool.allocations();
  constant_bytes_ = pool.bytes();
  for (Buffer& buffer : schedule_.buffers) buffer.constant.data = nullptr;
  log(LogLevel::Debug, fmt::format("planned {} steps of {} kinds on {}{}", steps_.size(),
                                   tuner.contests().size() + size_tuner.size(), backend.name(), phases));
}

std::vector<const Plan*> Plan::branches() const {
  std::vector<const Plan*> all = {this};
  for (const Plan& other : alternatives_) all.push_back(&other);
  return all;
}

}  // namespace cupola
