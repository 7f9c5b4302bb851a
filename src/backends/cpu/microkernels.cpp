// Compiled once for each instruction set.
#include "backends/cpu/microkernels.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "backends/cpu/targets.hpp"
#include "ir/graph.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/microkernels.cpp"
#include <hwy/foreach_target.h>
// The others must follow that.
#include <hwy/cache_control.h>

#include "backends/cpu/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace cupola::cpu::HWY_NAMESPACE {
namespace {

// The totals, one row of weights and one broadcast must fit the vector registers.
constexpr int kPanelVectors = kVectorRegisters / 8;
// A sum's rounding error grows with the root of its length. Longer pieces would round more than eager's products do.
constexpr int64_t kLongestPiece = 192;

template <int kRows, int kVectors>
struct Totals {
  Vector at[kRows][kVectors];

  // An implicit constructor would not be compiled for this instruction set.
  HWY_INLINE Totals() {
    HWY_UNROLL(12)
    for (int r = 0; r < kRows; ++r) {
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) at[r][v] = hn::Zero(Floats());
    }
  }

  HWY_INLINE void add(const float* dense) {
    HWY_UNROLL(12)
    for (int r = 0; r < kRows; ++r) {
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) at[r][v] = hn::Add(at[r][v], load(dense + (r * kVectors + v) * kLanes));
    }
  }

  // Adding blocks of a long sum at their ends, rather than continuing from them, also keeps it accurate.
  HWY_INLINE void write(float* result, int64_t stride, bool accumulate) const {
    HWY_UNROLL(12)
    for (int r = 0; r < kRows; ++r) {
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) {
        float* out = result + r * stride + v * kLanes;
        store(accumulate ? hn::Add(at[r][v], load(out)) : at[r][v], out);
      }
    }
  }
};

// Steps [first, last) of one run of each row.
template <int kRows, int kVectors>
HWY_INLINE void add_products(Totals<kRows, kVectors>& totals, const float* const (&runs)[kRows], int64_t first,
                             int64_t last, const float*& panel, const std::byte*& upcoming, int64_t upcoming_step) {
  for (int64_t k = first; k < last; ++k, panel += kVectors * kLanes, upcoming += upcoming_step) {
    // The pointers of a pair of tiles leave no register for it.
    if constexpr (kRows <= kTileRows) hwy::Prefetch(upcoming);
    Vector weights[kVectors];
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) weights[v] = load(panel + v * kLanes);
    HWY_UNROLL(12)
    for (int r = 0; r < kRows; ++r) {
      const Vector x = splat(runs[r][k]);
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) totals.at[r][v] = hn::MulAdd(x, weights[v], totals.at[r][v]);
    }
  }
}

HWY_INLINE bool is_all_padding(const float* const* tap, int64_t stride, int rows) {
  while (--rows > 0 && tap[rows * stride] == tap[0]) {
  }
  return rows == 0;
}

template <int kRows, int kVectors>
HWY_INLINE void add_taps(Totals<kRows, kVectors>& totals, const ProductTile& tile, int64_t row,
                         const std::byte*& upcoming) {
  const float* panel = tile.panel;
  const int64_t depth = tile.depth, upcoming_step = tile.upcoming_step;
  const int64_t stride = tile.runs_stride, offset = tile.run_offset;
  const float* const* const first = tile.runs + row * stride;
  if (tile.taps == 1 && stride == 1 && depth <= kLongestPiece) {
    const float* runs[kRows];
    HWY_UNROLL(12)
    for (int r = 0; r < kRows; ++r) runs[r] = first[r] + offset;
    return add_products(totals, runs, 0, depth, panel, upcoming, upcoming_step);
  }
  constexpr int64_t kWidth = kVectors * kLanes;
  HWY_ALIGN float earlier[kRows * kWidth];
  if constexpr (kLanes == 1) std::fill_n(earlier, kRows * kWidth, 0.0f);  // GCC would warn that it reads them first
  // The ends of the pieces are the same whichever taps are left out.
  int64_t piece_end = kLongestPiece;
  for (int64_t tap = 0; tap < tile.taps; ++tap) {
    if (HWY_UNLIKELY(first[tap] == tile.padding) && is_all_padding(first + tap, stride, kRows)) {
      panel += depth * kWidth;
      continue;
    }
    const float* runs[kRows];
    HWY_UNROLL(12)
    for (int r = 0; r < kRows; ++r) runs[r] = first[tap + r * stride] + offset;
    for (int64_t k = 0, end = 0; k < depth; k = end) {
      if (tap * depth + k >= piece_end) {
        if (piece_end > kLongestPiece) totals.add(earlier);
        totals.write(earlier, kWidth, false);
        totals = {};
        piece_end = round_up(tap * depth + k + 1, kLongestPiece);
      }
      end = std::min(depth, piece_end - tap * depth);
      add_products(totals, runs, k, end, panel, upcoming, upcoming_step);
    }
  }
  if (piece_end > kLongestPiece) totals.add(earlier);
}

