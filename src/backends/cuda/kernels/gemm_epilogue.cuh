// What gemm.cuh does with a tile's accumulators: adds up split parts, applies a norm, and runs the group's program.
#pragma once

#include "gemm_norm.cuh"
#include "gemm_tiles.cuh"

INLINE void read_chunk(const Sums& sums, int chunk, float (&values)[kWidth]) {
  read_columns(sums[chunk % kChunkRows / 2], chunk % 2, chunk / kChunkRows, values);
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

// What the epilogue reads for a chunk's columns. A normalised product is (raw - mean * the column's sum) * factor.
template <bool Centred>
struct ColumnData {
  Epilogue::Column loaded;
  Pack<float, kWidth> sums;
};
template <>
struct alignas(4) alignas(Epilogue::Column) ColumnData<false> {
  Epilogue::Column loaded;
};

template <class T>
INLINE T from_lane(const T& value, int lane) {
  struct Words {
    u32 at[sizeof(T) / 4];
  };
  Words words = __builtin_bit_cast(Words, value);
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; ++i) words.at[i] = __shfl_sync(~0u, words.at[i], lane);
  return __builtin_bit_cast(T, words);
}

// Its loads go out before the products, so that their latency is hidden. Rows and columns past the end are clamped,
// and only stores are guarded: branches would keep the chunks from overlapping.
struct TileEpilogue {
  using Columns = ColumnData<kCentred>;
  static constexpr int kGroups = kChunks / kChunkRows;
  static constexpr int kColumnRegisters = sizeof(Columns) / 4, kElementRegisters = sizeof(Epilogue::Element) / 4;
  // For a wide tile each lane holds one chunk's column data and passes it round, which saves registers.
  static constexpr bool kPassesColumns =
      kGroups * kColumnRegisters > 24 || kGroups* kColumnRegisters > kSpareRegisters / 3;
  static constexpr int kHeldColumns = kPassesColumns ? 1 : kGroups;
  static constexpr int kLeft = kSpareRegisters - (kHeldColumns + kPassesColumns) * kColumnRegisters -
                               kChunkRows * (int(sizeof(Epilogue::Row)) / 4 + 2 * kNormalises + kWritesStatistics);
  static constexpr int kRunRegisters = kReadsStatistics ? kChunkRows * sizeof(RowRuns) / 4 : 0;
  static constexpr bool kHoldsRuns = kRunRegisters <= 12 || kRunRegisters + kChunks * kElementRegisters <= kLeft;
  // Chunks that do not fit are loaded as earlier ones free their registers.
  static constexpr int kFitting = kElementRegisters == 0 ? kChunks : kLeft / kElementRegisters;
  static constexpr int kEarly = kFitting < 1 ? 1 : kFitting < kChunks ? kFitting : kChunks;
  static constexpr int kFreedByEach = kElementRegisters == 0 ? 1 : 1 + kWidth / kElementRegisters;
  static constexpr bool kWholeColumns = kGroupColumns % (kTileColumns * kColumnBlocks) == 0;

  const Operands& p;
  Exchange exchange;
  int first_row, first_column, end_column;
  Columns columns[kHeldColumns];
  Epilogue::Row of_rows[kChunkRows];
  Epilogue::Element elements[kChunks];
  RowRuns runs[kChunkRows];
  RowMoments gathered[kChunkRows];
  float2 moments[kChunkRows];
  RunQuarter quarters[kChunkRows];

  INLINE int tiled_row(int chunk) const { return first_row + chunk % kChunkRows / 2 * 64 + chunk % 2 * 8; }
  INLINE int wanted_row(int chunk) const { return tiled_row(chunk) - tiled_row(chunk) / tiled_width(p) * kSkipped; }
  INLINE bool has_row(int chunk) const {
    const bool is_skipped = kSkipped > 0 && tiled_row(chunk) % tiled_width(p) >= output_width(p);
    return kWholeRows || (tiled_row(chunk) < tiled_rows(p) && !is_skipped);
  }
  INLINE int row(int chunk) const { return kWholeRows ? wanted_row(chunk) : min(wanted_row(chunk), rows(p) - 1); }
  // Pieces of kWidth columns are counted across the tile.
  static INLINE int piece_of(int chunk) { return chunk / kChunkRows * 4 + threadIdx.x % 4; }
  INLINE bool has_column(int piece) const { return kWholeColumns || first_column + piece * kWidth < end_column; }
  INLINE int column(int piece) const { return has_column(piece) ? first_column + piece * kWidth : 0; }

