// MatMul and Conv with constant weights on Hopper. One warp streams tiles of both operands into a ring of stages in
// shared memory; warpgroups multiply them and run the epilogue straight from their registers.
//
// Included after Operands, Epilogue, Sum, mma(), and the constants and size functions that gemm_tactics.cpp writes.
// gemm_weights.hpp describes the weights.
#pragma once

#include "gemm_epilogue.cuh"

// The first of a step's taps, counted across the whole filter.
INLINE u32 tap_of(u32 step) { return step / kStepsPerTap * kTaps; }

INLINE void load_weights(const Operands& p, const Work& work, SharedMemory shared, int stage, int column, int step) {
  constexpr int kShare = kTapBytes / kRowBlocks;
  constexpr u16 kFirstColumnOfBlocks = ((1 << kSharingBlocks) - 1) / ((1 << kColumnBlocks) - 1);
  // A tile wholly past the last column only keeps its cluster in step, so any weights will do.
  const u32 first = kTaps == 1 ? step : tap_of(step) * kStepsPerTap + step % kStepsPerTap;
  const char* tile = weights(p) + (i64(first) * kPackedColumns + (column < kTiledColumns ? column : 0)) * kStepBytes;
  const int share = work.row_block() * kShare;
  barrier_expect(shared.full(stage), kStageBytes);
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    load_bytes<(kRowBlocks > 1)>(shared.weights(stage) + tap * kTapBytes + share,
                                 tile + i64(tap) * kStepsPerTap * kPackedColumns * kStepBytes + share, kShare,
                                 shared.full(stage), kFirstColumnOfBlocks << work.column_block());
  }
}

INLINE void prefetch_upcoming(const Arguments& arguments, const Work& work) {
  const u32 blocks = kSpread ? work.row_tiles * Work::kColumnTiles * kCluster : gridDim.x;
  const u32 share = (arguments.upcoming_bytes / blocks + 127) / 128 * 128, start = blockIdx.x * share;
  if (start < arguments.upcoming_bytes)
    prefetch_to_l2(arguments.upcoming + start, min(share, arguments.upcoming_bytes - start));
}

INLINE void produce(const Arguments& arguments, const Work& work, SharedMemory shared) {
  constexpr int kShareRows = kTileRows / kColumnBlocks;
  constexpr bool kMulticast = kColumnBlocks > 1;
  const Operands& p = arguments.operands;
  const u16 blocks = ((1 << kColumnBlocks) - 1) << work.row_block() * kColumnBlocks;
  const int early = min(kStages, work.steps);
  prefetch_tensor_map(arguments.input);
  for (int step = 0; step < early; ++step)
    load_weights(p, work, shared, step, work.corner(0).y, work.first_step + step);
  prefetch_upcoming(arguments, work);

  int stage = 0, lap = 0;
  for (int n = 0; n < work.tiles; ++n) {
    const int2 corner = work.corner(n);
    const int row = corner.x + work.column_block() * kShareRows;
    // A map of groups takes no window past the last image.
    const Window window(p, kConvGroups > 1 ? min(row, tiled_rows(p) - 1) : row);
    if (n == 0)
      wait_for_previous_after(u64(&arguments.input) | u32(kIsConv ? window.image | window.top | window.left : row));
    constexpr int kUnroll = kPersistent ? 1 : kStages;
#pragma unroll kUnroll
    for (int i = 0; i < work.steps; ++i) {
      const u32 step = work.first_step + i, to = shared.input(stage) + work.column_block() * kShareRows * kStepBytes;
      if (lap > 0) barrier_wait(shared.empty(stage), (lap - 1) & 1);
      if (n > 0 || i >= early) load_weights(p, work, shared, stage, corner.y, step);
      if constexpr (kIsConv) {
        const u32 tap = tap_of(step);
        const int4 at = {int(step % kStepsPerTap * kStepElements), window.left, window.top, window.image};
        const u16 across = tap % kKernelWidth * kDilationX, down = tap / kKernelWidth * kDilationY;
        if constexpr (kGroupsOfLines) {
          load_tap(to, arguments.input, {at.x, at.y, at.w, group_of(corner.y)}, across, 0, shared.full(stage));
        } else if constexpr (kConvGroups > 1) {
          load_group_tap(to, arguments.input, at, group_of(corner.y), across, down, shared.full(stage));
        } else {
          load_tap<kMulticast>(to, arguments.input, at, across, down, shared.full(stage), blocks);
        }
      } else {
        load_box<kMulticast>(to, arguments.input, int2{int(step * kStepElements), row}, shared.full(stage), blocks);
      }
      if (++stage == kStages) stage = 0, ++lap;
    }
  }
}

// A consumer's place in the ring of stages.
struct Cursor {
  int stage = 0, parity = 0;
  int refills;  // how many more stages the producer will wait for

  INLINE void skip(int steps) {
    const u32 position = stage + steps;
    stage = position % kStages;
    parity ^= position / kStages & 1;
    refills -= steps;
  }
  INLINE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
  // Frees the stage before this one. One that will not be filled again is left, so that no block is sent a signal
  // after it has exited.
  INLINE void release(SharedMemory shared) {
    const int lane = threadIdx.x % 32;
    const u32 barrier = shared.empty(stage == 0 ? kStages - 1 : stage - 1);
    if (refills-- <= 0 || lane >= kSharingBlocks) return;
    if constexpr (kSharingBlocks > 1) {
      barrier_arrive_remote(in_block(barrier, lane));
    } else {
      barrier_arrive(barrier);
    }
  }
};

