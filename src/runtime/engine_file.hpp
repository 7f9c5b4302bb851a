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

// All that an engine is made from. It names no device, so it serves any backend.
struct Blueprint {
  Graph graph;  // before any pass
  FuseOptions precision;
  std::string metadata;
  std::map<std::string, TunedPlan> plans;  // by Backend::fingerprint
};

void write_engine_file(const Blueprint& blueprint, const std::function<void(std::string_view)>& write);
// The weights stay in `file`, which must be 64-byte aligned. `name` is for messages.
Blueprint read_engine_file(const MappedFile& file, std::string_view name);

// Throws where a file that the graph's weights are mapped from has been overwritten since.
void require_weights_unchanged(const Graph& graph);

}  // namespace cupola
