// Combining values between the blocks of a cluster.
#pragma once

#include "hopper.cuh"

// Each of a block's Positions has values that its sharers agree on. Gives all of them the totals over the cluster, in
// a fixed order. Each call in a kernel has its own Tag, and so its own memory. Every block must have started.
template <int Tag, int Blocks, int Positions, class T, int N, class Combine>
INLINE void across_blocks(T (&values)[N], int position, int sharer, Combine combine) {
  __shared__ T parts[Blocks][N][Positions];
  if (sharer < Blocks) {
    T* remote = &parts[blockIdx.x % Blocks][0][position];
    asm("mapa.u64 %0, %0, %1;" : "+l"(remote) : "r"(sharer));
#pragma unroll
    for (int i = 0; i < N; ++i) remote[i * Positions] = values[i];
  }
  cluster_publish();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[i] = parts[0][i][position];
#pragma unroll
    for (int block = 1; block < Blocks; ++block) values[i] = combine(values[i], parts[block][i][position]);
  }
}
