// How a plan chooses its tactics.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.hpp"

namespace cupola {

// From hash_text(to_string(group)) to a tactic's name. They hold for one Backend::fingerprint.
using Choices = std::map<std::string, std::string>;

enum class Tuning : uint8_t {
  None,    // take each group's likeliest tactic
  Groups,  // check and time each group's tactics alone
  Whole,   // then, on an asynchronous backend, try the best few in the whole plan
};

class ConstantStore;

struct PlanOptions {
  // A group that is named here builds only that tactic. If that no longer applies, the group is tuned as any other.
  Choices choices;
  Tuning tuning = Tuning::Whole;
  // The sizes that calls may have. Where they are given, dynamic groups are tuned across them, not at the hints alone.
  std::vector<Symbol> symbols = {};
  std::vector<Guard> guards = {};
  int timings = 1;         // of each tactic, whose mean decides
  bool read_cache = true;  // of kernels and tuning results, on disk
  bool write_cache = true;
  // Where these are empty, the environment decides. Tuning results follow the first unless the second is given.
  std::string cache_directory = {}, tuning_directory = {};
  std::optional<uint64_t> cache_limit = {};
  ConstantStore* shared_constants = nullptr;  // with the model's other methods
  size_t workspace_limit = 0;  // a kernel that needs more at the hints wins only where no other works; 0 is no limit
  // Where the backend uses host memory, its kernels read unpacked constants where they lie. The plan keeps them alive.
  bool borrow_constants = false;
  // May be called from any thread, but by one at a time. An exception from it stops the build.
  std::function<void(std::string_view phase, int done, int total)> progress;
};

}  // namespace cupola
