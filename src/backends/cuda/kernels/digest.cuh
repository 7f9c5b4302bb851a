// Hashes pieces of memory, one to a block.
#pragma once

#include "common.cuh"

// The source that includes this defines kThreads, which is at least 32.
struct DigestArguments {
  const ulonglong2* pieces;  // each one's first address, and its last plus one
  u64* hashes;
};

// One-to-one in both operands, so a lone change always shows. With one product, two changes of sign could cancel.
INLINE u64 absorb(u64 state, u64 word) {
  state = (state ^ word) * 0x9e3779b97f4a7c15;
  state = (state ^ state >> 32) * 0xd6e8feb86659fd93;
  return state ^ state >> 32;
}

extern "C" __global__ void __launch_bounds__(kThreads) digest(const DigestArguments p) {
  wait_for_previous();
  // The list is in the host's memory, so one thread reads it.
  __shared__ ulonglong2 piece;
  __shared__ u64 total;
  if (threadIdx.x == 0) piece = p.pieces[blockIdx.x], total = 0;
  __syncthreads();
  const u64 body = min((piece.x + 15) & ~u64(15), piece.y), tail = max(piece.y & ~u64(15), body);

  u64 state = absorb(1, threadIdx.x);
  if (piece.x + threadIdx.x < body) state = absorb(state, reinterpret_cast<const u8*>(piece.x)[threadIdx.x]);
  if (tail + threadIdx.x < piece.y) state = absorb(state, reinterpret_cast<const u8*>(tail)[threadIdx.x]);
  const int count = int((tail - body) / 16);
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += kThreads) {
    // Streamed, so that the engine's own weights stay in L2.
    const ulonglong2 words = __ldcs(reinterpret_cast<const ulonglong2*>(body) + i);
    state = absorb(absorb(state, words.x), words.y);
  }
#pragma unroll
  for (int step = 16; step > 0; step /= 2) state += __shfl_xor_sync(~0u, state, step);
  if (threadIdx.x % 32 == 0) atomicAdd(&total, state);
  __syncthreads();
  if (threadIdx.x == 0) p.hashes[blockIdx.x] = total;
}