INLINE void multiply(const Work& work, SharedMemory shared, int warp, int n, Cursor& cursor, Sums& sums,
                     RowMoments (&moments)[kChunkRows]) {
  // A short product is unrolled, since the loop's own instructions would take longer than its small wgmmas.
  // Large ones gain nothing by that, and would take the assembler many seconds.
  constexpr int kMostSteps = (kSteps + kSplit - 1) / kSplit;
  constexpr bool kIsSmall = kMostSteps * kTaps <= 24 && kSlabs * kTileColumns < 128;
  constexpr int kUnroll = kIsSmall && !kPersistent && !kGathers ? kMostSteps : 1;
  const int warpgroup = warp / 4, slabs = warpgroup % kReaders * kSlabs * 64 * kStepBytes;
  const u64 first_a = matrix_descriptor(shared.input(0) + slabs, kStepBytes),
            first_b = matrix_descriptor(shared.weights(0), kStepBytes);
  // Alternating warpgroups take turns on the tensor cores, so that one's epilogue hides behind the other's products.
  if (kAlternate && n > 0) named_barrier_wait(1 + warpgroup, 256);
  const auto take_step = [&](int step) {
    const u32 offset = cursor.stage * (kStageBytes / 16);
    barrier_wait(shared.full(cursor.stage), cursor.parity);
    mma_begin();
#pragma unroll
    for (int i = 0; i < kTaps * kStepBytes / 32; ++i) {
      // The swizzle goes by address, so a tap may start at any row.
      const int tap = i * 32 / kStepBytes, depth = i * 32 % kStepBytes;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        mma(sums[slab], moved(first_a, offset + ((slab * 64 + tap * kDilationX) * kStepBytes + depth) / 16),
            moved(first_b, offset + (tap * kTapBytes + depth) / 16), step > 0 || i > 0);
      }
    }
    mma_commit();
    mma_wait<1>();
    if (step > 0) cursor.release(shared);
    if constexpr (kGathers) {
      const u32 first_row = shared.input(cursor.stage) + slabs + (warp % 4 * 16 + threadIdx.x % 32 / 4) * kStepBytes;
#pragma unroll
      for (int row = 0; row < kChunkRows; ++row)
        moments[row].gather(first_row + (row / 2 * 64 + row % 2 * 8) * kStepBytes, step);
      __syncwarp();
    }
    cursor.advance();
  };
  // With the first step apart, the assembler sees that it reads no sums, and lets the epilogue reuse their registers.
  take_step(0);
#pragma unroll kUnroll
  for (int step = 1; step < kMostSteps; ++step) {
    if (kSteps % kSplit != 0 && step == work.steps) break;
    take_step(step);
  }
  if (kAlternate && n + 1 < work.tiles) named_barrier_arrive(1 + (warpgroup + 1) % kWarpgroups, 256);
  mma_wait<0>();
#pragma unroll
  for (auto& slab : sums) pin_registers(slab);
  cursor.release(shared);
  // It keeps the assembler from putting that release off until the epilogue.
  if constexpr (kPersistent) __syncwarp();
}

INLINE void consume(const Operands& p, const Work& work, SharedMemory shared, int warp) {
  const int warpgroup = warp / 4;
  Cursor cursor{.refills = work.tiles * work.steps - kStages};
  if (kAlternate && warpgroup > 0) cursor.skip(work.steps);
  for (int n = kAlternate ? warpgroup : 0; n < work.tiles; n += kAlternate ? kWarpgroups : 1) {
    const int2 corner = work.corner(n);
    const int first_row = corner.x + warpgroup % kReaders * kSlabs * 64 + warp % 4 * 16 + threadIdx.x % 32 / 4;
    TileEpilogue epilogue{p, Exchange{shared, work.rank, warp}, first_row, column_of(corner.y),
                          (group_of(corner.y) + 1) * kGroupColumns};
    if (n < kWarpgroups) wait_for_previous_after(any_address(p) | u32(first_row | corner.y));
    epilogue.read_early();
    Sums sums;
    multiply(work, shared, warp, n, cursor, sums, epilogue.gathered);
    if constexpr (kAlternate) cursor.skip(work.steps);
    epilogue.finish(sums);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    gemm(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  const SharedMemory shared{shared_address(shared_bytes)};
  const Work work(arguments.operands);
  const int warp = warp_index();
  let_next_start();
  if (kSpread && work.cluster >= work.row_tiles * Work::kColumnTiles) return wait_for_previous();
  if (threadIdx.x < kStages) {
    barrier_init(shared.full(threadIdx.x), 1);
    barrier_init(shared.empty(threadIdx.x), 4 * kReaders * kSharingBlocks);
    if (kSplit > 1 && threadIdx.x == 0) barrier_init(shared.received(), 1);
    fence_barrier_init();
  }
  __syncthreads();
  if (kSplit > 1 && threadIdx.x == 0) barrier_expect(shared.received(), Exchange::bytes_for(work.rank));
  if constexpr (kCluster > 1) cluster_sync();

  if (warp >= 4 * kWarpgroups) {
    if constexpr (kClaimedRegisters > 0) release_registers<kProducerRegisters>();
    if (warp == 4 * kWarpgroups && elect_one()) produce(arguments, work, shared);
  } else {
    if constexpr (kClaimedRegisters > 0) claim_registers<kClaimedRegisters>();
    consume(arguments.operands, work, shared, warp);
  }
}
