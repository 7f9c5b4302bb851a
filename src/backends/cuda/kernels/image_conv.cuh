// Conv of an image in four channels, on Hopper. A pixel is too narrow for the copy engine, so each thread loads its
// part of the matrix operand itself, through L1. One wgmma takes four neighbouring taps, one in each thread of a quad.
// Several blocks share a multiprocessor, and hide each other's loads.
//
// Included after Operands, Epilogue, mma(), and the constants and size functions that image_conv.cpp writes.
#pragma once

#include "hopper.cuh"

constexpr int kWidth = Epilogue::kWidth, kGroups = kTileColumns / (4 * kWidth);
constexpr int kQuads = (kKernelWidth + 3) / 4, kProducts = kKernelHeight * kQuads;
constexpr int kSteps = (kProducts + 3) / 4, kStepBytes = kTileColumns * 128;

// Taps past the kernel's width read nothing, so no pixel outside a window can reach its result.
INLINE void load_window(const Operands& p, u32 row, int lower, u32 (&operand)[kProducts][4]) {
  const u32 line = row / u32(output_width(p));
  const int tap = threadIdx.x % 4, left = int(row % u32(output_width(p))) * kStrideX - kPadX + tap * kDilationX;
  const int top = int(line % u32(output_height(p))) * kStrideY - kPadY;
  const auto* corner = pixel(p, line / u32(output_height(p)), top, left);
#pragma unroll
  for (int product = 0; product < kProducts; ++product) {
    const int down = product / kQuads * kDilationY, across = product % kQuads * 4 * kDilationX;
    const bool inside = product % kQuads * 4 + tap < kKernelWidth && u32(top + down) < u32(height(p)) &&
                        u32(left + across) < u32(width(p));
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
