// Reductions that are too few to keep a device busy, as loop nests that do.
#pragma once

#include <optional>
#include <vector>

#include "fuse/group.hpp"

namespace cupola {

struct Chunking {
  int64_t length;
  // The last inner axis is not cut, and each position on it has chunks of its own. That suits a short axis that lies
  // beside an outer one in memory, as a group's channels do.
  bool keeps_last_axis = false;
  // Each position on that axis also gets a copy of the results, so that the last nest can join it with the outer one.
  bool repeats_results = false;
};

constexpr int64_t kWidestGroup = 128;
// Whether the last inner axis is such a one, of at most that length.
bool reduces_channel_groups(const Program& program);

// A group without a core as nests that reduce each chunk, combine the chunks, and then do whatever is left at each
// position. All have the same slots, with extra ones after the group's. It fails where an inner axis may be empty, or a
// reduction waits for another, unless as a variance does.
std::optional<std::vector<Group>> split_reductions(const Group& group, const Chunking& chunking);

}  // namespace cupola
