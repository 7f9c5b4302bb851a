// The sizes at which a dynamic group is tuned, and how near a call is to each.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "fuse/schedule.hpp"
#include "plan/options.hpp"

namespace cupola {

// The dynamic sizes that decide a group's speed: the rows of a product, or the batch and length of attention.
Shape extents_of(const Group& group);

// How far apart two lists of extents are, in doublings.
double distance(std::span<const int64_t> a, std::span<const int64_t> b);
// How badly a kernel that was chosen for `tuned` may suit a call. It is never slower on less work, whereas a little
// more can take a whole further wave of blocks.
double misfit(std::span<const int64_t> tuned, std::span<const int64_t> called);

struct TuningPoint {
  std::vector<int64_t> sizes;    // of the symbols
  std::vector<int64_t> extents;  // of the group
  bool asked = false;            // it is the hints or a profile
};

// The sizes that calls may have. All arguments must outlive it.
class SizeSpace {
 public:
  SizeSpace(const Schedule& schedule, std::vector<const Group*> groups, Sizes hints, const PlanOptions& options)
      : schedule_(schedule), groups_(std::move(groups)), hints_(hints), options_(options) {}

  bool allows(Sizes sizes) const;
  // Counts stay at their hints, so a group that uses one can be tried there alone.
  bool uses_a_count(const Group& group) const;
  // The hints, the profiles, and then up to `more` points, each as far as can be from those before it.
  std::vector<TuningPoint> points_for(const Group& group, size_t more);

 private:
  struct Sample {
    std::vector<int64_t> sizes;
    bool is_round;
  };

  bool uses_a_count(const Expr& size) const;
  std::vector<std::vector<int64_t>> profiles() const;
  std::vector<Sample> draw_samples() const;

  const Schedule& schedule_;
  std::vector<const Group*> groups_;
  Sizes hints_;
  const PlanOptions& options_;
  std::optional<std::vector<Sample>> samples_;
};

}  // namespace cupola
