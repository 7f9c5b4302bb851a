#include "plan/size_contest.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <set>
#include <sstream>

#include "ir/error.hpp"
#include "plan/sized_kernel.hpp"

namespace cupola {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
// How many kernels are built for the points that nobody asked for: some, and more for each step that has the group.
constexpr size_t kLeastBuilds = 6, kBuildsPerStep = 5, kMostBuilds = 66;
constexpr size_t kEntrants = 12;
// One doubling away counts as this many places in a ranking.
constexpr double kPlacesPerDoubling = 4;
// A library's first call at each size is slow, so it is seldom tried beyond its first choice.
constexpr int kPlacesPerLibraryRank = 6;
constexpr int kRanksForAProfile = 8;
// A second copy of the weights must save this much at some point.
constexpr double kGainForACopy = 1.2;
constexpr double kAskedWeight = 4, kWorstSlowdown = 4;

double cost_of(const Candidate& candidate) {
  if (!candidate.kernel || candidate.tactic.reference_only) return kNever;
  return std::max(candidate.weighed_seconds(), 1e-12);
}

// The best candidate that wants one of these packings, or the reference.
int best_of(const Contest& contest, const std::set<std::string>& packings) {
  int best = 0;
  double least = kNever;
  for (int id = 0; id < std::ssize(contest.candidates); ++id) {
    const Candidate& candidate = contest.candidates[id];
    if (cost_of(candidate) >= least || !packings.contains(packings_of(*candidate.kernel, *contest.group))) continue;
    best = id;
    least = cost_of(candidate);
  }
  return best;
}

size_t constant_bytes(const Group& group) {
  size_t bytes = 0;
  for (const Slot& slot : group.slots) bytes += slot.constant ? slot.count.constant() * size_of(slot.dtype) : 0;
  return bytes;
}

}  // namespace

SizeContest::Round& SizeContest::round_for(Sizes sizes) {
  const std::vector<int64_t> called = evaluate(extents_of(*pool_.group), sizes);
  return *std::ranges::min_element(rounds_, {},
                                   [&](const Round& round) { return misfit(round.point.extents, called); });
}

size_t SizeContest::add(Tactic tactic, Sizes origin) {
  const auto name_of = [](const Candidate& candidate) -> const std::string& { return candidate.tactic.name; };
  const size_t place = std::ranges::find(pool_.candidates, tactic.name, name_of) - pool_.candidates.begin();
  if (place < pool_.candidates.size()) return place;
  pool_.candidates.push_back({std::move(tactic)});
  origins_.emplace_back(origin.begin(), origin.end());
  return place;
}

// A line holds the winner's time in nanoseconds, the point's sizes, those that the winner was offered for, and its
// name.
std::string SizeContest::table() const {
  std::string text;
  for (const Round& round : rounds_) {
    const Candidate& winner = round.contest.candidates[round.contest.winner];
    text += fmt::format("{:.0f} {} {} {}\n", winner.seconds * 1e9, fmt::join(round.point.sizes, " "),
                        fmt::join(origins_[round.entrants[round.contest.winner]], " "), winner.tactic.name);
  }
  return text;
}

bool SizeContest::recall(const std::string& table, const SizeSpace& space, Backend& backend, Sizes hints) {
  origins_.resize(pool_.candidates.size(), {hints.begin(), hints.end()});
  std::vector<Round> rounds;
  std::map<std::vector<int64_t>, std::vector<Tactic>> offers;
  std::istringstream lines(table);
  for (int64_t nanoseconds = 0; lines >> nanoseconds;) {
    std::vector<int64_t> sizes(hints.size()), origin(hints.size());
    for (int64_t& size : sizes) lines >> size;
    for (int64_t& size : origin) lines >> size;
    std::string name;
    if (!std::getline(lines >> std::ws, name) || !space.allows(sizes) || !space.allows(origin)) return false;
    if (!offers.contains(origin)) offers[origin] = backend.tactics(*pool_.group, origin);
    const auto tactic = std::ranges::find(offers[origin], name, &Tactic::name);
    if (tactic == offers[origin].end()) return false;
    const Candidate winner{.seconds = static_cast<double>(nanoseconds) / 1e9};
    rounds.push_back({{sizes, evaluate(extents_of(*pool_.group), sizes)},
                      {pool_.group, {}, pool_.steps, {winner}, 0},
                      {add(*tactic, origin)}});
  }
  rounds_ = std::move(rounds);
  is_recalled_ = !rounds_.empty();
  return is_recalled_;
}

