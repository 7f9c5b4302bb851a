// MatMul and Conv with constant weights on Hopper. One warp streams tiles of both operands into a ring of stages in
// shared memory; warpgroups multiply them and run the epilogue straight from their registers.
//
// Included after Operands, Epilogue, mma(), and the constants and size functions that gemm_tactics.cpp writes.
// Weights are packed as [step][column][128 bytes], already swizzled, and with their columns so ordered that each
// thread's accumulators are runs of Epilogue::kWidth neighbours.
#pragma once

#include "gemm_norm.cuh"
#include "hopper.cuh"

constexpr int kWidth = Epilogue::kWidth;
constexpr int kStepBytes = 128;  // of depth
constexpr int kStageBytes = (kTileRows + kTileColumns) * kStepBytes;
constexpr int kCluster = kRowBlocks * kColumnBlocks * kSplit;
constexpr int kSharingBlocks = kRowBlocks * kColumnBlocks;   // that feed each other's stages
constexpr int kReaders = kAlternate ? 1 : kWarpgroups;       // warpgroups that read each stage
constexpr int kSlabs = kTileRows / 64 / kReaders;            // of 64 rows, for one warpgroup
constexpr bool kGathers = kNormalises && !kReadsStatistics;  // it finds the rows' moments from the stages
// A chunk is kWidth columns of one row, in one thread.
constexpr int kChunkRows = 2 * kSlabs, kChunks = kChunkRows * kTileColumns / (4 * kWidth);

using Sums = float[kSlabs][kTileColumns / 2];

struct Arguments {
  TensorMap input;
  Operands operands;
  const char* upcoming;
  u32 upcoming_bytes;
};

struct SharedMemory {
  u32 base;
  INLINE u32 input(int stage) const { return base + stage * kStageBytes; }
  INLINE u32 weights(int stage) const { return input(stage) + kTileRows * kStepBytes; }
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
        row_tiles((rows(p) + kTileRows * kRowBlocks - 1) / (kTileRows * kRowBlocks)),
        tiles(kPersistent ? (row_tiles * kColumnTiles - cluster + clusters - 1) / clusters : 1),
        first_step(kSteps * (rank % kSplit) / kSplit),
        steps(kSteps % kSplit == 0 ? kSteps / kSplit : kSteps * (rank % kSplit + 1) / kSplit - first_step) {}

