#include "plan/arena.hpp"

#include <algorithm>
#include <numeric>
#include <optional>

namespace cupola {
namespace {

// How many steps back an address is still likely to be in cache.
constexpr int kRecentSteps = 4;

struct Extent {
  size_t begin, end;
  auto operator<=>(const Extent&) const = default;
};

using ExtentsByStep = std::vector<std::vector<Extent>>;

// What is alive when the block is born, and what is born during its life. So each extent is met once.
std::vector<Extent> taken_during(const ExtentsByStep& alive, const ExtentsByStep& born, const Lifetime& block) {
  std::vector<Extent> taken = alive[block.first];
  for (int step = block.first + 1; step <= block.last; ++step) {
    taken.insert(taken.end(), born[step].begin(), born[step].end());
  }
  std::ranges::sort(taken);
  return taken;
}

// Writing over what has just died finds it in cache, and saves writing the dead bytes back to memory.
std::optional<size_t> recent_place(const ExtentsByStep& alive, std::span<const Extent> taken, int first, size_t bytes) {
  for (int step = first - 1; step >= std::max(0, first - kRecentSteps); --step) {
    for (const Extent& old : alive[step]) {
      const Extent wanted{old.begin, old.begin + bytes};
      const auto overlaps = [&](const Extent& other) { return other.begin < wanted.end && wanted.begin < other.end; };
      if (wanted.end > old.end || std::ranges::binary_search(taken, old)) continue;
      if (std::ranges::none_of(taken, overlaps)) return wanted.begin;
    }
  }
  return std::nullopt;
}

size_t lowest_place(std::span<const Extent> taken, size_t bytes) {
  size_t place = 0;
  for (const Extent& other : taken) {
    if (place + bytes <= other.begin) break;
    place = std::max(place, other.end);
  }
  return place;
}

}  // namespace

ArenaLayout lay_out_arena(std::span<const Lifetime> blocks) {
  // The largest go first, and the small ones fill the gaps that they leave.
  std::vector<size_t> order(blocks.size());
  std::iota(order.begin(), order.end(), size_t{0});
  std::ranges::stable_sort(order, [&](size_t a, size_t b) {
    return blocks[a].bytes != blocks[b].bytes ? blocks[a].bytes > blocks[b].bytes : blocks[a].first < blocks[b].first;
  });

  int steps = 0;
  for (const Lifetime& block : blocks) steps = std::max(steps, block.last + 1);
  ExtentsByStep alive(steps), born(steps);

  ArenaLayout layout{std::vector<size_t>(blocks.size())};
  for (const size_t id : order) {
    const Lifetime& block = blocks[id];
    const size_t bytes = align_for_device(block.bytes);
    if (bytes == 0) continue;
    const std::vector<Extent> taken = taken_during(alive, born, block);
    const size_t offset = recent_place(alive, taken, block.first, bytes).value_or(lowest_place(taken, bytes));
    layout.offsets[id] = offset;
    layout.bytes = std::max(layout.bytes, offset + bytes);
    born[block.first].push_back({offset, offset + bytes});
    for (int step = block.first; step <= block.last; ++step) alive[step].push_back({offset, offset + bytes});
  }
  return layout;
}

}  // namespace cupola