bool SizeContest::confirm_recalled() {
  for (Round& round : rounds_) {
    Candidate& winner = round.contest.candidates[0];
    const Candidate& built = pool_.candidates[round.entrants[0]];
    winner.tactic = built.tactic;
    winner.kernel = built.kernel;
    is_recalled_ = is_recalled_ && built.kernel;
  }
  if (!is_recalled_) rounds_.clear();
  return is_recalled_;
}

bool SizeContest::enter(std::vector<TuningPoint> points, Backend& backend) {
  origins_.resize(pool_.candidates.size(), points[0].sizes);
  bool varies = false;
  for (TuningPoint& point : points) {
    Round& round = rounds_.emplace_back(Round{std::move(point), {pool_.group, {}, pool_.steps, {}, -1, pool_.timings}});
    for (Tactic& tactic : backend.tactics(*pool_.group, round.point.sizes)) {
      if (tactic.reference_only) continue;
      const int rank = tactic.rank * (tactic.prepares_each_size ? kPlacesPerLibraryRank : 1);
      // The optimal sizes get the same care as a static engine, and the others that were asked for nearly so.
      const bool is_wanted = pool_.is_worth_building(tactic) &&
                             (rounds_.size() == 1 || !tactic.long_shot || tactic.rank < kRanksForAProfile);
      const size_t place = add(std::move(tactic), round.point.sizes);
      round.standing[place] = rank;
      if (round.point.asked && is_wanted) round.entrants.push_back(place);
      varies = varies || !rounds_[0].standing.contains(place);
    }
  }
  return varies;
}

std::vector<size_t> SizeContest::entrants() const {
  std::set<size_t> chosen;
  if (!is_recalled_) chosen.insert(0);
  std::multimap<int, size_t> by_rank;
  for (const Round& round : rounds_) {
    chosen.insert(round.entrants.begin(), round.entrants.end());
    for (const auto& [place, rank] : round.standing) by_rank.emplace(rank, place);
  }
  const size_t most = chosen.size() + std::min(kLeastBuilds + kBuildsPerStep * pool_.steps.size(), kMostBuilds);
  for (auto next = by_rank.begin(); next != by_rank.end() && chosen.size() < most; ++next) chosen.insert(next->second);
  return {chosen.begin(), chosen.end()};
}

std::vector<size_t> SizeContest::entrants_for(const Round& round, size_t workspace_limit) const {
  std::vector<double> promise(pool_.candidates.size(), kNever);
  for (const Round& other : rounds_) {
    const double away = kPlacesPerDoubling * distance(round.point.extents, other.point.extents);
    for (const auto& [place, rank] : other.standing) promise[place] = std::min(promise[place], rank + away);
  }
  std::multimap<double, size_t> ranked;
  for (size_t place = 1; place < promise.size(); ++place) {
    const Candidate& candidate = pool_.candidates[place];
    if (candidate.kernel && !candidate.tactic.reference_only) ranked.emplace(promise[place], place);
  }
  // Each packing has an entrant, since any may become the only one.
  std::vector<size_t> entrants = {0};
  std::set<std::string> packings;
  for (const auto& [ignored, place] : ranked) {
    const Kernel& kernel = *pool_.candidates[place].kernel;
    const bool is_first_of_packing = packings.insert(packings_of(kernel, *pool_.group)).second;
    if (entrants.size() > kEntrants && !is_first_of_packing && std::ranges::count(round.entrants, place) == 0) continue;
    if (workspace_limit == 0 || kernel.workspace_bytes(round.point.sizes) <= workspace_limit) entrants.push_back(place);
  }
  return entrants;
}

