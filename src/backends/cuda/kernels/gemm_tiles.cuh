// How gemm.cuh divides a product among blocks and threads, and lays out its shared memory.
#pragma once

#include "conv_window.cuh"
#include "hopper.cuh"

constexpr int kWidth = Epilogue::kWidth;
constexpr int kInputBytes = (kTileRows + kHaloRows) * kStepBytes, kTapBytes = kTileColumns * kStepBytes;
constexpr int kStageBytes = kInputBytes + kTaps * kTapBytes;
constexpr int kCluster = kRowBlocks * kColumnBlocks * kSplit;
constexpr int kSharingBlocks = kRowBlocks * kColumnBlocks;   // that feed each other's stages
constexpr int kReaders = kAlternate ? 1 : kWarpgroups;       // warpgroups that read each stage
constexpr int kSlabs = kTileRows / 64 / kReaders;            // of 64 rows, for one warpgroup
constexpr bool kGathers = kNormalises && !kReadsStatistics;  // it finds the rows' moments from the stages
// A chunk is kWidth columns of one row, in one thread.
constexpr int kChunkRows = 2 * kSlabs, kChunks = kChunkRows * kTileColumns / (4 * kWidth);

// Tiles count kTiledColumns columns, among which each group of a convolution is padded to whole tiles.
constexpr int kGroupColumns = kColumns / kConvGroups, kPaddedGroupColumns = kTiledColumns / kConvGroups;
INLINE int group_of(u32 tiled) { return kConvGroups == 1 ? 0 : tiled / kPaddedGroupColumns; }
INLINE int column_of(u32 tiled) { return tiled - group_of(tiled) * (kPaddedGroupColumns - kGroupColumns); }

using Sums = Sum[kSlabs][kTileColumns / 2];

struct Arguments {
  TensorMap input;
  Operands operands;
  const char* upcoming;
  u32 upcoming_bytes;
};

struct SharedMemory {
  u32 base;
  INLINE u32 input(int stage) const { return base + stage * kStageBytes; }
  INLINE u32 weights(int stage) const { return input(stage) + kInputBytes; }
  INLINE u32 full(int stage) const { return input(kStages) + 8 * stage; }
  INLINE u32 empty(int stage) const { return full(kStages + stage); }
  INLINE u32 received() const { return full(2 * kStages); }
  INLINE u32 partial_sums() const { return input(kStages) + kBarrierBytes; }
};

// This block's share of the problem. The blocks of a cluster take neighbouring tiles, or slices of one tile's depth.
struct Work {
  const Operands& p;
  int rank, cluster, clusters, row_tiles, tiles, first_step, steps;

  INLINE explicit Work(const Operands& operands)
      : p(operands),
        rank(blockIdx.x % kCluster),
        cluster(blockIdx.x / kCluster),
        clusters(gridDim.x / kCluster),
        row_tiles((tiled_rows(p) + kTileRows * kRowBlocks - 1) / (kTileRows * kRowBlocks)),
        tiles(kPersistent ? (row_tiles * kColumnTiles - cluster + clusters - 1) / clusters : 1),
        first_step(kSteps * (rank % kSplit) / kSplit),
        steps(kSteps % kSplit == 0 ? kSteps / kSplit : kSteps * (rank % kSplit + 1) / kSplit - first_step) {}

  static constexpr int kColumnTiles =
      (kTiledColumns + kTileColumns * kColumnBlocks - 1) / (kTileColumns * kColumnBlocks);
  INLINE int row_block() const { return rank / kColumnBlocks % kRowBlocks; }
  INLINE int column_block() const { return rank % kColumnBlocks; }

  // The first row and column of this block's n-th tile. Tiles run across bands of kBand rows of tiles, so that
  // blocks running together share both operands in L2.
  INLINE int2 corner(int n) const {
    const u32 tile = in_order(p, cluster + n * clusters, row_tiles * kColumnTiles),
              band = tile / (kBand * kColumnTiles), inside = tile % (kBand * kColumnTiles);
    const u32 height = kBand == 1 ? 1 : min(kBand, row_tiles - band * kBand);
    return {int((band * kBand + inside % height) * kRowBlocks + row_block()) * kTileRows,
            int(inside / height * kColumnBlocks + column_block()) * kTileColumns};
  }
};
