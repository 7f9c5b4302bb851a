// An inclusive scan of each row. A block takes one segment of a row, in steps of kItems elements to a thread.
// Where rows have several segments, a first launch leaves the total of each for the second.
// The generated part defines combine() and identity().
#pragma once

#include "common.cuh"

using Value = Config::Value;
constexpr int kThreads = Config::kThreads, kWarps = kThreads / 32, kItems = 4;

struct ScanArguments {
  Operands operands;
  Value* totals;  // [row][segment]
  bool totals_only;
};

struct Prefix {
  Value before, total;
};

// Over the block's threads, in order.
INLINE Prefix scan_block(Value value) {
  __shared__ Value warp_totals[kWarps];
  const int lane = threadIdx.x % 32, own_warp = threadIdx.x / 32;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const Value earlier = __shfl_up_sync(~0u, value, step);
    if (lane >= step) value = combine(earlier, value);
  }
  const Value earlier_lanes = __shfl_up_sync(~0u, value, 1);
  if (lane == 31) warp_totals[own_warp] = value;
  __syncthreads();
  Prefix prefix{identity(), identity()};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp == own_warp) prefix.before = lane == 0 ? prefix.total : combine(prefix.total, earlier_lanes);
    prefix.total = combine(prefix.total, warp_totals[warp]);
  }
  __syncthreads();
  return prefix;
}

extern "C" __global__ void __launch_bounds__(kThreads) scan(const ScanArguments arguments) {
  const Operands& p = arguments.operands;
  let_next_start();
  const u32 segments = Config::segments(p), segment = blockIdx.x % segments;
  const Offset row = blockIdx.x / segments, begin = segment * Config::segment_length(p);
  const Offset end = begin + min(Config::segment_length(p), Config::length(p) - begin);
  wait_for_previous();

  // There are no more segments than threads.
  Value carry = identity();
  if (segment > 0 && !arguments.totals_only) {
    carry = scan_block(threadIdx.x < segment ? arguments.totals[blockIdx.x - segment + threadIdx.x] : carry).total;
  }
  for (Offset step = begin; step < end; step += kThreads * kItems) {
    const Offset first = step + threadIdx.x * kItems;
    Value items[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) items[i] = first + i < end ? Value(*Config::x(p, row, first + i)) : identity();
#pragma unroll
    for (int i = 1; i < kItems; ++i) items[i] = combine(items[i - 1], items[i]);
    const Prefix prefix = scan_block(items[kItems - 1]);
    const Value before = combine(carry, prefix.before);
    carry = combine(carry, prefix.total);
    if (arguments.totals_only) continue;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (first + i < end) *Config::result(p, row, first + i) = Config::T(combine(before, items[i]));
    }
  }
  if (arguments.totals_only && threadIdx.x == 0) arguments.totals[blockIdx.x] = carry;
}
