// The positions that would sort each row, stably. A block takes kTile elements of a row.
// The first launch sorts each tile in shared memory; each later one merges runs into runs twice as long.
#pragma once

#include "common.cuh"

constexpr int kTile = Config::kTile, kThreads = kTile / 2;

// No two entries of a row are equal, which makes any sort of them stable.
struct Entry {
  u64 key;
  Offset position;
  INLINE bool operator<(const Entry& other) const {
    return key != other.key ? key < other.key : position < other.position;
  }
};

struct SortArguments {
  Operands operands;
  const Entry* from;  // [row][length]; null in the first launch
  Entry* to;          // null in the last
  i64 run;            // the length of the sorted runs in `from`
};

// An integer that orders as the element does, with NaN as the greatest and the two zeros equal.
template <class T>
INLINE u64 key_of(T element) {
  constexpr u64 kSign = 1ull << 63;
  u64 key;
  if constexpr (Config::kIsFloat) {
    const double value = element;
    const u64 bits = value == 0 ? 0 : __double_as_longlong(value);
    key = value != value ? ~0ull : bits & kSign ? ~bits : bits | kSign;
  } else {
    key = u64(i64(element)) ^ kSign;
  }
  return Config::kDescending ? ~key : key;
}

INLINE void sort_bitonic(Entry (&entries)[kTile]) {
  for (int size = 2; size <= kTile; size *= 2) {
    for (int gap = size / 2; gap > 0; gap /= 2) {
      __syncthreads();
      const int low = 2 * threadIdx.x - (threadIdx.x & (gap - 1));
      const Entry a = entries[low], b = entries[low + gap];
      if (low & size ? a < b : b < a) {
        entries[low] = b;
        entries[low + gap] = a;
      }
    }
  }
  __syncthreads();
}

// Where element `at` goes when its run is merged with its neighbour.
INLINE i64 merged_position(const Entry* entries, i64 length, i64 run, i64 at) {
  const i64 other = (at & -run) ^ run;
  i64 low = other, high = min(other + run, length);
  while (low < high) {
    const i64 middle = (low + high) / 2;
    if (entries[middle] < entries[at]) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return (at & ~run) + (low - other);
}

extern "C" __global__ void __launch_bounds__(kThreads) sort(const SortArguments arguments) {
  __shared__ Entry tile[kTile];
  const Operands& p = arguments.operands;
  let_next_start();
  const Offset length = Config::length(p);
  const u32 tiles = (length + kTile - 1) / kTile;
  const Offset row = blockIdx.x / tiles, first = Offset(blockIdx.x % tiles) * kTile;
  wait_for_previous();

  if (!arguments.from) {
    // Padding has the greatest key and the latest positions, so it stays at the end.
    for (int i = threadIdx.x; i < kTile; i += kThreads) {
      tile[i] = {first + i < length ? key_of(*Config::x(p, row, first + i)) : ~0ull, first + i};
    }
    sort_bitonic(tile);
  }
  for (int i = threadIdx.x; i < kTile && first + i < length; i += kThreads) {
    Offset at = first + i;
    const Entry entry = arguments.from ? arguments.from[row * length + at] : tile[i];
    if (arguments.from) at = merged_position(arguments.from + row * length, length, arguments.run, at);
    if (arguments.to) {
      arguments.to[row * length + at] = entry;
    } else {
      *Config::result(p, row, at) = entry.position;
    }
  }
}
