// The integer microkernel, for any instruction that adds four products of bytes to each 32-bit lane.
// Its files are compiled with that instruction switched on, so they must use nothing that another file may also define.
#pragma once

#include <hwy/base.h>

#include <cstring>
#include <utility>

#include "backends/cpu/dot_kernels.hpp"

namespace cupola::cpu {

struct WeightCursor {
  const float* panel;
  const std::byte* upcoming;
  int64_t upcoming_step;
};

// `Isa` has Vector, kLanes, kPanelVectors and kTakesUnsigned, and the functions that are used below. The tile's runs
// and panel hold four bytes in the place of each float. GCC drops a call of `prefetch` unless it is forced inline.
template <class Isa>
struct DotSteps {
  using Vector = typename Isa::Vector;

  // Adds words [first, last) of one run of each row.
  template <bool kFlips, int kRows, int kVectors>
  static HWY_INLINE void add(Vector (&totals)[kRows][kVectors], const float* const (&runs)[kRows], int64_t first,
                             int64_t last, WeightCursor& at) {
    for (int64_t k = first; k < last; ++k, at.panel += kVectors * Isa::kLanes, at.upcoming += at.upcoming_step) {
      Isa::prefetch(at.upcoming);
      Vector weights[kVectors];
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) weights[v] = Isa::load(at.panel + v * Isa::kLanes);
      HWY_UNROLL(8)
      for (int r = 0; r < kRows; ++r) {
        int32_t word = 0;
        std::memcpy(&word, runs[r] + k, sizeof word);
        const Vector x = kFlips ? Isa::flip_signs(Isa::repeat(word)) : Isa::repeat(word);
        HWY_UNROLL(8)
        for (int v = 0; v < kVectors; ++v) totals[r][v] = Isa::dot(totals[r][v], x, weights[v]);
      }
    }
  }
};

template <class Isa, class Steps, bool kFlips>
class DotTiles {
 public:
  static void multiply(const ProductTile& tile) {
    run_shape(tile, std::make_integer_sequence<int, kTileRows * Isa::kPanelVectors>());
  }

 private:
  using Vector = typename Isa::Vector;

  template <int... kShapes>
  static void run_shape(const ProductTile& tile, std::integer_sequence<int, kShapes...> /*all*/) {
    using Run = void (*)(const ProductTile&);
    static constexpr Run kTable[] = {run<kShapes / Isa::kPanelVectors + 1, kShapes % Isa::kPanelVectors + 1>...};
    kTable[(tile.rows - 1) * Isa::kPanelVectors + (tile.columns - 1) / Isa::kLanes](tile);
  }

  template <int kRows, int kVectors>
  static void run(const ProductTile& tile) {
    Vector totals[kRows][kVectors];
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) {
      // Between the blocks of a long sum, the result holds integers.
      const float* start = tile.accumulate ? tile.result + r * tile.result_stride : tile.extra;
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) totals[r][v] = Isa::load(start + v * Isa::kLanes);
    }
    WeightCursor weights{tile.panel, tile.upcoming, tile.upcoming_step};
    const int64_t depth = tile.depth;
    for (int64_t tap = 0; tap < tile.taps; ++tap) {
      const float* runs[kRows];
      // Flipped zeros count, since the sums start from what makes up for them.
      bool is_padding = !kFlips;
      HWY_UNROLL(8)
      for (int r = 0; r < kRows; ++r) {
        const float* run = tile.runs[r * tile.runs_stride + tap];
        is_padding = is_padding && run == tile.padding;
        runs[r] = run + tile.run_offset;
      }
      if (HWY_UNLIKELY(is_padding)) {
        weights.panel += depth * kVectors * Isa::kLanes;
        continue;
      }
      Steps::template add<kFlips>(totals, runs, 0, depth, weights);
    }
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) {
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) {
        Isa::store(tile.finishes ? Isa::to_floats(totals[r][v]) : totals[r][v],
                   tile.result + r * tile.result_stride + v * Isa::kLanes);
      }
    }
  }
};

template <class Isa, class Steps = DotSteps<Isa>>
constexpr DotKernels kDotKernels = {Isa::kLanes, Isa::kPanelVectors* Isa::kLanes, Isa::kTakesUnsigned,
                                    DotTiles<Isa, Steps, false>::multiply, DotTiles<Isa, Steps, true>::multiply};

}  // namespace cupola::cpu
