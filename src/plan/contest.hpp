// The choice of a tactic for one distinct group, and the stages that make it.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plan/constants.hpp"
#include "plan/plan.hpp"

namespace cupola {

constexpr std::string_view kTuningSection = "tuning";  // of the cache

struct Candidate {
  Tactic tactic;
  std::shared_ptr<const Kernel> kernel;  // null until it is built, and once it is dropped
  std::string failure;                   // why it was dropped
  double build_seconds = 0;
  double seconds = 0;    // of one run alone; 0 where it was not timed
  bool checked = false;  // it has given the right result, at some size

  // Its time as it counts in a choice. A library must win by a margin: its first call at each size is slow, and a trial
  // finds the weights in cache, which flatters a kernel that does not fetch them ahead.
  double weighed_seconds() const { return seconds * (tactic.prepares_each_size ? 1.1 : 1); }
};

struct Contest {
  const Group* group;
  std::string text;        // to_string(*group)
  std::vector<int> steps;  // those of the schedule that have this group
  std::vector<Candidate> candidates;
  int winner = -1;
  int timings = 1;     // of each candidate, whose mean counts
  bool tuned = false;  // its candidates were checked and timed just now
  double share = 0;    // of the whole plan's time, as estimated by share_out

  bool is_worth_building(const Tactic& tactic) const;
  // Whether the candidate has a kernel now. `sizes` are those that its tactic was offered for.
  bool build(Candidate& candidate, Sizes sizes, size_t workspace_limit) const;
  // Throws unless the first candidate was built.
  void require_reference(const Schedule& schedule) const;
  // Makes the steps run this candidate. Their constants must then be placed again.
  void assign(int candidate, std::span<PlannedStep> planned) const;
  // Takes a candidate out, and tells the user unless it merely does not apply.
  void drop(Candidate& candidate, const std::exception& error) const;
};

// Gives each contest its estimated share of a run's time.
void share_out(std::span<Contest> contests, Sizes hints);
// It names the tactics too, so that a new one gets its chance.
std::string cache_key(const Contest& contest, const Backend& backend, Sizes hints, const PlanOptions& options);
// One line for the log.
std::string summary_of(const Contest& contest);
void build_in_parallel(size_t jobs, const PlanOptions& options, const std::function<void(size_t job)>& build);

// False where runs on made-up data say nothing of whether a kernel is right.
bool can_be_checked(const Group& group, Sizes hints);

// Checks each built candidate against the first, times those that are right, and sets the winner. One that
// has been checked at another size is checked again only if it may win.
void run_trials(Contest& contest, const Schedule& schedule, Backend& backend, Queue& queue, Sizes hints,
                ConstantPool& constants);

// A kernel's time depends on its neighbours and on what is in cache. So this tries each tuned contest's runners-up in
// the whole plan, and keeps those that make it faster. `steps` holds the winners, before and after.
void refine_in_place(std::span<Contest* const> contests, const Schedule& schedule, std::span<PlannedStep> steps,
                     ConstantPool& constants, Backend& backend, Sizes hints, double budget_seconds);

}  // namespace cupola
