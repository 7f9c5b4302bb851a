// The .cupola file. docs/engine-file.md specifies it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "fuse/schedule.hpp"
#include "plan/options.hpp"
#include "platform/files.hpp"
#include "runtime/backends.hpp"

namespace cupola {

// What tuning found on one device with one set of libraries.
struct TunedPlan {
  Choices choices;
  std::map<std::string, double> seconds;  // under the same keys, for the groups that were timed
  std::vector<KernelBinary> binaries;
};

struct NamedWeight {
  // The graph holds the tensor itself, has no use for it, or holds only what was computed from it.
  enum class Use : uint8_t { Held, Unused, Consumed };
  Use use = Use::Unused;
  Tensor tensor = {};  // where it is held. Tied weights have the same one
};

// All that an engine is made from. It names no device, so it serves any backend.
struct Blueprint {
  Graph graph;  // before any pass
  FuseOptions precision;
  std::string metadata;
  std::map<std::string, TunedPlan> plans;  // by Backend::fingerprint

  std::map<std::string, NamedWeight> weights = {};  // by the names of the state_dict
  std::string method = "forward";
  // Only in a file and on the way to a Model. They share this one's weights and state.
  std::vector<Blueprint> other_methods = {};
  std::string precision_report = {};  // JSON; empty where no precision was lowered
};

void write_engine_file(const Blueprint& blueprint, const std::function<void(std::string_view)>& write);
// A failure leaves the old file whole.
void save_engine_file(const Blueprint& blueprint, const std::filesystem::path& path);
// The weights stay in `file`, which must be 64-byte aligned. `name` is for messages.
Blueprint read_engine_file(const MappedFile& file, std::string_view name);

// Throws where a file that the graph's weights are mapped from has been overwritten since.
void require_weights_unchanged(const Graph& graph);

}  // namespace cupola