template <int kRows, int kVectors>
struct Dense {
  static void run(const ProductTile& tile) {
    Totals<kRows, kVectors> totals;
    const std::byte* upcoming = tile.upcoming;
    add_taps(totals, tile, 0, upcoming);
    totals.write(tile.result, tile.result_stride, tile.accumulate);
  }
};

// A single row of a narrow panel has too few sums to keep the multipliers busy, so the steps take turns at several.
template <int kVectors = kPanelVectors>
void multiply_row(const ProductTile& tile) {
  if constexpr (kVectors > 1) {
    if (tile.columns <= (kVectors - 1) * kLanes) return multiply_row<kVectors - 1>(tile);
  }
  constexpr int kTurns = 4;
  Totals<kTurns, kVectors> turns;
  const float *run = tile.runs[0] + tile.run_offset, *panel = tile.panel;
  int64_t k = 0;
  for (; k + kTurns <= tile.depth; k += kTurns) {
    HWY_UNROLL(4)
    for (int turn = 0; turn < kTurns; ++turn, panel += kVectors * kLanes) {
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v)
        turns.at[turn][v] = hn::MulAdd(splat(run[k + turn]), load(panel + v * kLanes), turns.at[turn][v]);
    }
  }
  Totals<1, kVectors> totals;
  const std::byte* upcoming = tile.upcoming;
  add_products(totals, {run}, k, tile.depth, panel, upcoming, 0);
  HWY_UNROLL(8)
  for (int v = 0; v < kVectors; ++v) {
    const auto& at = turns.at;
    totals.at[0][v] = hn::Add(totals.at[0][v], hn::Add(hn::Add(at[0][v], at[1][v]), hn::Add(at[2][v], at[3][v])));
  }
  totals.write(tile.result, tile.result_stride, tile.accumulate);
}

// `last` is the number of columns in the last vector.
template <int kRows, int kVectors>
HWY_INLINE void add_addend(Totals<kRows, kVectors>& totals, const Block& block, int64_t row, int64_t last) {
  const int64_t stride = block.row_stride;
  const float* addend = block.row<float>(row);
  if (stride == 0) {
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) {
      const Vector x = load(addend + v * kLanes, v + 1 < kVectors ? kLanes : last);
      HWY_UNROLL(12)
      for (int r = 0; r < kRows; ++r) totals.at[r][v] = hn::Add(totals.at[r][v], x);
    }
    return;
  }
  HWY_UNROLL(12)
  for (int r = 0; r < kRows; ++r, addend += stride) {
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) {
      totals.at[r][v] = hn::Add(totals.at[r][v], load(addend + v * kLanes, v + 1 < kVectors ? kLanes : last));
      hwy::Prefetch(addend + kRows * stride + v * kLanes);
    }
  }
}

template <Activation kKind, int kRows, int kVectors>
HWY_INLINE void write_activated(const Totals<kRows, kVectors>& totals, const EndingTile& ending, int64_t row,
                                int64_t last) {
  const float low = ending.low, high = ending.high;
  const int64_t stride = ending.result.row_stride;
  float* out = ending.result.row<float>(row);
  HWY_UNROLL(12)
  for (int r = 0; r < kRows; ++r, out += stride) {
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v)
      store(activate<kKind>(totals.at[r][v], low, high), out + v * kLanes, v + 1 < kVectors ? kLanes : last);
  }
}

