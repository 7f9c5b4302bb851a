// Tunes a schedule's dynamic groups across the sizes that calls may have.
#pragma once

#include <span>
#include <vector>

#include "plan/size_contest.hpp"

namespace cupola {

// What it is made from must outlive it.
class SizeTuner {
 public:
  // Takes the groups whose best tactic may depend on their size out of `contests`.
  SizeTuner(std::vector<Contest>& contests, const Schedule& schedule, Backend& backend, Sizes hints,
            const PlanOptions& options);

  size_t size() const { return contests_.size(); }
  bool tuned() const;  // some were timed just now
  void build();
  void run_open_contests();
  // Tries runners-up in the whole plan: at the hints, together with those of `others`, and then at other sizes.
  void refine(std::span<Contest> others, std::span<PlannedStep> steps, ConstantPool& constants);
  // Gives the steps their kernels. Their constants must then be placed again.
  void assign(std::span<PlannedStep> steps) const;
  void finish(Choices& choices);

 private:
  bool is_eligible(const Contest& contest) const;
  std::string known_table(const Contest& contest) const;
  std::string guards_text() const;
  std::string key_in_choices(const Contest& contest) const;
  std::string key_in_cache(const Contest& contest) const;
  void build_entrants(bool recalled);
  // Makes the steps run the winners for these sizes, and adds the contests that were held at exactly these.
  void take_rounds(Sizes sizes, std::span<PlannedStep> steps, std::vector<Contest*>& contests);

  struct Entry {
    SizeContest contest;
    std::string cache_key;
  };

  const Schedule& schedule_;
  Backend& backend_;
  Sizes hints_;
  const PlanOptions& options_;
  SizeSpace space_;
  std::vector<Entry> contests_;
};

}  // namespace cupola
