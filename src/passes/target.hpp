// What a backend prefers, told to the passes without naming it.
#pragma once

#include <cstdint>

namespace cupola {

struct Target {
  // Matrix units read channels in runs of this many bytes. Convolutions and matmuls with a narrower or ragged
  // depth are rearranged and padded to suit. Zero leaves them alone.
  int64_t depth_alignment_bytes = 0;
  // It runs NormMatMul as one kernel.
  bool normalises_in_matmul = false;
};

}  // namespace cupola
