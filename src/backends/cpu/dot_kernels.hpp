// Microkernels on the processor's integer dot products, which Highway 1.0 does not offer.
#pragma once

#include "backends/cpu/microkernels.hpp"

namespace cupola::cpu {

struct DotKernels {
  int64_t lanes, panel_columns;
  bool takes_unsigned;  // as its left operand; the weights are always signed
  // The second flips the top bit of each byte of the left operand, for one of the other signedness.
  void (*multiply)(const ProductTile& tile);
  void (*multiply_flipped)(const ProductTile& tile);
};

// Each is all zeros where the compiler was not asked for its instructions. The processor may lack them either way.
extern const DotKernels kAvx512VnniKernels, kAvxVnniKernels, kAvx2Kernels, kNeonDotKernels;

}  // namespace cupola::cpu
