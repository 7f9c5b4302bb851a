// A few rows times constant weights, at the speed at which the weights can be read.
// kTeamWarps warps share kColumns columns and split their depth. A block has kTeams such teams.
// With kNormalises, each row's sums are scaled as if the row had first been through an RMS norm.
#pragma once

#include "common.cuh"

constexpr int kRows = Config::kRows, kColumns = Config::kColumns, kVector = Config::kVector;
constexpr int kTeams = Config::kTeams, kTeamWarps = Config::kTeamWarps, kTeamThreads = 32 * kTeamWarps;
// In a step, each thread reads kUnroll chunks of each column.
constexpr int kUnroll = Config::kUnroll, kSlice = kTeamThreads * kVector, kStep = kUnroll * kSlice;
constexpr int kBlockColumns = kTeams * kColumns;
static_assert(kRows * kBlockColumns <= kTeams * kTeamThreads, "one thread finishes each result");
constexpr int kTogether = Epilogue::kWidth;  // columns that one thread finishes

using Inputs = Pack<Config::T, kVector>;

// kVector weights of one column.
template <bool FourBits, class C = Config>
struct WeightsOf {
  Pack<typename C::Weight, kVector> values;

  INLINE void load(const Operands& p, Offset column, int depth) {
    values = load_pack<kVector>(C::b(p, 0, column, depth));
  }
  INLINE float add_products(const Inputs& inputs, float sum) const {
#pragma unroll
    for (int i = 0; i < kVector; ++i) sum = fmaf(to_float(inputs[i]), to_float(values[i]), sum);
    return sum;
  }
};

// These share one scale.
template <class C>
struct WeightsOf<true, C> {
  Pack<u8, C::kVector / 2> nibbles;
  typename C::T scale;

  INLINE void load(const Operands& p, Offset column, int depth) {
    nibbles = load_pack<C::kVector / 2>(C::b(p, 0, column, depth / 2));
    scale = *C::scales(p, 0, column, depth / kVector);
  }
  INLINE float add_products(const Inputs& inputs, float sum) const {
    float unscaled = 0;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      // A nibble stays where it is, in the mantissa of the power of two that makes its lowest bit worth 1.
      const int shift = i % 4 * 4;
      const u32 bits = (nibbles.words[i / 8] >> i % 8 / 4 * 16 & 15 << shift) | (150 - shift) << 23;
      unscaled = fmaf(inputs[i], __uint_as_float(bits) - float((1 << 23 - shift) + 8), unscaled);
    }
    return fmaf(unscaled, scale, sum);
  }
};
using Weights = WeightsOf<Config::kFourBits>;

INLINE float sum_over_warp(float sum) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  return sum;
}

// Asking for only one resident block keeps the assembler from saving registers by spreading the loads among the
// arithmetic, which would then wait for memory many times.
extern "C" __global__ void __launch_bounds__(kTeams* kTeamThreads, 1) matrix_vector(const Operands p) {
  __shared__ float partial[kTeamWarps][kRows][kBlockColumns];
  __shared__ float partial_squares[kTeamWarps][kRows];
  let_next_start();
  constexpr u32 kColumnBlocks = (Config::kWeightRows + kBlockColumns - 1) / kBlockColumns;
  const Offset first_row = blockIdx.x / kColumnBlocks * kRows,
               first_column = blockIdx.x % kColumnBlocks * kBlockColumns;
  const int team_column = threadIdx.x / kTeamThreads * kColumns, member = threadIdx.x % kTeamThreads;

  const auto is_within_depth = [&](int step, int slice) {
    return Config::kDepth % kStep == 0 || step + slice * kSlice + member * kVector < Config::kDepth;
  };
  // Rows and columns past the end repeat the last one, and are not stored.
  Weights ahead[kUnroll][kColumns];
  const auto load_weights = [&](int step) {
#pragma unroll
    for (int i = 0; i < kUnroll * kColumns; ++i) {
      const int slice = i / kColumns;
      const Offset column = min(first_column + team_column + i % kColumns, Offset(Config::kWeightRows - 1));
      Weights& weights = ahead[slice][i % kColumns] = {};
      if (is_within_depth(step, slice))
        weights.load(p, Epilogue::source_column(column), member * kVector + step + slice * kSlice);
    }
  };
  load_weights(0);
  wait_for_previous();

  const int own_row = threadIdx.x * kTogether / kBlockColumns, own_column = threadIdx.x * kTogether % kBlockColumns;
  const bool finishes =
      own_row < kRows && first_row + own_row < Config::rows(p) && first_column + own_column < Config::kWeightRows;
  Epilogue::Loaded loaded;
  if (finishes) loaded = Epilogue::load(p, first_row + own_row, first_column + own_column);

  float sums[kRows][kColumns] = {}, squares[kRows] = {};
#pragma unroll 2
  for (int step = 0; step < Config::kDepth; step += kStep) {
    Weights weights[kUnroll][kColumns];
    Inputs inputs[kUnroll][kRows];
#pragma unroll
    for (int i = 0; i < kUnroll * kRows; ++i) {
      const int slice = i / kRows;
      const Offset row = min(first_row + i % kRows, Config::rows(p) - 1);
      const auto* from = Config::a(p, 0, row, step + slice * kSlice + member * kVector);
      inputs[slice][i % kRows] = is_within_depth(step, slice) ? load_pack<kVector>(from) : Inputs{};
    }
#pragma unroll
    for (int i = 0; i < kUnroll * kColumns; ++i)
      weights[i / kColumns][i % kColumns] = ahead[i / kColumns][i % kColumns];
    if (step + kStep < Config::kDepth) load_weights(step + kStep);
#pragma unroll
    for (int slice = 0; slice < kUnroll; ++slice) {
#pragma unroll
      for (int j = 0; j < kRows * kColumns; ++j) {
        float& sum = sums[j / kColumns][j % kColumns];
        sum = weights[slice][j % kColumns].add_products(inputs[slice][j / kColumns], sum);
      }
      if constexpr (Config::kNormalises) {
#pragma unroll
        for (int j = 0; j < kRows * kVector; ++j) {
          const float input = to_float(inputs[slice][j / kVector][j % kVector]);
          squares[j / kVector] = fmaf(input, input, squares[j / kVector]);
        }
      }
    }
  }

#pragma unroll
  for (int j = 0; j < kRows * kColumns; ++j) {
    const float sum = sum_over_warp(sums[j / kColumns][j % kColumns]);
    if (member % 32 == 0) partial[member / 32][j / kColumns][team_column + j % kColumns] = sum;
  }
  if constexpr (Config::kNormalises) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float sum = sum_over_warp(squares[row]);
      if (member % 32 == 0 && team_column == 0) partial_squares[member / 32][row] = sum;
    }
  }
  __syncthreads();
  if (!finishes) return;
  float total[kTogether] = {};
#pragma unroll
  for (int i = 0; i < kTeamWarps * kTogether; ++i)
    total[i % kTogether] += partial[i / kTogether][own_row][own_column + i % kTogether];
  if constexpr (Config::kNormalises) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kTeamWarps; ++warp) sum += partial_squares[warp][own_row];
    const float factor = rsqrtf(sum / Config::kDepth + Config::epsilon());
#pragma unroll
    for (float& value : total) value *= factor;
  }
  Epilogue::finish(p, first_row + own_row, first_column + own_column, loaded, total);
}