void SizeContest::run_round(Round& round, const Schedule& schedule, Backend& backend, Queue& queue,
                            ConstantPool& constants, size_t workspace_limit) {
  round.entrants = entrants_for(round, workspace_limit);
  Contest& contest = round.contest;
  for (const size_t place : round.entrants) contest.candidates.push_back(pool_.candidates[place]);
  try {
    run_trials(contest, schedule, backend, queue, round.point.sizes, constants);
  } catch (const Error& error) {
    // The far end of a range need not fit in memory.
    if (error.kind() != ErrorKind::OutOfMemory || &round == rounds_.data()) throw;
    contest.tuned = false;
  }
  if (!contest.tuned) return;

  std::multimap<double, size_t> by_time;
  for (size_t id = 0; id < round.entrants.size(); ++id) {
    const Candidate& tried = contest.candidates[id];
    Candidate& pooled = pool_.candidates[round.entrants[id]];
    // What fails at one size is trusted at none.
    pooled.kernel = tried.kernel;
    pooled.checked = tried.checked;
    by_time.emplace(cost_of(tried), round.entrants[id]);
  }
  int rank = 0;
  for (const auto& [seconds, place] : by_time) round.standing[place] = rank++;
}

void SizeContest::choose_winners(size_t& spare_bytes) {
  const auto drop_rounds = [&](bool (*is_useless)(const Contest&)) {
    rounds_.erase(std::ranges::remove_if(rounds_.begin() + 1, rounds_.end(), is_useless, &Round::contest).begin(),
                  rounds_.end());
  };
  drop_rounds([](const Contest& contest) { return !contest.tuned; });
  std::set<std::string> all, kept;
  for (Round& round : rounds_) {
    for (size_t id = 0; id < round.entrants.size(); ++id) {
      Candidate& candidate = round.contest.candidates[id];
      candidate.kernel = pool_.candidates[round.entrants[id]].kernel;
      if (!round.contest.tuned && id > 0) candidate.kernel = nullptr;
      if (cost_of(candidate) < kNever) all.insert(packings_of(*candidate.kernel, *pool_.group));
    }
  }
  const auto slowdown = [](const Round& round, const std::set<std::string>& with, const std::set<std::string>& best) {
    const auto cost = [&](const auto& packings) {
      return cost_of(round.contest.candidates[best_of(round.contest, packings)]);
    };
    return cost(best) == kNever ? 1 : std::min(cost(with) / cost(best), kWorstSlowdown);
  };
  const size_t copy_bytes = constant_bytes(*pool_.group) * pool_.steps.size();
  while (kept.size() < all.size() && (kept.empty() || copy_bytes <= spare_bytes)) {
    std::map<double, std::set<std::string>> by_loss;
    for (const std::string& packing : all) {
      std::set<std::string> more = kept;
      more.insert(packing);
      double loss = 0, gain = 0;
      for (const Round& round : rounds_) {
        loss += (round.point.asked ? kAskedWeight : 1) * slowdown(round, more, all);
        gain = std::max(gain, slowdown(round, kept, more));
      }
      if (kept.empty() || gain >= kGainForACopy) by_loss.emplace(loss, std::move(more));
    }
    if (by_loss.empty()) break;
    if (!kept.empty()) spare_bytes -= copy_bytes;
    kept = by_loss.begin()->second;
  }

  for (Round& round : rounds_) {
    Contest& contest = round.contest;
    contest.winner = best_of(contest, kept);
    // What is left may still win in the whole plan.
    for (Candidate& candidate : contest.candidates) {
      if (!candidate.kernel || &candidate == &contest.candidates[contest.winner]) continue;
      if (candidate.tactic.prepares_each_size || !kept.contains(packings_of(*candidate.kernel, *pool_.group))) {
        candidate.kernel = nullptr;
        candidate.failure = fmt::format("{:.2f}, left out", candidate.seconds * 1e6);
      }
    }
  }
  // Any neighbour's winner is better than the reference.
  drop_rounds([](const Contest& contest) { return cost_of(contest.candidates[contest.winner]) == kNever; });
}

PlannedStep SizeContest::planned() const {
  std::vector<SizedKernel::Part> parts;
  for (const Round& round : rounds_) {
    const Candidate& winner = round.contest.candidates[round.contest.winner];
    parts.push_back({round.point.extents, winner.tactic.name, winner.kernel});
  }
  const Candidate& at_hints = rounds_[0].contest.candidates[rounds_[0].contest.winner];
  return {std::make_shared<SizedKernel>(*pool_.group, std::move(parts)), at_hints.tactic.name, at_hints.seconds};
}

}  // namespace cupola
