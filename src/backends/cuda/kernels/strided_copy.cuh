// Copies between two strided tensors of any type, a unit of 1 to 16 bytes at a time.
#pragma once

#include "common.cuh"

// The source that includes this defines kMaxRank.
struct CopyArguments {
  char* to;
  const char* from;
  i64 count;  // of units
  int unit_bytes;
  int rank;
  struct Axis {
    i64 extent, to_stride, from_stride;  // strides in bytes
  } axes[kMaxRank];                      // innermost first
};

template <class Unit, class Position>
INLINE void copy_units(const CopyArguments& p) {
  const i64 step = i64(gridDim.x) * blockDim.x;
  for (i64 unit = i64(blockIdx.x) * blockDim.x + threadIdx.x; unit < p.count; unit += step) {
    Position rest = unit;
    char* to = p.to;
    const char* from = p.from;
#pragma unroll 1
    for (int i = 0; i < p.rank; ++i) {
      const Position extent = p.axes[i].extent;
      const Position outer = i + 1 < p.rank ? rest / extent : 0;
      const i64 at = rest - outer * extent;
      to += at * p.axes[i].to_stride;
      from += at * p.axes[i].from_stride;
      rest = outer;
    }
    *reinterpret_cast<Unit*>(to) = *reinterpret_cast<const Unit*>(from);
  }
}

// Division in 32 bits is several times quicker.
template <class Unit>
INLINE void copy_all(const CopyArguments& p) {
  if (p.count <= 0xffffffffLL) {
    copy_units<Unit, u32>(p);
  } else {
    copy_units<Unit, u64>(p);
  }
}

extern "C" __global__ void strided_copy(const __grid_constant__ CopyArguments p) {
  let_next_start();
  wait_for_previous();
  switch (p.unit_bytes) {
    case 16: return copy_all<uint4>(p);
    case 8: return copy_all<u64>(p);
    case 4: return copy_all<u32>(p);
    case 2: return copy_all<u16>(p);
    default: return copy_all<u8>(p);
  }
}