template <int kRows, int kVectors, bool kRagged>
void finish_tiles(const ProductTile& tile, const EndingTile& ending, int64_t begin, int64_t end) {
  const int64_t last = kRagged ? tile.columns % kLanes : kLanes;
  const std::byte* upcoming = tile.upcoming;
  for (int64_t row = begin; row < end; row += kRows) {
    Totals<kRows, kVectors> totals;
    add_taps(totals, tile, row, upcoming);
    for (int i = 0; i < ending.addend_count; ++i) add_addend(totals, ending.addends[i], row, last);
    switch (ending.activation) {
      case Activation::Floor: write_activated<Activation::Floor>(totals, ending, row, last); break;
      case Activation::Clamp: write_activated<Activation::Clamp>(totals, ending, row, last); break;
      case Activation::HardSwish: write_activated<Activation::HardSwish>(totals, ending, row, last); break;
      case Activation::Silu: write_activated<Activation::Silu>(totals, ending, row, last); break;
      default: write_activated<Activation::None>(totals, ending, row, last);
    }
  }
}

// One tile of a single vector has too few sums to keep the multipliers busy, so those go in pairs.
template <int kVectors, bool kRagged>
void run_finishing(const ProductTile& tile, const EndingTile& ending) {
  int64_t paired = 0;
  if constexpr (kVectors == 1) {
    paired = tile.rows / (2 * kTileRows) * (2 * kTileRows);
    finish_tiles<2 * kTileRows, 1, kRagged>(tile, ending, 0, paired);
  }
  if (paired < tile.rows) finish_tiles<kTileRows, kVectors, kRagged>(tile, ending, paired, tile.rows);
}

template <int kVectors = kPanelVectors>
void multiply_and_finish(const ProductTile& tile, const EndingTile& ending) {
  if constexpr (kVectors > 1) {
    if (tile.columns <= (kVectors - 1) * kLanes) return multiply_and_finish<kVectors - 1>(tile, ending);
  }
  tile.columns % kLanes == 0 ? run_finishing<kVectors, false>(tile, ending)
                             : run_finishing<kVectors, true>(tile, ending);
}

template <int kRows, int kVectors>
struct InPieces {
  static void run(const ProductTile& tile) {
    constexpr int64_t kPiece = 16, kWidth = kVectors * kLanes;
    const float* panel = tile.panel;
    const std::byte* upcoming = tile.upcoming;
    const int64_t depth = tile.depth, upcoming_step = tile.upcoming_step;
    const float* runs[kRows];
    HWY_UNROLL(12)
    for (int r = 0; r < kRows; ++r) runs[r] = tile.runs[r * tile.runs_stride] + tile.run_offset;
    // The pieces are added to each other before they meet an earlier tile's result.
    HWY_ALIGN float own[kRows * kWidth];
    float* const sums = tile.accumulate ? own : tile.result;
    const int64_t stride = tile.accumulate ? kWidth : tile.result_stride;
    for (int64_t k = 0; k < depth; k += kPiece) {
      Totals<kRows, kVectors> totals;
      add_products(totals, runs, k, std::min(k + kPiece, depth), panel, upcoming, upcoming_step);
      totals.write(sums, stride, k > 0);
    }
    for (int r = 0; r < kRows && sums == own; ++r) {
      float* out = tile.result + r * tile.result_stride;
      HWY_UNROLL(8)
      for (int64_t c = 0; c < kWidth; c += kLanes) store(hn::Add(load(out + c), load(own + r * kWidth + c)), out + c);
    }
  }
};

template <int kRows, int kVectors>
struct Depthwise {
  static void run(const ProductTile& tile) {
    Totals<kRows, kVectors> totals;
    const float* panel = tile.panel;
    const int64_t last = tile.columns - (kVectors - 1) * kLanes;
    for (int64_t tap = 0; tap < tile.taps; ++tap, panel += kVectors * kLanes) {
      Vector weights[kVectors];
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) weights[v] = load(panel + v * kLanes);
      HWY_UNROLL(12)
      for (int r = 0; r < kRows; ++r) {
        const float* run = tile.runs[r * tile.runs_stride + tap] + tile.run_offset;
        HWY_UNROLL(8)
        for (int v = 0; v < kVectors; ++v) {
          const Vector x = load(run + v * kLanes, v + 1 < kVectors ? kLanes : last);
          totals.at[r][v] = hn::MulAdd(x, weights[v], totals.at[r][v]);
        }
      }
    }
    totals.write(tile.result, tile.result_stride, tile.accumulate);
  }
};

