// Included after the geometry that product_source.cpp writes.
#pragma once

#include "common.cuh"

// The first pixel of the window of a convolution's output row. It may lie in the padding.
struct Window {
  int image, top, left;

  INLINE Window(const Operands& p, u32 row) {
    const u32 line = row / u32(output_width(p));
    image = line / u32(output_height(p));
    top = int(line % u32(output_height(p))) * kStrideY - kPadY;
    left = int(row % u32(output_width(p))) * kStrideX - kPadX;
  }
};
