// Conv of an image of up to four channels, in any layout, on Hopper. A pixel is too narrow for the copy engine, so a
// block stages a patch itself, as pixels of four channels, and each thread takes its part of the matrix operand from
// there. A warp has sixteen columns of results, and moves down kPasses rows, keeping the lines that they share.
// Several blocks share a multiprocessor, and hide each other's loads.
// Where it pools, only the greatest of each 3 by 3 results is stored, through the program Pooled.
//
// Included after Operands, Epilogue, Pooled, Element, mma(), and the constants and size functions that image_conv.cpp
// writes.
#pragma once

#include "hopper.cuh"

using Pixel = Vector<Element, 4>;
constexpr int kThreads = 128, kWidth = Epilogue::kWidth, kGroups = kTileColumns / (4 * kWidth);
// A wgmma takes 32 bytes of neighbouring taps, eight from each thread of a quad.
constexpr int kTaps = 32 / sizeof(Pixel), kInLine = (kKernelWidth + kTaps - 1) / kTaps;
constexpr int kProducts = kKernelHeight * kInLine, kSteps = (kProducts + 3) / 4, kStepBytes = kTileColumns * 128;
constexpr int kLines = (kPasses - 1) * kStrideY + (kKernelHeight - 1) * kDilationY + 1;  // that one warp reads

// How far apart the warps' rows and the blocks' columns lie, and how many results those leave.
constexpr int kWarpRows = kPools ? kPasses - 1 : kPasses, kBlockColumns = kPools ? 14 : 16, kShrink = kPools ? 2 : 1;

// The column of a thread's upper or lower row of the matrix. Pooling wants the two side by side.
INLINE int column_in_tile(int lower) {
  const int quad = threadIdx.x % 32 / 4;
  return kPools ? 2 * quad + lower : quad + 8 * lower;
}

struct Shared {
  char weights[kSteps * kStepBytes];
  Pixel patch[kPatchHeight * kPatchWidth];
  u64 landed;
};

// The first position of a block's share of the convolution.
struct Corner {
  int image, y, x;

  static INLINE u32 across(const Operands& p) {
    return (kShrink * result_width(p) + kBlockColumns - 1) / kBlockColumns;
  }
  static INLINE u32 down(const Operands& p) {
    return (kShrink * result_height(p) + 4 * kWarpRows - 1) / (4 * kWarpRows);
  }
  INLINE Corner(const Operands& p, u32 tile)
      : image(tile / across(p) / down(p)),
        y(tile / across(p) % down(p) * 4 * kWarpRows - kPoolPad),
        x(tile % across(p) * kBlockColumns - kPoolPad) {}
};

INLINE float for_tensor_cores(float x) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}
template <class Half>
INLINE Half for_tensor_cores(Half x) {
  return x;
}

