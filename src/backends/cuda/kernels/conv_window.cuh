// Included after the geometry that product_source.cpp writes.
#pragma once

#include "common.cuh"

// Each line of a convolution's output has kSkipped more rows of the tiles than it has pixels.
INLINE u32 tiled_width(const Operands& p) { return output_width(p) + kSkipped; }

// The first pixel of the window of a row of the tiles. It may lie in the padding.
struct Window {
  int image, top, left;

  INLINE Window(const Operands& p, u32 row) {
    const u32 line = row / tiled_width(p);
    image = line / u32(output_height(p));
    top = int(line % u32(output_height(p))) * kStrideY - kPadY;
    left = int(row % tiled_width(p)) * kStrideX - kPadX;
  }
};
