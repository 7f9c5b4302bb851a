// Two products in a row on Hopper, for small weights and many rows. Shared memory holds both weights. A warpgroup takes
// 64 rows at a time, and finds the first product 64 columns at a time; its results, still in registers, are the next
// part of the second product's depth. Memory sets the pace, so whatever is read is asked for long before its use.
//
// Included after the programs First and Second, each an Epilogue of codegen.hpp, and first_mma() and second_mma().
#pragma once

#include "hopper.cuh"

using T = Config::T;
constexpr int kDepth = Config::kDepth, kBetween = Config::kBetween, kColumns = Config::kColumns;
constexpr int kWarpgroups = Config::kWarpgroups, kAhead = Config::kAhead, kWidth = First::kWidth;
constexpr int kChunks = kBetween / 64, kRun = 4 * kWidth;
// A step of the packed weights has 64 of the depth, in 128 bytes for each column.
constexpr int kFirstStep = kBetween * 128, kSecondStep = (kColumns + 63) / 64 * 64 * 128;
constexpr int kFirstBytes = (kDepth + 63) / 64 * kFirstStep, kSecondBytes = kChunks * kSecondStep;
static_assert(kFirstBytes + kSecondBytes + 8 <= Config::kSharedBytes);

// A thread's 8 of each 32 neighbours in its upper and lower row, as two matrix instructions take them. The weights'
// depth is ordered to match.
template <int Depth>
struct Rows {
  u32 words[Depth / 16][4];

  INLINE void set(int run, int lower, const PairedVector<T, kWidth>& values) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[2 * run + i / 2][i % 2 * 2 + lower] = values.pairs[i];
  }
};

// A thread's two rows. Those past the end are read at the last row, and not stored.
struct Tile {
  Offset rows[2];
  bool exists[2];

  INLINE Tile(const Operands& p, u32 tile, u32 tiles) {
    const Offset first = Offset(in_order(p, min(tile, tiles - 1), tiles)) * 64 + threadIdx.x % 128 / 32 * 16;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const Offset wanted = first + threadIdx.x % 32 / 4 + 8 * lower;
      exists[lower] = wanted < Config::rows(p);
      rows[lower] = min(wanted, Config::rows(p) - 1);
    }
  }
  static INLINE int column(int run) { return run * kRun + threadIdx.x % 4 * kWidth; }

  INLINE void load_inputs(const Operands& p, Rows<kDepth>& inputs) const {
#pragma unroll
    for (int i = 0; i < 2 * kDepth / kRun; ++i)
      inputs.set(i / 2, i % 2, load_pack<kWidth>(Config::input(p, 0, rows[i % 2], column(i / 2))));
  }
  INLINE void load_elements(const Operands& p, int chunk, First::Element (&elements)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) elements[i] = First::load_element(p, rows[i % 2], column(2 * chunk + i / 2));
  }
};

extern "C" __global__ void __launch_bounds__(128 * kWarpgroups, 1) chain(const Operands p) {
  extern __shared__ __align__(1024) char shared_bytes[];
  const u32 shared = shared_address(shared_bytes), landed = shared + kFirstBytes + kSecondBytes;
  let_next_start();
  if (expect_once(landed, kFirstBytes + kSecondBytes)) {
    load_bytes(shared, Config::first_weights(p), kFirstBytes, landed);
    load_bytes(shared + kFirstBytes, Config::second_weights(p), kSecondBytes, landed);
  }
  const u64 first_weights = matrix_descriptor(shared), second_weights = matrix_descriptor(shared + kFirstBytes);
  const u32 tiles = (Config::rows(p) + 63) / 64, stride = gridDim.x * kWarpgroups;
  u32 index = blockIdx.x * kWarpgroups + warp_index() / 4;
  wait_for_previous();

  Rows<kDepth> next_inputs;
  First::Element elements[kAhead][4];
  Tile(p, index, tiles).load_inputs(p, next_inputs);
#pragma unroll
  for (int chunk = 0; chunk < kAhead; ++chunk) Tile(p, index, tiles).load_elements(p, chunk, elements[chunk]);
  barrier_wait(landed, 0);

#pragma unroll 1
  for (; index < tiles; index += stride) {
    const Tile tile(p, index, tiles), next(p, index + stride, tiles);
    Rows<kDepth> inputs = next_inputs;
#pragma unroll
    for (auto& words : inputs.words) pin_registers(words);
    next.load_inputs(p, next_inputs);
    float totals[kColumns / 2];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const First::Column columns[] = {First::load_column(p, Tile::column(2 * chunk)),
                                       First::load_column(p, Tile::column(2 * chunk + 1))};
      float sums[32];
      mma_begin();
#pragma unroll
      for (int k = 0; k < kDepth / 16; ++k)
        first_mma(sums, inputs.words[k], moved(first_weights, (k / 4 * kFirstStep + chunk * 64 * 128) / 16 + k % 4 * 2),
                  k > 0);
      mma_commit();
      mma_wait<0>();
      pin_registers(sums);

      Rows<64> between;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int run = i / 2, lower = i % 2;
        float values[kWidth];
        read_columns(sums, lower, run, values);
        const First::Loaded loaded{columns[run], First::load_row(p, tile.rows[lower]), elements[chunk % kAhead][i]};
        PairedVector<T, kWidth> stored;
        stored.set(
            First::finish(p, tile.rows[lower], Tile::column(2 * chunk + run), loaded, values, tile.exists[lower]).at);
        between.set(run, lower, stored);
      }
      (chunk + kAhead < kChunks ? tile : next).load_elements(p, (chunk + kAhead) % kChunks, elements[chunk % kAhead]);

#pragma unroll
      for (auto& words : between.words) pin_registers(words);
      mma_begin();
#pragma unroll
      for (int k = 0; k < 4; ++k)
        second_mma(totals, between.words[k], moved(second_weights, chunk * kSecondStep / 16 + k * 2),
                   chunk > 0 || k > 0);
      mma_commit();
      mma_wait<0>();
      pin_registers(totals);
    }
#pragma unroll
    for (int i = 0; i < 2 * kColumns / kRun; ++i) {
      const int run = i / 2, lower = i % 2;
      float values[kWidth];
      read_columns(totals, lower, run, values);
      Second::finish(p, tile.rows[lower], Tile::column(run), Second::load(p, tile.rows[lower], Tile::column(run)),
                     values, tile.exists[lower]);
    }
  }
}
