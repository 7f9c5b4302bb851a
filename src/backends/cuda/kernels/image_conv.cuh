// Conv of an image in four channels, on Hopper. A pixel is too narrow for the copy engine, so each thread loads its
// part of the matrix operand itself, through L1. One wgmma takes four neighbouring taps, one in each thread of a quad.
// Several blocks share a multiprocessor, and hide each other's loads.
//
// Included after Operands, Epilogue, mma(), and the constants and size functions that image_conv.cpp writes.
#pragma once

#include "conv_window.cuh"
#include "hopper.cuh"

constexpr int kWidth = Epilogue::kWidth, kGroups = kTileColumns / (4 * kWidth);
constexpr int kQuads = (kKernelWidth + 3) / 4, kProducts = kKernelHeight * kQuads;
constexpr int kSteps = (kProducts + 3) / 4, kStepBytes = kTileColumns * 128;

INLINE bool has_pixel(const Operands& p, const Window& window, int down, int across) {
  return u32(window.top + down) < u32(height(p)) && u32(window.left + across) < u32(width(p));
}

// A warp asks for the lines that its sixteen rows will read in a later tile. Memory is slow to answer while it is
// busy with the results.
INLINE void prefetch_windows(const Operands& p, u32 first_row) {
  const int lane = threadIdx.x % 32, down = lane % 8 * kDilationY, across = kKernelWidth / 2 * kDilationX;
  const Window window(p, min(first_row + lane / 8 * 5, rows(p) - 1));
  if (lane % 8 < kKernelHeight && has_pixel(p, window, down, across)) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(pixel(p, window.image, window.top + down, window.left + across)));
  }
}

// Taps past the kernel's width read nothing, so no pixel outside a window can reach its result.
INLINE void load_window(const Operands& p, u32 row, int lower, u32 (&operand)[kProducts][4]) {
  const Window window(p, row);
  const int tap = threadIdx.x % 4;
  const auto* corner = pixel(p, window.image, window.top, window.left + tap * kDilationX);
#pragma unroll
  for (int product = 0; product < kProducts; ++product) {
    const int down = product / kQuads * kDilationY, across = product % kQuads * 4 * kDilationX;
    const bool inside =
        product % kQuads * 4 + tap < kKernelWidth && has_pixel(p, window, down, across + tap * kDilationX);
    uint2 channels = {0, 0};
    if (inside) channels = *reinterpret_cast<const uint2*>(corner + (pixel(p, 0, down, across) - pixel(p, 0, 0, 0)));
    operand[product][lower] = channels.x;
    operand[product][2 + lower] = channels.y;
  }
}

extern "C" __global__ void __launch_bounds__(128, kResidentBlocks) image_conv(const Operands p) {
  extern __shared__ __align__(1024) char shared_bytes[];
  const u32 shared = shared_address(shared_bytes), landed = shared + kSteps * kStepBytes;
  const int first_column = blockIdx.y * kTileColumns, lane = threadIdx.x % 32;
  let_next_start();
  if (threadIdx.x == 0) {
    barrier_init(landed, 1);
    fence_barrier_init();
    barrier_expect(landed, kSteps * kStepBytes);
    for (int step = 0; step < kSteps; ++step) {
      load_bytes(shared + step * kStepBytes, weights(p) + (step * kPackedColumns + first_column) * 128, kStepBytes,
                 landed);
    }
  }
  __syncthreads();
  const auto column = [&](int group) { return first_column + (group * 4 + lane % 4) * kWidth; };
  const auto nearest = [&](int group) { return column(group) < kColumns ? column(group) : 0; };
  barrier_wait(landed, 0);
  wait_for_previous();
  Epilogue::Column of_columns[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) of_columns[group] = Epilogue::load_column(p, nearest(group));

  const u32 tiles = (rows(p) + 63) / 64;
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int upper_row = in_order(p, tile, tiles) * 64 + threadIdx.x / 32 * 16 + lane / 4;
    const auto row = [&](int lower) { return min(upper_row + 8 * lower, rows(p) - 1); };
    u32 operand[kProducts][4];
    load_window(p, row(0), 0, operand);
    load_window(p, row(1), 1, operand);
    if (const u32 later = tile + 2 * gridDim.x; later < tiles)
      prefetch_windows(p, in_order(p, later, tiles) * 64 + threadIdx.x / 32 * 16);
    float sums[kTileColumns / 2];
#pragma unroll
    for (auto& part : operand) pin_registers(part);
    mma_begin();
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      mma(sums, operand[product], moved(matrix_descriptor(shared), product / 4 * kStepBytes / 16 + product % 4 * 2),
          product > 0);
    }
    mma_commit();
    mma_wait<0>();
    pin_registers(sums);
#pragma unroll
    for (int chunk = 0; chunk < 2 * kGroups; ++chunk) {
      const int group = chunk % kGroups, lower = chunk / kGroups;
      float values[kWidth];
      read_columns(sums, lower, group, values);
      const Epilogue::Loaded loaded{of_columns[group], Epilogue::load_row(p, row(lower)),
                                    Epilogue::load_element(p, row(lower), nearest(group))};
      Epilogue::finish(p, row(lower), nearest(group), loaded, values,
                       upper_row + 8 * lower < rows(p) && column(group) < kColumns);
    }
  }
}