// A vector of columns spans several groups, so each lane picks its own group's input out of one load.
template <int kRows>
void multiply_groups(const ProductTile& tile) {
  if constexpr (kRows > 1) {
    if (tile.rows < kRows) return multiply_groups<kRows - 1>(tile);
  }
  const int64_t depth = tile.depth, width = (tile.columns + kLanes - 1) / kLanes * kLanes;
  const int shift = std::countr_zero(static_cast<uint64_t>(tile.group_columns));
  const auto starts =
      hn::Mul(hn::ShiftRightSame(hn::Iota(Ints(), 0), shift), hn::Set(Ints(), static_cast<int32_t>(depth)));
  for (int64_t c = 0; c < width; c += kLanes) {
    const int64_t offset = tile.run_offset + (c >> shift) * depth;
    const int64_t count = (std::min(kLanes, tile.columns - c) >> shift) * depth;
    Totals<kRows, 1> totals;
    const float* panel = tile.panel + c;
    for (int64_t tap = 0; tap < tile.taps; ++tap) {
      Vector inputs[kRows];
      HWY_UNROLL(12)
      for (int r = 0; r < kRows; ++r) inputs[r] = load(tile.runs[r * tile.runs_stride + tap] + offset, count);
      auto places = starts;
      for (int64_t k = 0; k < depth; ++k, panel += width, places = hn::Add(places, hn::Set(Ints(), 1))) {
        const auto picks = hn::IndicesFromVec(Floats(), places);
        const Vector weights = load(panel);
        HWY_UNROLL(12)
        for (int r = 0; r < kRows; ++r)
          totals.at[r][0] = hn::MulAdd(hn::TableLookupLanes(inputs[r], picks), weights, totals.at[r][0]);
      }
    }
    totals.write(tile.result + c, tile.result_stride, tile.accumulate);
  }
}

// Vectors run along the depth, and a few columns at a time are each read straight through.
template <int kRows>
void multiply_unpacked(const ProductTile& tile) {
  if constexpr (kRows > 1) {
    if (tile.rows < kRows) return multiply_unpacked<kRows - 1>(tile);
  }
  for (int64_t c = 0; c < tile.columns; c += kPanelVectors) {
    const int64_t columns = std::min<int64_t>(kPanelVectors, tile.columns - c);
    Totals<kRows, kPanelVectors> totals;
    for (int64_t k = 0; k < tile.depth; k += kLanes) {
      const int64_t count = std::min(kLanes, tile.depth - k);
      HWY_UNROLL(8)
      for (int v = 0; v < kPanelVectors; ++v) {
        const float* from = tile.panel + (c + std::min<int64_t>(v, columns - 1)) * tile.column_stride + k;
        hwy::Prefetch(from + kPanelVectors * tile.column_stride);
        const Vector weights = load(from, count);
        HWY_UNROLL(12)
        for (int r = 0; r < kRows; ++r)
          totals.at[r][v] = hn::MulAdd(load(tile.runs[r] + tile.run_offset + k, count), weights, totals.at[r][v]);
      }
    }
    HWY_UNROLL(12)
    for (int r = 0; r < kRows; ++r) {
      float* out = tile.result + r * tile.result_stride + c;
      HWY_UNROLL(8)
      for (int v = 0; v < kPanelVectors; ++v) {
        if (v < columns) out[v] = sum_of_lanes(totals.at[r][v]) + (tile.accumulate ? out[v] : 0);
      }
    }
  }
}

// Weights are widened as they are read, so they stay narrow in memory.
template <int kBits, int kRows, int kVectors>
struct Widening {
  static HWY_INLINE Vector weight_of(const float* words, int position, const float* scales) {
    const auto word = hn::BitCast(Ints(), load(words));
    if constexpr (kBits == 8) {
      return hn::ConvertTo(Floats(), hn::ShiftRight<24>(hn::ShiftLeftSame(word, 24 - 8 * position)));
    } else {
      const auto nibble = hn::And(hn::ShiftRightSame(word, 4 * position), hn::Set(Ints(), 15));
      return hn::Mul(hn::Sub(hn::ConvertTo(Floats(), nibble), splat(8)), load(scales));
    }
  }

