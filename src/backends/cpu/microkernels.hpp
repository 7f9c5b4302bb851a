// The inner loops of matrix products, convolutions and attention, and the layout of their weights.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/layer_kernels.hpp"

namespace cupola::cpu {

constexpr int64_t kTileRows = 6;

// A tile of a product that stays in registers: up to kTileRows rows, by one panel of packed weights.
// Each row of the left operand is a list of runs ("taps"), which lets a convolution read its input in place.
struct ProductTile {
  const float* const* runs;  // runs[row * runs_stride + tap]
  int64_t runs_stride;
  int64_t run_offset;  // added to each of those
  int64_t taps, depth;
  const float* panel;  // [taps * depth, columns rounded up to whole vectors]
  int64_t rows, columns;
  float* result;  // has room for whole vectors
  int64_t result_stride;
  bool accumulate = false;
  // Weights that will be needed next, of which each step of the loop fetches a few bytes.
  const std::byte* upcoming = nullptr;
  int64_t upcoming_step = 0;
  // For integers: the sums that the panel's columns start from. For four-bit weights: the panel of their scales.
  const float* extra = nullptr;
  bool finishes = true;            // no later tile adds to this one's result
  const float* padding = nullptr;  // a run of zeros, so a tap may be left out where every row has it
  int64_t group_columns = 1;       // for `multiply_grouped`
  int64_t column_stride = 0;       // for `multiply_unpacked`
};

struct Microkernels {
  int64_t lanes;
  int64_t panel_columns;
  // result[r][c] = the sum over taps and k of run[k] * panel[tap, k][c].
  void (*multiply)(const ProductTile& tile);
  // result[r][c] = the sum over taps of run[c] * panel[tap][c].
  void (*multiply_depthwise)(const ProductTile& tile);
  // As that, where each `group_columns` neighbours, which divide a vector, sum the same `depth` floats of the run.
  // There are no more of those than of the columns.
  void (*multiply_grouped)(const ProductTile& tile);
  // One step of a softmax that sees its rows in pieces, which have room for whole vectors. It replaces the scores by
  // their exponentials relative to the row's new greatest score, updates `greatest` and `sums`, and gives the factors
  // by which earlier exponentials shrink.
  void (*softmax_step)(const Block& scores, int64_t rows, int64_t count, float* greatest, float* sums, float* shrinks);
  // As `multiply` with one tap, where the panel has four signed bytes, or eight nibbles, in the place of each float.
  void (*multiply_int8)(const ProductTile& tile);
  void (*multiply_int4)(const ProductTile& tile);
  // As `multiply` with one tap and some depth, but in short sums, which round less.
  void (*multiply_in_pieces)(const ProductTile& tile);
  // As `multiply` and then the ending, which is no GELU, with the sums still in registers. It takes any
  // number of whole tiles, one below another.
  void (*multiply_and_finish)(const ProductTile& tile, const EndingTile& ending);
  // As `multiply` with one tap, where `panel` is F32 weights as they lie, each column's side by side.
  void (*multiply_unpacked)(const ProductTile& tile);
  // As `multiply` with one row and one tap. It may add in another order.
  void (*multiply_row)(const ProductTile& tile);
  int64_t depth_per_word = 1;  // the floats of a run for each row of the panel, in `multiply`

  // Packed weights are one panel after another, each [depth, width]. Only the last may be narrower.
  int64_t panel_width(int64_t column, int64_t columns) const {
    return std::min(panel_columns, round_up(columns - column, lanes));
  }
  int64_t packed_count(int64_t depth, int64_t columns) const { return depth * round_up(columns, lanes); }
};
const Microkernels& microkernels();

// Packs the panel that starts at `column` of `weights`, which is [depth, columns] with any strides, into its place.
void pack_panel(const Microkernels& kernels, const Block& weights, DType dtype, int64_t depth, int64_t columns,
                int64_t column, float* packed);
// Copies a block of a narrow float or F32, with any strides, into rows of F32.
void widen_block(const Block& to, const Block& from, DType dtype, int64_t rows, int64_t columns);

}  // namespace cupola::cpu
