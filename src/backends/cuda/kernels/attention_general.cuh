// Attention in fp32 arithmetic, for any type, head size and GPU.
// A block makes 8 * kRows queries by 64 columns of the result; a thread holds kRows by 4 of it, and of the scores.
#pragma once

#include "softmax.cuh"

constexpr int kThreads = 128, kLanes = 16, kTile = 64, kPitch = kTile + 4;
constexpr int kRows = Config::kRows, kBlockRows = kThreads / kLanes * kRows;

// Fills a tile with element(row, column), and with zeros outside `rows` by `columns`.
template <int Rows, class Element>
INLINE void fill_tile(float (&tile)[Rows][kPitch], Offset rows, Offset columns, Element element) {
  const int column = threadIdx.x % kTile;
  constexpr int kStep = kThreads / kTile;
  float values[Rows / kStep];
#pragma unroll
  for (int i = 0; i < Rows / kStep; ++i) {
    const int row = threadIdx.x / kTile + i * kStep;
    values[i] = row < rows && column < columns ? float(*element(row, column)) : 0.0f;
  }
#pragma unroll
  for (int i = 0; i < Rows / kStep; ++i) tile[threadIdx.x / kTile + i * kStep][column] = values[i];
}

extern "C" __global__ void __launch_bounds__(kThreads) attention_general(const Operands p) {
  // `left` holds queries and then weights; `right` holds keys and then values.
  __shared__ alignas(16) float left[kBlockRows][kPitch];
  __shared__ alignas(16) float right[kTile][kPitch];
  let_next_start();
  const u32 column_tiles = (Config::value_depth(p) + kTile - 1) / kTile;
  const QueryBlock block(p, blockIdx.x / column_tiles, kBlockRows);
  const Offset first_column = blockIdx.x % column_tiles * kTile;
  const int lane = threadIdx.x % kLanes, first_row = threadIdx.x / kLanes * kRows;
  wait_for_previous();

  RunningSoftmax<kLanes> softmax[kRows];
  float sums[kRows][4] = {};
  const Offset key_end = needed_keys<kThreads>(p, block, kBlockRows);
  for (Offset first_key = 0; first_key < key_end; first_key += kTile) {
    float scores[kRows][4] = {};
    for (Offset depth = 0; depth < Config::depth(p); depth += kTile) {
      fill_tile(left, Config::queries(p) - block.first_query, Config::depth(p) - depth, [&](int row, int column) {
        return Config::q(p, block.batch, block.first_query + row, block.head, depth + column);
      });
      fill_tile(right, key_end - first_key, Config::depth(p) - depth, [&](int row, int column) {
        return Config::k(p, block.batch, first_key + row, block.key_head, depth + column);
      });
      __syncthreads();
#pragma unroll 4
      for (int d = 0; d < kTile; d += 4) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const auto key = load_pack<4>(&right[lane + j * kLanes][d]);
#pragma unroll
          for (int i = 0; i < kRows; ++i) {
            const auto query = load_pack<4>(&left[first_row + i][d]);
#pragma unroll
            for (int e = 0; e < 4; ++e) scores[i][j] = fmaf(query[e], key[e], scores[i][j]);
          }
        }
      }
      __syncthreads();
    }

    fill_tile(right, key_end - first_key, Config::value_depth(p) - first_column, [&](int row, int column) {
      return Config::v(p, block.batch, first_key + row, block.key_head, first_column + column);
    });
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Offset query = block.first_query + first_row + i;
      float greatest = -infinity();
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Offset key = first_key + lane + j * kLanes;
        const float score = masked_score(scores[i][j], load_mask(p, block.batch, block.head, query, key));
        scores[i][j] = key < visible_keys(p, query) ? score : -infinity();
        greatest = fmaxf(greatest, scores[i][j]);
      }
      const float shrink = softmax[i].raise_peak(greatest);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        left[first_row + i][lane + j * kLanes] = softmax[i].weigh(scores[i][j]);
        sums[i][j] *= shrink;
      }
    }
    __syncthreads();
#pragma unroll 4
    for (int key = 0; key < kTile; key += 4) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const auto value = load_pack<4>(&right[key + e][4 * lane]);
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          const float weight = load_pack<4>(&left[first_row + i][key])[e];
#pragma unroll
          for (int j = 0; j < 4; ++j) sums[i][j] = fmaf(weight, value[j], sums[i][j]);
        }
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float normalizer = softmax_normalizer(softmax[i].total()) * Result::factor(p);
    const Offset query = block.first_query + first_row + i;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Offset column = first_column + 4 * lane + j;
      if (query < Config::queries(p) && column < Config::value_depth(p)) {
        *result_at(p, block.batch, query, block.head, column) = Result::Stored(sums[i][j] * normalizer);
      }
    }
  }
}
