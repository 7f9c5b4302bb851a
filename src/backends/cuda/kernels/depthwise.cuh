// Depthwise convolution of channels-last images.
// A thread makes kTileY by kTileX positions of kWidth channels, all in registers. Neighbouring threads take
// neighbouring channels, so loads coalesce, and L1 serves the overlap between windows.
#pragma once

#include "math.cuh"

constexpr int kThreads = 128, kWidth = Epilogue::kWidth, kTileY = Config::kTileY, kTileX = Config::kTileX;
constexpr int kTapsY = Config::kTapsY, kTapsX = Config::kTapsX;
// The filter is applied kBand rows at a time: all of them where they fit in registers, else one.
constexpr int kBand = Config::kBand;
constexpr int kWindowY = (kTileY - 1) * Config::kStrideY + (kBand - 1) * Config::kDilationY + 1;
constexpr int kWindowX = (kTileX - 1) * Config::kStrideX + (kTapsX - 1) * Config::kDilationX + 1;

INLINE bool is_within(Offset position, Offset size) {
  return sizeof(Offset) == 4 ? u32(position) < u32(size) : u64(position) < u64(size);
}

// Asking for only one resident block keeps the assembler from saving registers by spreading the loads among the
// arithmetic, which would then wait for memory many times.
extern "C" __global__ void __launch_bounds__(kThreads, 1) depthwise(const Operands p) {
  let_next_start();
  constexpr int kGroups = Config::kChannels / kWidth;
  const Offset height = Config::result_height(p), width = Config::result_width(p);
  const Offset tiles_y = (height + kTileY - 1) / kTileY, tiles_x = (width + kTileX - 1) / kTileX;
  const Offset thread = Offset(in_order(p, blockIdx.x, gridDim.x)) * kThreads + threadIdx.x,
               tile = plain_div(thread, Offset(kGroups));
  if (tile >= Config::images(p) * tiles_y * tiles_x) return;  // never the block's first thread, which waits
  const int channel = (thread - tile * kGroups) * kWidth;
  const Offset tile_row = plain_div(tile, tiles_x), image = plain_div(tile_row, tiles_y);
  const Offset tile_y = (tile_row - image * tiles_y) * kTileY, tile_x = (tile - tile_row * tiles_x) * kTileX;

  // The weights are packed as floats, [tap][channel].
  Pack<float, kWidth> weights[kBand][kTapsX];
  const auto load_band = [&](int band) {
    const float* first = reinterpret_cast<const float*>(Config::weights(p)) + channel;
#pragma unroll
    for (int tap = 0; tap < kBand * kTapsX; ++tap) {
      weights[tap / kTapsX][tap % kTapsX] = load_pack<kWidth>(first + (band * kTapsX + tap) * Config::kChannels);
    }
  };
  load_band(0);
  wait_for_previous();

  const auto is_in_result = [&](int y, int x) { return tile_y + y < height && tile_x + x < width; };
  const auto result_row = [&](int y, int x) { return (image * height + tile_y + y) * width + tile_x + x; };
  float sums[kTileY][kTileX][kWidth] = {};
  Epilogue::Loaded loaded[kTileY][kTileX];

#pragma unroll 1
  for (int band = 0; band < kTapsY; band += kBand) {
    if (band > 0) load_band(band);
    const Offset top = tile_y * Config::kStrideY - Config::kPadY + band * Config::kDilationY;
    const Offset left = tile_x * Config::kStrideX - Config::kPadX;
    const Config::T* corner = Config::x(p, image, top, left, channel);
    // The compiler drops the elements that dilation skips.
    Pack<Config::T, kWidth> window[kWindowY][kWindowX] = {};
#pragma unroll
    for (int y = 0; y < kWindowY; ++y) {
      const Offset row_width = is_within(top + y, Config::height(p)) ? Config::width(p) : 0;
#pragma unroll
      for (int x = 0; x < kWindowX; ++x) {
        if (is_within(left + x, row_width)) {
          window[y][x] = load_pack<kWidth>(corner + y * Config::row_stride(p) + x * Config::pixel_stride(p));
        }
      }
    }
    if (band == 0) {
#pragma unroll
      for (int i = 0; i < kTileY * kTileX; ++i) {
        const int y = i / kTileX, x = i % kTileX;
        if (is_in_result(y, x)) loaded[y][x] = Epilogue::load(p, result_row(y, x), channel);
      }
    }

    // Row by row through the window, so that few of its elements are held as floats at once.
#pragma unroll
    for (int row = 0; row < kWindowY; ++row) {
#pragma unroll
      for (int y = 0; y < kTileY; ++y) {
        const int reach = row - y * Config::kStrideY, tap_y = reach / Config::kDilationY;
        if (reach < 0 || reach % Config::kDilationY != 0 || tap_y >= kBand) continue;
#pragma unroll
        for (int i = 0; i < kTapsX * kTileX; ++i) {
          const int tap_x = i / kTileX, x = i % kTileX;
          const auto& pixel = window[row][x * Config::kStrideX + tap_x * Config::kDilationX];
#pragma unroll
          for (int c = 0; c < kWidth; ++c) sums[y][x][c] = fmaf(pixel[c], weights[tap_y][tap_x][c], sums[y][x][c]);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kTileY * kTileX; ++i) {
    const int y = i / kTileX, x = i % kTileX;
    if (is_in_result(y, x)) Epilogue::finish(p, result_row(y, x), channel, loaded[y][x], sums[y][x]);
  }
}
