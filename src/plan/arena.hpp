// Lays out blocks of memory so that those that are alive together never overlap.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace cupola {

constexpr size_t kDeviceAlignment = 256;
constexpr size_t align_for_device(size_t bytes) {
  return (bytes + kDeviceAlignment - 1) / kDeviceAlignment * kDeviceAlignment;
}

struct Lifetime {
  size_t bytes;
  int first, last;  // steps, both included
};

struct ArenaLayout {
  std::vector<size_t> offsets;  // for each block; multiples of kDeviceAlignment
  size_t bytes = 0;
};

ArenaLayout lay_out_arena(std::span<const Lifetime> blocks);

}  // namespace cupola