  static void run(const ProductTile& tile) {
    constexpr int64_t kPerWord = 32 / kBits, kWidth = kVectors * kLanes;
    Totals<kRows, kVectors> totals;
    for (int64_t k = 0; k < tile.depth; ++k) {
      const float *words = tile.panel + k / kPerWord * kWidth,
                  *scales = kBits == 4 ? tile.extra + k / kWeightGroup * kWidth : words;
      Vector weights[kVectors];
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v)
        weights[v] = weight_of(words + v * kLanes, static_cast<int>(k % kPerWord), scales + v * kLanes);
      HWY_UNROLL(12)
      for (int r = 0; r < kRows; ++r) {
        const Vector x = splat(tile.runs[r * tile.runs_stride][tile.run_offset + k]);
        HWY_UNROLL(8)
        for (int v = 0; v < kVectors; ++v) totals.at[r][v] = hn::MulAdd(x, weights[v], totals.at[r][v]);
      }
    }
    totals.write(tile.result, tile.result_stride, tile.accumulate);
  }
};
template <int kRows, int kVectors>
using Int8Weights = Widening<8, kRows, kVectors>;
template <int kRows, int kVectors>
using Int4Weights = Widening<4, kRows, kVectors>;

template <template <int, int> class Kernel, int... kShapes>
HWY_INLINE void run_shape(const ProductTile& tile, std::integer_sequence<int, kShapes...> /*all*/) {
  static constexpr std::array kTable = {Kernel<kShapes / kPanelVectors + 1, kShapes % kPanelVectors + 1>::run...};
  kTable[(tile.rows - 1) * kPanelVectors + (tile.columns - 1) / kLanes](tile);
}

template <template <int, int> class Kernel>
void run_tile(const ProductTile& tile) {
  run_shape<Kernel>(tile, std::make_integer_sequence<int, kTileRows * kPanelVectors>());
}

// Each pass goes over all the rows, so that one row's chain of dependent operations overlaps the next's.
void softmax_step(const Block& scores, int64_t rows, int64_t count, float* greatest, float* sums, float* shrinks) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const int64_t last = (count - 1) / kLanes * kLanes;
  const auto exists = hn::FirstN(Floats(), count - last);
  for (int64_t r = 0; r < rows; ++r) {
    float* row = scores.row<float>(r);
    store(hn::IfThenElse(exists, load(row + last), splat(-kInfinity)), row + last);
    // A NaN is passed over here, and spoils the sum below.
    Vector best = splat(greatest[r]);
    for (int64_t c = 0; c <= last; c += kLanes) best = hn::IfThenElse(hn::Gt(load(row + c), best), load(row + c), best);
    const float before = std::exchange(greatest[r], hn::GetLane(hn::MaxOfLanes(Floats(), best)));
    shrinks[r] = before == -kInfinity ? 0 : std::exp(before - greatest[r]);
  }
  for (int64_t r = 0; r < rows; ++r) {
    float* row = scores.row<float>(r);
    const Vector shift = splat(greatest[r] == -kInfinity ? 0 : greatest[r]);
    Vector total = splat(0);
    for (int64_t c = 0; c <= last; c += kLanes) {
      const Vector x = hn::Sub(load(row + c), shift);
      // Smaller weights could make subnormal products, which are slow, and cannot show beside the greatest, which is 1.
      const auto negligible = hn::Lt(x, splat(-70));
      const Vector weight = hn::IfThenZeroElse(negligible, exp_in_range(hn::IfThenZeroElse(negligible, x)));
      store(weight, row + c);
      total = hn::Add(total, weight);
    }
    sums[r] = sums[r] * shrinks[r] + sum_of_lanes(total);
  }
}

}  // namespace

const Microkernels* microkernel_table() {
  static const Microkernels table = {kLanes,
                                     kPanelVectors * kLanes,
                                     run_tile<Dense>,
                                     run_tile<Depthwise>,
                                     multiply_groups<kTileRows>,
                                     softmax_step,
                                     run_tile<Int8Weights>,
                                     run_tile<Int4Weights>,
                                     run_tile<InPieces>,
                                     multiply_and_finish<>,
                                     multiply_unpacked<kTileRows>,
                                     kPanelVectors < 4 ? multiply_row<> : run_tile<Dense>};
  return &table;
}

}  // namespace cupola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cupola::cpu {

HWY_EXPORT(microkernel_table);
const Microkernels& microkernels() { return *HWY_DYNAMIC_DISPATCH(microkernel_table)(); }

}  // namespace cupola::cpu
#endif