  static constexpr int kColumnTiles = (kColumns + kTileColumns * kColumnBlocks - 1) / (kTileColumns * kColumnBlocks);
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

INLINE void load_weights(const Operands& p, const Work& work, SharedMemory shared, int stage, int column, int step) {
  constexpr int kShare = kTileColumns * kStepBytes / kRowBlocks;
  constexpr u16 kFirstColumnOfBlocks = ((1 << kSharingBlocks) - 1) / ((1 << kColumnBlocks) - 1);
  // A tile wholly past the last column only keeps its cluster in step, so any weights will do.
  const char* tile = weights(p) + (i64(step) * kPackedColumns + (column < kColumns ? column : 0)) * kStepBytes;
  const int share = work.row_block() * kShare;
  barrier_expect(shared.full(stage), kStageBytes);
  load_bytes<(kRowBlocks > 1)>(shared.weights(stage) + share, tile + share, kShare, shared.full(stage),
                               kFirstColumnOfBlocks << work.column_block());
}

// Where the window of a convolution's output row starts.
INLINE int4 window_of(const Operands& p, u32 row) {
  const u32 line = row / u32(output_width(p));
  return {0, int(row % u32(output_width(p))) * kStrideX - kPadX, int(line % u32(output_height(p))) * kStrideY - kPadY,
          int(line / u32(output_height(p)))};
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
    int4 window = window_of(p, row);
    if (n == 0) wait_for_previous_after(u64(&arguments.input) | u32(kIsConv ? window.y | window.z | window.w : row));
    for (int i = 0; i < work.steps; ++i) {
      const u32 step = work.first_step + i, to = shared.input(stage) + work.column_block() * kShareRows * kStepBytes;
      if (lap > 0) barrier_wait(shared.empty(stage), (lap - 1) & 1);
      if (n > 0 || i >= early) load_weights(p, work, shared, stage, corner.y, step);
      if constexpr (kIsConv) {
        const u32 tap = step / kStepsPerTap;
        window.x = step % kStepsPerTap * kStepElements;
        load_tap<kMulticast>(to, arguments.input, window, tap % kKernelWidth * kDilationX,
                             tap / kKernelWidth * kDilationY, shared.full(stage), blocks);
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
  constexpr int kMostSteps = (kSteps + kSplit - 1) / kSplit;
  constexpr int kUnroll = kPersistent || kGathers || kMostSteps > 24 ? 1 : kMostSteps;
  const int warpgroup = warp / 4, slabs = warpgroup % kReaders * kSlabs * 64 * kStepBytes;
  const u64 first_a = matrix_descriptor(shared.input(0) + slabs), first_b = matrix_descriptor(shared.weights(0));
  // Alternating warpgroups take turns on the tensor cores, so that one's epilogue hides behind the other's products.
  if (kAlternate && n > 0) named_barrier_wait(1 + warpgroup, 256);
#pragma unroll kUnroll
  for (int step = 0; step < kMostSteps; ++step) {
    if (kSteps % kSplit != 0 && step == work.steps) break;
    const u32 offset = cursor.stage * (kStageBytes / 16);
    barrier_wait(shared.full(cursor.stage), cursor.parity);
    mma_begin();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        mma(sums[slab], moved(first_a, offset + slab * 512 + 2 * k), moved(first_b, offset + 2 * k), step > 0 || k > 0);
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
  }
  if (kAlternate && n + 1 < work.tiles) named_barrier_arrive(1 + (warpgroup + 1) % kWarpgroups, 256);
  mma_wait<0>();
#pragma unroll
  for (auto& slab : sums) pin_registers(slab);
  cursor.release(shared);
}

INLINE void read_chunk(const Sums& sums, int chunk, float (&values)[kWidth]) {
  const int row = chunk % kChunkRows, first = chunk / kChunkRows * 2 * kWidth + row % 2 * 2;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = sums[row / 2][first + i / 2 * 4 + i % 2];
}

// Where the depth is split, the blocks deal out each warp's chunks in turn, and a chunk's owner adds up its parts.
struct Exchange {
  static constexpr int kUnits = 4 * kWarpgroups * kChunks, kUnitBytes = 32 * kWidth * 4;
  SharedMemory shared;
  int rank, warp;

  static INLINE int bytes_for(int rank) { return (kUnits - rank + kSplit - 1) / kSplit * (kSplit - 1) * kUnitBytes; }
  INLINE u32 unit(int chunk) const { return chunk * 4 * kWarpgroups + (warp + chunk) % (4 * kWarpgroups); }
  INLINE int owner(int chunk) const { return unit(chunk) % kSplit; }
  INLINE bool owns(int chunk) const { return kSplit == 1 || owner(chunk) == rank; }
  INLINE u32 address(int chunk, int part, int quad) const {
    return shared.partial_sums() + (unit(chunk) / kSplit * (kSplit - 1) + part) * kUnitBytes + quad * 512 +
           threadIdx.x % 32 * 16;
  }

  INLINE void send_parts(const Sums& sums) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (owns(chunk)) continue;
      float values[kWidth];
      read_chunk(sums, chunk, values);
      const int to = owner(chunk);
#pragma unroll
      for (int i = 0; i < kWidth; i += 4) {
        send(in_block(address(chunk, rank - (rank > to), i / 4), to),
             {values[i], values[i + 1], values[i + 2], values[i + 3]}, in_block(shared.received(), to));
      }
    }
    barrier_wait(shared.received(), 0);
  }

  INLINE void add_parts(int chunk, float (&values)[kWidth]) const {
#pragma unroll
    for (int part = 0; part < kSplit - 1; ++part) {
#pragma unroll
      for (int i = 0; i < kWidth; i += 4) {
        const float4 more = load_shared<float4>(address(chunk, part, i / 4));
        values[i] += more.x, values[i + 1] += more.y, values[i + 2] += more.z, values[i + 3] += more.w;
      }
    }
  }
};

// What the epilogue reads for one chunk. A normalised row's product is (raw - mean * the column's sum) * factor.
struct Early {
  Epilogue::Loaded loaded;
  Pack<float, kWidth> column_sums;
};

// A template only so that the branch not taken is not compiled.
template <class Program = Epilogue>
INLINE void finish(const Operands& p, int row, int column, bool inside, const Epilogue::Loaded& loaded,
                   const float (&values)[kWidth]) {
  if constexpr (kWritesStatistics) {
    Vector<float, kWidth> stored = {};
    if (inside) stored = Program::finish(p, row, column, loaded, values);
    const float2 measured = measure_run(stored);
    if (inside && threadIdx.x % 4 == 0) result_statistics(p)[(Offset(row) * kColumns + column) / kRun] = measured;
  } else if (inside) {
    Program::finish(p, row, column, loaded, values);
  }
}

INLINE void consume(const Operands& p, const Work& work, SharedMemory shared, int warp) {
  // As many chunks as registers allow read their other operands before the products, and the rest that far ahead.
  constexpr int kColumnBytes = Epilogue::kColumnBytes + (kCentred ? 4 * kWidth : 0);
  constexpr int kNormRegisters = kNormalises || kWritesStatistics ? 3 * kChunkRows + 4 : 0;
  constexpr int kFitting =
      ((kSpareRegisters - kNormRegisters) * 4 - kColumnBytes) / (Epilogue::kOtherBytes + kColumnBytes / kChunkRows + 1);
  constexpr int kAhead = kFitting < 1 ? 1 : kFitting < kChunks ? kFitting : kChunks;
  constexpr bool kWholeColumns = kColumns % (kTileColumns * kColumnBlocks) == 0;
  const int warpgroup = warp / 4, lane = threadIdx.x % 32;
  const Exchange exchange{shared, work.rank, warp};
  Cursor cursor{.refills = work.tiles * work.steps - kStages};
  if (kAlternate && warpgroup > 0) cursor.skip(work.steps);
  for (int n = kAlternate ? warpgroup : 0; n < work.tiles; n += kAlternate ? kWarpgroups : 1) {
    const int2 corner = work.corner(n);
    const int first_row = corner.x + warpgroup % kReaders * kSlabs * 64 + warp % 4 * 16 + lane / 4;
    const auto row = [&](int chunk) { return first_row + chunk % kChunkRows / 2 * 64 + chunk % 2 * 8; };
    const auto column = [&](int chunk) { return corner.y + (chunk / kChunkRows * 4 + lane % 4) * kWidth; };
    const auto has_row = [&](int chunk) { return kWholeRows || row(chunk) < rows(p); };
    // Clamped, not skipped, so that the compiler can share one load of a bias between rows.
    const auto load = [&](int chunk) {
      const int nearest = kWholeColumns ? column(chunk) : min(column(chunk), (kColumns - 1) / kWidth * kWidth);
      Early early{Epilogue::load(p, has_row(chunk) ? row(chunk) : rows(p) - 1, nearest)};
      if constexpr (kCentred) early.column_sums = load_pack<kWidth>(column_sums(p) + nearest);
      return early;
    };

    if (n < kWarpgroups) wait_for_previous_after(any_address(p) | u32(first_row | corner.y));
    Early early[kChunks];
#pragma unroll
    for (int chunk = 0; chunk < kAhead; ++chunk) {
      if (exchange.owns(chunk)) early[chunk] = load(chunk);
    }
    Sums sums;
    RowMoments gathered[kChunkRows];
    float2 moments[kChunkRows];
    const auto finish_moments = [&] {
#pragma unroll
      for (int chunk = 0; chunk < kChunkRows; ++chunk) moments[chunk] = gathered[chunk].finish();
    };
#pragma unroll
    for (int chunk = 0; kReadsStatistics && chunk < kChunkRows; ++chunk) {
      gathered[chunk].read(input_statistics(p) + i64(has_row(chunk) ? row(chunk) : rows(p) - 1) * (kChannels / kRun));
    }
    if constexpr (kReadsStatistics) finish_moments();
    multiply(work, shared, warp, n, cursor, sums, gathered);
    if constexpr (kAlternate) cursor.skip(work.steps);
    if constexpr (kSplit > 1) exchange.send_parts(sums);
    if constexpr (kGathers) finish_moments();
#pragma unroll
    for (int chunk = 0; kWritesMoments && chunk < kChunkRows; ++chunk) {
      if (work.rank % kSplit == 0 && column(0) == 0 && has_row(chunk)) moments_of(p)[row(chunk)] = moments[chunk];
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (exchange.owns(chunk)) {
        float values[kWidth];
        read_chunk(sums, chunk, values);
        exchange.add_parts(chunk, values);
#pragma unroll
        for (int i = 0; kNormalises && i < kWidth; ++i) {
          const float2 of_row = moments[chunk % kChunkRows];
          values[i] = (kCentred ? values[i] - of_row.x * early[chunk].column_sums[i] : values[i]) * of_row.y;
        }
        finish(p, row(chunk), column(chunk), has_row(chunk) && (kWholeColumns || column(chunk) < kColumns),
               early[chunk].loaded, values);
      }
      if (chunk + kAhead < kChunks && exchange.owns(chunk + kAhead)) early[chunk + kAhead] = load(chunk + kAhead);
    }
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
    if (kSplit > 1 && threadIdx.x == 0) {
      barrier_init(shared.received(), 1);
      barrier_expect(shared.received(), Exchange::bytes_for(work.rank));
    }
    fence_barrier_init();
  }
  __syncthreads();
  if constexpr (kCluster > 1) cluster_sync();

  if (warp >= 4 * kWarpgroups) {
    if constexpr (kClaimedRegisters > 0) release_registers<kProducerRegisters>();
    if (warp == 4 * kWarpgroups && elect_one()) produce(arguments, work, shared);
  } else {
    if constexpr (kClaimedRegisters > 0) claim_registers<kClaimedRegisters>();
    consume(arguments.operands, work, shared, warp);
  }
}
