// The choice of a tactic for each of several sizes of one dynamic group.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "plan/contest.hpp"
#include "plan/tuning_points.hpp"

namespace cupola {

// The points share one pool of kernels. Each point tries those that the backend offers for it, and those that are
// offered for, or did well at, the points near it.
class SizeContest {
 public:
  struct Round {
    TuningPoint point;
    Contest contest;                 // of its entrants, after the reference
    std::vector<size_t> entrants;    // for each of those, its place in the pool
    std::map<size_t, int> standing;  // by place in the pool: the tactic's rank here, or its place once it is timed
    bool refined = false;
  };

  // `at_hints` has the tactics for the hints, none of them built.
  explicit SizeContest(Contest at_hints) : pool_(std::move(at_hints)) {}
  Contest& pool() { return pool_; }
  const Contest& pool() const { return pool_; }
  std::span<Round> rounds() { return rounds_; }
  Round& round_for(Sizes sizes);

  // Takes the winners from an earlier `table`, and gives those to build. False where it does not fit this group.
  bool recall(const std::string& table, const SizeSpace& space, Backend& backend, Sizes hints);
  // Whether what was recalled has been built. If not, it is forgotten.
  bool confirm_recalled();
  // Lists each point's tactics. False where they are those of the hints everywhere, so that one contest will do.
  bool enter(std::vector<TuningPoint> points, Backend& backend);
  // The places in the pool that are worth building.
  std::vector<size_t> entrants() const;
  Sizes origin_of(size_t entrant) const { return origins_[entrant]; }

  void run_round(Round& round, const Schedule& schedule, Backend& backend, Queue& queue, ConstantPool& constants,
                 size_t workspace_limit);
  // Sets the winners. They share one packing of the weights, unless another gains much and `spare_bytes` has room.
  void choose_winners(size_t& spare_bytes);

  bool is_recalled() const { return is_recalled_; }
  std::string table() const;
  // One kernel that stands for all the winners, with the name and time of the winner at the hints.
  PlannedStep planned() const;

 private:
  size_t add(Tactic tactic, Sizes origin);
  std::vector<size_t> entrants_for(const Round& round, size_t workspace_limit) const;

  Contest pool_;
  std::vector<std::vector<int64_t>> origins_;  // for each in the pool, the sizes for which it was first offered
  std::vector<Round> rounds_;                  // that of the hints first
  bool is_recalled_ = false;
};

}  // namespace cupola
