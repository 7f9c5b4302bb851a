#include "plan/size_tuner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "ir/error.hpp"
#include "platform/cache.hpp"
#include "platform/log.hpp"
#include "platform/stopwatch.hpp"

namespace cupola {
namespace {

// Beside the hints and the profiles. A group with several extents gets twice as many.
constexpr size_t kFewestPoints = 6, kPointsPerStep = 2, kMostPoints = 19;
// For second copies of weights in other packings, in the whole plan.
constexpr size_t kSpareBytes = size_t{256} << 20;
constexpr double kRefiningSecondsAtHints = 2, kRefiningSeconds = 3, kRefiningSecondsPerPoint = 0.4;
// Kernels that run for longer than this hardly feel their neighbours.
constexpr double kLongKernelSeconds = 60e-6;

std::vector<const Group*> groups_of(const std::vector<Contest>& contests) {
  std::vector<const Group*> groups;
  groups.reserve(contests.size());
  for (const Contest& contest : contests) groups.push_back(contest.group);
  return groups;
}

double seconds_of(const Contest& contest) { return contest.candidates[contest.winner].seconds; }

}  // namespace

SizeTuner::SizeTuner(std::vector<Contest>& contests, const Schedule& schedule, Backend& backend, Sizes hints,
                     const PlanOptions& options)
    : schedule_(schedule),
      backend_(backend),
      hints_(hints),
      options_(options),
      space_(schedule, groups_of(contests), hints, options) {
  for (Contest& contest : std::exchange(contests, {})) {
    if (!is_eligible(contest)) {
      contests.push_back(std::move(contest));
      continue;
    }
    Entry& entry = contests_.emplace_back(Entry{SizeContest(contest), key_in_cache(contest)});
    entry.contest.recall(known_table(contest), space_, backend, hints);
  }
  build_entrants(/*recalled=*/true);

  for (Entry& entry : std::exchange(contests_, {})) {
    Contest& pool = entry.contest.pool();
    const size_t points = std::min(kFewestPoints + kPointsPerStep * pool.steps.size(), kMostPoints) *
                          std::min<size_t>(extents_of(*pool.group).size(), 2);
    if (entry.contest.confirm_recalled() ||
        (options.tuning != Tuning::None && entry.contest.enter(space_.points_for(*pool.group, points), backend))) {
      contests_.push_back(std::move(entry));
    } else {
      contests.push_back(std::move(pool));
    }
  }
}

// A CPU's kernels adapt to their sizes by themselves. A file that names one winner for a group is left at that.
bool SizeTuner::is_eligible(const Contest& contest) const {
  const Choices& choices = options_.choices;
  return backend_.is_asynchronous() && !hints_.empty() && options_.symbols.size() == hints_.size() &&
         !contest.candidates.empty() && !extents_of(*contest.group).empty() && !space_.uses_a_count(*contest.group) &&
         can_be_checked(*contest.group, hints_) && !choices.contains(hash_text(contest.text));
}

std::string SizeTuner::guards_text() const {
  std::string text;
  for (const Guard& guard : options_.guards) text += "\n" + to_string(guard.must_be_zero);
  return text;
}

std::string SizeTuner::key_in_choices(const Contest& contest) const {
  return hash_text(contest.text + guards_text()) + " by size";
}

std::string SizeTuner::key_in_cache(const Contest& contest) const {
  std::string key = cache_key(contest, backend_, hints_, options_);
  for (const Symbol& symbol : options_.symbols) {
    key += fmt::format("\nsizes {} to {}, at {}", symbol.min, symbol.max, fmt::join(symbol.profiles, " "));
  }
  return key + guards_text();
}

std::string SizeTuner::known_table(const Contest& contest) const {
  if (const auto choice = options_.choices.find(key_in_choices(contest)); choice != options_.choices.end()) {
    return choice->second;
  }
  if (!options_.read_cache || options_.tuning == Tuning::None) return "";
  return read_cache(kTuningSection, key_in_cache(contest)).value_or("");
}

bool SizeTuner::tuned() const {
  return std::ranges::any_of(contests_, [](const Entry& entry) { return !entry.contest.is_recalled(); });
}

void SizeTuner::build_entrants(bool recalled) {
  std::vector<std::pair<SizeContest*, size_t>> jobs;
  for (Entry& entry : contests_) {
    if (entry.contest.is_recalled() != recalled) continue;
    for (const size_t place : entry.contest.entrants()) jobs.emplace_back(&entry.contest, place);
  }
  build_in_parallel(jobs.size(), options_, [&](size_t job) {
    const auto [contest, place] = jobs[job];
    contest->pool().build(contest->pool().candidates[place], contest->origin_of(place), options_.workspace_limit);
  });
}

void SizeTuner::build() {
  build_entrants(/*recalled=*/false);
  for (Entry& entry : contests_) {
    if (!entry.contest.is_recalled()) entry.contest.pool().require_reference(schedule_);
  }
}

void SizeTuner::run_open_contests() {
  int done = 0, total = 0;
  for (Entry& entry : contests_) total += entry.contest.is_recalled() ? 0 : std::ssize(entry.contest.rounds());
  if (total == 0) return;
  const std::unique_ptr<Queue> queue = backend_.make_queue();
  size_t spare_bytes = kSpareBytes;
  for (auto& [contest, key] : contests_) {
    if (contest.is_recalled()) continue;
    ConstantPool constants(backend_, /*borrow=*/false, options_.shared_constants);
    for (SizeContest::Round& round : contest.rounds()) {
      if (options_.progress) options_.progress("tuning for other sizes", done++, total);
      contest.run_round(round, schedule_, backend_, *queue, constants, options_.workspace_limit);
    }
    contest.choose_winners(spare_bytes);
  }
}

void SizeTuner::take_rounds(Sizes sizes, std::span<PlannedStep> steps, std::vector<Contest*>& contests) {
  for (auto& [contest, key] : contests_) {
    SizeContest::Round& round = contest.round_for(sizes);
    round.contest.assign(round.contest.winner, steps);
    if (round.refined || round.point.extents != evaluate(extents_of(*contest.pool().group), sizes)) continue;
    round.refined = true;
    contests.push_back(&round.contest);
  }
}

void SizeTuner::refine(std::span<Contest> others, std::span<PlannedStep> steps, ConstantPool& constants) {
  std::vector<Contest*> at_hints;
  for (Contest& contest : others) at_hints.push_back(&contest);
  take_rounds(hints_, steps, at_hints);
  refine_in_place(at_hints, schedule_, steps, constants, backend_, hints_, kRefiningSecondsAtHints);
  if (!tuned() || !schedule_.counts.empty()) return;

  // The points of the group that takes longest, in their order, which is from coarse to fine.
  const auto weight = [](Entry& entry) {
    return seconds_of(entry.contest.rounds()[0].contest) * static_cast<double>(entry.contest.pool().steps.size());
  };
  const Stopwatch stopwatch;
  for (const SizeContest::Round& round : std::ranges::max_element(contests_, {}, weight)->contest.rounds()) {
    if (!round.point.asked &&
        (stopwatch.seconds() > kRefiningSeconds || seconds_of(round.contest) > kLongKernelSeconds))
      continue;
    std::vector<Contest*> contests;
    take_rounds(round.point.sizes, steps, contests);
    try {
      refine_in_place(contests, schedule_, steps, constants, backend_, round.point.sizes, kRefiningSecondsPerPoint);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::OutOfMemory) throw;
    }
  }
}

void SizeTuner::assign(std::span<PlannedStep> steps) const {
  for (const Entry& entry : contests_) {
    const PlannedStep planned = entry.contest.planned();
    for (const int step : entry.contest.pool().steps) steps[step] = planned;
  }
}

void SizeTuner::finish(Choices& choices) {
  for (auto& [contest, key] : contests_) {
    const std::string& table = choices[key_in_choices(contest.pool())] = contest.table();
    if (!contest.is_recalled() && options_.write_cache) write_cache(kTuningSection, key, table);
    if (!logs(LogLevel::Debug)) continue;
    for (const SizeContest::Round& round : contest.rounds()) {
      log(LogLevel::Debug, fmt::format("at {}: {}", fmt::join(round.point.extents, " x "), summary_of(round.contest)));
    }
  }
}

}  // namespace cupola