  template <class Data>
  INLINE void load_columns(Data& data, int piece) const {
    data.loaded = Epilogue::load_column(p, column(piece));
    if constexpr (kCentred) data.sums = load_pack<kWidth>(column_sums(p) + column(piece));
  }

  INLINE void read_elements(int first, int end) {
#pragma unroll
    for (int chunk = first; chunk < end; ++chunk) {
      if (exchange.owns(chunk)) elements[chunk] = Epilogue::load_element(p, row(chunk), column(piece_of(chunk)));
    }
  }

  INLINE void find_moments() {
#pragma unroll
    for (int i = 0; i < kChunkRows; ++i) {
      if constexpr (kReadsStatistics) gathered[i].add_runs(runs[i]);
      moments[i] = gathered[i].finish();
    }
  }

  INLINE void read_early() {
#pragma unroll
    for (int i = 0; i < kChunkRows; ++i) {
      if constexpr (kReadsStatistics) runs[i].read(input_statistics(p) + i64(row(i)) * kInputRuns);
      of_rows[i] = Epilogue::load_row(p, row(i));
    }
#pragma unroll
    for (int group = 0; group < kHeldColumns; ++group) {
      load_columns(columns[group],
                   kPassesColumns ? min(threadIdx.x % 32, 4 * kGroups - 1) : piece_of(group * kChunkRows));
    }
    read_elements(0, kEarly);
    if constexpr (kReadsStatistics && !kHoldsRuns) find_moments();
  }

  template <class Data>
  INLINE void finish_chunk(const Sums& sums, int chunk, const Data& data) {
    float values[kWidth];
    read_chunk(sums, chunk, values);
    exchange.add_parts(chunk, values);
    const float2 of_row = moments[chunk % kChunkRows];
#pragma unroll
    for (int i = 0; kNormalises && i < kWidth; ++i) {
      if constexpr (kCentred) values[i] -= of_row.x * data.sums[i];
      values[i] *= op_max(of_row.y, 0.0f);
    }
    const int piece = piece_of(chunk);
    const bool inside = has_row(chunk) && has_column(piece);
    const Epilogue::Loaded loaded{data.loaded, of_rows[chunk % kChunkRows], elements[chunk]};
    const Vector<float, kWidth> stored = Epilogue::finish(p, row(chunk), column(piece), loaded, values, inside);
    if constexpr (kWritesStatistics) {
      constexpr int kGroupsInRun = RunQuarter::kLength / kWidth;
      const int group = chunk / kChunkRows % kGroupsInRun;
      quarters[chunk % kChunkRows].add(stored, group == 0);
      if (group < kGroupsInRun - 1) return;
      const float2 measured = quarters[chunk % kChunkRows].finish();
      float2* to = result_statistics(p) + (Offset(row(chunk)) * kColumns + column(piece)) / kResultRun;
      store_pack_if(inside && threadIdx.x % 4 == 0, &to->x, {measured.x, measured.y});
    }
  }

  INLINE void finish(const Sums& sums) {
    if constexpr (kSplit > 1) exchange.send_parts(sums);
    if constexpr (kGathers || (kReadsStatistics && kHoldsRuns)) find_moments();
    Columns current;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk % kChunkRows == 0) {
        current = columns[chunk / kChunkRows % kHeldColumns];
        if constexpr (kPassesColumns) current = from_lane(current, piece_of(chunk));
      }
      if (exchange.owns(chunk)) finish_chunk(sums, chunk, current);
      read_elements(kEarly + chunk * kFreedByEach, min(kEarly + (chunk + 1) * kFreedByEach, kChunks));
    }
#pragma unroll
    for (int i = 0; kWritesMoments && i < kChunkRows; ++i) {
      if (exchange.rank % kSplit == 0 && first_column + piece_of(0) == 0 && has_row(i)) {
        moments_of(p)[row(i)] = {moments[i].x, fabsf(moments[i].y)};
      }
    }
  }
};
