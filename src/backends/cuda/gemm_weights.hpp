// Weights as wgmma reads them: [step][column][step_bytes], already swizzled, so that a tile is one plain copy. Columns
// are so ordered that each thread's accumulators are runs of neighbours, which it can store without shuffling.
#pragma once

#include "backends/cuda/hopper.hpp"
#include "ir/rounding.hpp"

namespace cupola::cuda {

// From dense [columns, taps, channels]. Each tap is padded with zeros to whole steps.
struct Weights {
  DType dtype;
  int64_t columns, taps, channels;
  bool with_column_sums = false;       // in F32, after the packed bytes
  int64_t step_bytes = kSwizzleBytes;  // or 64 or 32
  int64_t pair_distance = 0;           // the two columns of each pair become neighbours
  int64_t groups = 1, group_unit = 1;  // each group's columns are padded to a multiple of the unit

  int64_t step_elements() const { return step_bytes / static_cast<int64_t>(size_of(dtype)); }
  int64_t steps_per_tap() const { return divide_up(channels, step_elements()); }
  int64_t steps() const { return taps * steps_per_tap(); }
  int64_t tiled_columns() const { return groups * round_up(columns / groups, group_unit); }
  int64_t packed_columns() const { return round_up(tiled_columns(), 64); }
  // The last tile of the last step may reach past the end, by up to the widest tile.
  int64_t packed_bytes() const { return (steps() * packed_columns() + 256) * step_bytes; }
  int64_t source_column(int64_t tiled) const;  // -1 for padding
};

// `width` is the length of the runs: 4, 8 or 16.
Packing pack_weights(const Weights& layout, int width);

}  // namespace cupola::cuda