INLINE void stage_patch(const Operands& p, const Corner& corner, Shared& shared) {
  constexpr int kPixels = kPatchHeight * kPatchWidth, kRounds = (kPixels + kThreads - 1) / kThreads;
  constexpr int kBatches = (kRounds + 11) / 12, kAtOnce = (kRounds + kBatches - 1) / kBatches;
#pragma unroll 1
  for (int first = threadIdx.x; first < kPixels; first += kAtOnce * kThreads) {
    Pixel pixels[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const u32 at = first + i * kThreads;
      const int y = corner.y * kStrideY - kPadY + at / kPatchWidth, x = corner.x * kStrideX - kPadX + at % kPatchWidth;
      const bool inside = at < kPixels && u32(y) < u32(height(p)) && u32(x) < u32(width(p));
#pragma unroll
      for (int channel = 0; channel < kChannels; ++channel) {
        if (inside) pixels[i].at[channel] = *element(p, corner.image, y, x, channel);
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
#pragma unroll
      for (int channel = 0; channel < kChannels; ++channel)
        pixels[i].at[channel] = for_tensor_cores(pixels[i].at[channel]);
      if (first + i * kThreads < kPixels) shared.patch[first + i * kThreads] = pixels[i];
    }
  }
}

// Taps past the kernel's width read nothing, so no pixel outside a window can reach its result.
INLINE void load_line(const Shared& shared, int line, u32 (&operands)[kInLine][4]) {
  const int lane = threadIdx.x % 32, tap = lane % 4 * kTaps / 4;
  const Pixel* start = shared.patch + (threadIdx.x / 32 * kWarpRows * kStrideY + line) * kPatchWidth + tap * kDilationX;
#pragma unroll
  for (int i = 0; i < 2 * kInLine; ++i) {
    const int product = i / 2, lower = i % 2;
    const auto* words =
        reinterpret_cast<const uint2*>(start + product * kTaps * kDilationX + column_in_tile(lower) * kStrideX);
    const uint2 own = product * kTaps + tap < kKernelWidth ? words[lane % (4 / kTaps)] : uint2{0, 0};
    operands[product][lower] = own.x;
    operands[product][2 + lower] = own.y;
  }
}

// The first of a warp's rows of results that reads a line, or kPasses where none does.
constexpr __device__ int first_reader(int line) {
  for (int pass = 0; pass < kPasses; ++pass) {
    const int down = line - pass * kStrideY;
    if (down >= 0 && down % kDilationY == 0 && down / kDilationY < kKernelHeight) return pass;
  }
  return kPasses;
}

template <int Pass, int Line = 0>
INLINE void load_new_lines(const Shared& shared, u32 (&lines)[kLines][kInLine][4]) {
  if constexpr (first_reader(Line) == Pass) {
    load_line(shared, Line, lines[Line]);
#pragma unroll
    for (auto& part : lines[Line]) pin_registers(part);
  }
  if constexpr (Line + 1 < kLines) load_new_lines<Pass, Line + 1>(shared, lines);
}

struct Columns {
  Epilogue::Column loaded[kGroups];

  static INLINE int wanted(int group) { return blockIdx.y * kTileColumns + (group * 4 + threadIdx.x % 4) * kWidth; }
  static INLINE int nearest(int group) { return wanted(group) < kColumns ? wanted(group) : 0; }
};

// The greatest so far of a quad's window, in pairs of halves.
template <class T>
struct Window {
  u32 pairs[kGroups][kWidth / 2];

  static INLINE u32 greater(u32 a, u32 b) {
    if constexpr (kSame<T, f16>) {
      asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
  }

  // Takes in a row, whose third column belongs to the next quad. An even row ends one window and begins the next.
  template <int Pass>
  INLINE void add_row(const Operands& p, const Corner& corner, int group, const Vector<float, kWidth> (&own)[2],
                      const bool (&inside)[2]) {
    const u32 lowest = pack_pair<T>(-infinity(), -infinity());
    PairedVector<T, kWidth> ended;
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      const auto pair = [&](int lower) {
        return inside[lower] ? pack_pair<T>(own[lower][2 * i], own[lower][2 * i + 1]) : lowest;
      };
      const u32 row = greater(greater(pair(0), pair(1)), __shfl_down_sync(~0u, pair(0), 4));
      if constexpr (Pass > 0) ended.pairs[i] = greater(pairs[group][i], row);
      pairs[group][i] = Pass % 2 == 0 ? row : ended.pairs[i];
    }
    if constexpr (Pass > 0 && Pass % 2 == 0) {
      const int quad = threadIdx.x % 32 / 4, x = (corner.x + kPoolPad) / 2 + quad, column = Columns::nearest(group);
      const int y = (corner.y + kPoolPad + threadIdx.x / 32 * kWarpRows + Pass) / 2 - 1;
      const bool exists = quad < kBlockColumns / 2 && y < result_height(p) && x < result_width(p);
      const int row = exists ? (corner.image * result_height(p) + y) * result_width(p) + x : 0;
      float values[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = ended[i];
      Pooled::finish(p, row, column, Pooled::load(p, row, column), values, exists && Columns::wanted(group) < kColumns);
    }
  }
};

template <int Pass = 0>
INLINE void convolve(const Operands& p, const Corner& corner, const Shared& shared, const Columns& columns,
                     u32 (&lines)[kLines][kInLine][4], Window<Element>& window) {
  load_new_lines<Pass>(shared, lines);
  float sums[kTileColumns / 2];
  const u64 weights = matrix_descriptor(shared_address(shared.weights));
  mma_begin();
#pragma unroll
  for (int product = 0; product < kProducts; ++product) {
    mma(sums, lines[Pass * kStrideY + product / kInLine * kDilationY][product % kInLine],
        moved(weights, product / 4 * kStepBytes / 16 + product % 4 * 2), product > 0);
  }
  mma_commit();
  mma_wait<0>();
  pin_registers(sums);

  const int y = corner.y + threadIdx.x / 32 * kWarpRows + Pass;
  Vector<float, kWidth> results[kGroups][2];
  bool inside[2];
#pragma unroll
  for (int chunk = 0; chunk < 2 * kGroups; ++chunk) {
    const int group = chunk % kGroups, lower = chunk / kGroups, x = corner.x + column_in_tile(lower);
    inside[lower] = u32(y) < u32(output_height(p)) && u32(x) < u32(output_width(p));
    const int row = inside[lower] ? (corner.image * output_height(p) + y) * output_width(p) + x : 0;
    float values[kWidth];
    read_columns(sums, lower, group, values);
    const Epilogue::Loaded loaded{columns.loaded[group], Epilogue::load_row(p, row),
                                  Epilogue::load_element(p, row, Columns::nearest(group))};
    results[group][lower] = Epilogue::finish(p, row, Columns::nearest(group), loaded, values,
                                             !kPools && inside[lower] && Columns::wanted(group) < kColumns);
  }
  if constexpr (kPools) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      window.template add_row<Pass>(p, corner, group, results[group], inside);
  }
  if constexpr (Pass + 1 < kPasses) convolve<Pass + 1>(p, corner, shared, columns, lines, window);
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks) image_conv(const Operands p) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const u32 landed = shared_address(&shared.landed);
  let_next_start();
  if (expect_once(landed, kSteps * kStepBytes)) {
    for (int step = 0; step < kSteps; ++step) {
      load_bytes(shared_address(shared.weights + step * kStepBytes),
                 weights(p) + (step * kPackedColumns + blockIdx.y * kTileColumns) * 128, kStepBytes, landed);
    }
  }
  wait_for_previous();
  Columns columns;
#pragma unroll
  for (int group = 0; group < kGroups; ++group)
    columns.loaded[group] = Epilogue::load_column(p, Columns::nearest(group));

  const u32 tiles = images(p) * Corner::down(p) * Corner::across(p);
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Corner corner(p, in_order(p, tile, tiles));
    stage_patch(p, corner, shared);
    barrier_wait(landed, 0);
    __syncthreads();
    u32 lines[kLines][kInLine][4];
    Window<Element> window;
    convolve(p, corner, shared, columns, lines, window);
    __syncthreads();
  }
}
