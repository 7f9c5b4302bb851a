// The shapes that kernels/gemm.cuh can take, and which of them are worth timing.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/launch.hpp"

namespace cupola::cuda {

// A product at the sizes to tune for.
struct GemmSize {
  int64_t rows, groups, columns, steps, step_bytes;  // the columns are those of one group
  int64_t epilogue_bytes;                            // read and written for each element
  bool gathers_moments;                              // so each block needs whole rows
  bool stores_bytes;       // no more than one for each element, so eight of them are half a vector
  int64_t statistics_run;  // 0 unless it writes statistics; a thread's quad must then hold each run whole
  int taps = 1, halo_rows = 0;
};

struct GemmConfig {
  static constexpr int kBarrierBytes = 512;

  int rows = 64, columns = 64;  // of a tile
  int warpgroups = 1;
  bool alternate = false;  // the warpgroups take tiles in turn; otherwise they divide each tile's rows
  // A cluster is row_blocks x column_blocks tiles that share their loads, or `split` slices of one tile's depth.
  int row_blocks = 1, column_blocks = 1, split = 1;
  int stages = 2;
  int persistent_blocks = 0;  // on each multiprocessor, looping over the tiles; 0 launches a block for each tile
  // Idle blocks fill the grid, so that each multiprocessor holds one block of this kernel and one of the next.
  bool spread = false;
  bool wide = false;  // a thread holds runs of 16 columns
  int step_bytes = 128;
  // A step may take all the taps of a filter's row. They read one run of pixels, which is this much longer than the
  // tile.
  int taps = 1, halo_rows = 0;

  std::string name() const;
  int cluster() const { return row_blocks * column_blocks * split; }
  int width() const { return wide ? 16 : columns % 32 == 0 ? 8 : 4; }
  int accumulators() const { return rows * columns / 128 / (alternate ? 1 : warpgroups); }
  int stage_bytes() const { return (rows + halo_rows + taps * columns) * step_bytes; }
  int shared_bytes() const;
  // Registers go to the consumers from a whole warpgroup of producers, where they need more than an even share.
  int claimed_registers() const;
  int producer_registers() const { return accumulators() > 128 ? 24 : 40; }
  int threads() const { return 128 * warpgroups + (claimed_registers() > 0 ? 128 : 32); }
  // The blocks for which a multiprocessor's registers must suffice. The next kernel's count too, where it can fit.
  int resident_blocks(const Gpu& gpu) const;
  int spare_registers(const Gpu& gpu) const;
  int64_t tiles(int64_t problem_rows, int64_t problem_columns) const;  // one for each block, were none persistent
  Grid grid(const Gpu& gpu, int64_t problem_rows, int64_t problem_columns) const;
};

// Those that a model of the machine expects to be fastest, best first, for any of these forms of one product.
std::vector<GemmConfig> promising_configs(const Gpu& gpu, std::span<const GemmSize> forms, size_t count);

}  // namespace cupola::cuda
