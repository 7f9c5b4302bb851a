// Hopper's asynchronous machinery: barriers, bulk copies, clusters and warpgroup matrix instructions.
// Shared memory is named by 32-bit addresses.
#pragma once

#include "common.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// True in one thread of a converged warp. The compiler then knows that what follows is uniform.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

INLINE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

INLINE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}
// Between initialising barriers and the synchronisation that publishes them.
INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Waits until the phase of this parity has ended. The first phase has parity 0.
INLINE void barrier_wait(u32 barrier, int parity) {
  asm volatile(
      "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}
INLINE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// Arrives, and keeps the phase open until copies of so many bytes have landed.
INLINE void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// For the whole block to call: makes a barrier that waits for copies of so many bytes. True in the thread that is to
// start them.
INLINE bool expect_once(u32 barrier, int bytes) {
  if (threadIdx.x == 0) {
    barrier_init(barrier, 1);
    fence_barrier_init();
  }
  __syncthreads();
  if (threadIdx.x == 0) barrier_expect(barrier, bytes);
  return threadIdx.x == 0;
}

INLINE void named_barrier_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
INLINE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// The same, and every block then sees what the others stored before it.
INLINE void cluster_publish() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of another block of the cluster.
INLINE u32 in_block(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
INLINE void barrier_arrive_remote(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}
INLINE void store_remote(u32 to, float value) {
  asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(to), "f"(value) : "memory");
}
// Sixteen bytes, counted by a barrier of the receiving block.
INLINE void send(u32 to, float4 values, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
      : "memory");
}

template <class T>
INLINE T load_shared(u32 address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

INLINE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
// Address and size are multiples of 16.
INLINE void prefetch_to_l2(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// With Multicast, a copy lands at the same address, and signals the same barrier, in each block of the mask.
#define BULK_COPY(kind, operands, mask_operand, ...)                                                                 \
  if constexpr (Multicast) {                                                                                         \
    asm volatile("cp.async.bulk" kind ".mbarrier::complete_tx::bytes.multicast::cluster " operands ", " mask_operand \
                 ";" ::__VA_ARGS__,                                                                                  \
                 "h"(blocks)                                                                                         \
                 : "memory");                                                                                        \
  } else {                                                                                                           \
    asm volatile("cp.async.bulk" kind ".mbarrier::complete_tx::bytes " operands ";" ::__VA_ARGS__ : "memory");       \
  }

template <bool Multicast = false>
INLINE void load_bytes(u32 to, const void* from, int bytes, u32 barrier, u16 blocks = 0) {
  BULK_COPY(".shared::cluster.global", "[%0], [%1], %2, [%3]", "%4", "r"(to), "l"(from), "r"(bytes), "r"(barrier))
}

// Coordinates run from the innermost axis out.
template <bool Multicast = false>
INLINE void load_box(u32 to, const TensorMap& map, int2 at, u32 barrier, u16 blocks = 0) {
  BULK_COPY(".tensor.2d.shared::cluster.global", "[%0], [%1, {%2, %3}], [%4]", "%5", "r"(to), "l"(&map), "r"(at.x),
            "r"(at.y), "r"(barrier))
}

template <bool Multicast = false>
INLINE void load_box(u32 to, const TensorMap& map, int4 at, u32 barrier, u16 blocks = 0) {
  BULK_COPY(".tensor.4d.shared::cluster.global", "[%0], [%1, {%2, %3, %4, %5}], [%6]", "%7", "r"(to), "l"(&map),
            "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier))
}

// One tap of a convolution for a run of output positions. `at` is the channel, x, y and image of the first window.
template <bool Multicast = false>
INLINE void load_tap(u32 to, const TensorMap& map, int4 at, u16 tap_x, u16 tap_y, u32 barrier, u16 blocks = 0) {
  BULK_COPY(".tensor.4d.shared::cluster.global.im2col", "[%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}", "%9", "r"(to),
            "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(tap_x), "h"(tap_y));
}

// The same for one group of channels. The images are the map's third spatial axis, and the groups its last.
template <bool Multicast = false>
INLINE void load_group_tap(u32 to, const TensorMap& map, int4 at, int group, u16 tap_x, u16 tap_y, u32 barrier,
                           u16 blocks = 0) {
  BULK_COPY(".tensor.5d.shared::cluster.global.im2col", "[%0], [%1, {%2, %3, %4, %5, %6}], [%7], {%8, %9, %10}", "%11",
            "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(group), "r"(barrier), "h"(tap_x),
            "h"(tap_y), "h"(u16(0)));
}

// A dense matrix whose rows have 128, 64 or 32 bytes, in the swizzle of that width.
// Adding n to the descriptor moves it by 16 n bytes.
INLINE u64 matrix_descriptor(u32 address, int row_bytes = 128) {
  const u64 swizzle = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3;
  return (address & 0x3ffff) >> 4 | 1ull << 16 | u64(row_bytes / 2) << 32 | swizzle << 62;
}

// The same as adding, but in the 32 bits that hold the address.
INLINE u64 moved(u64 descriptor, u32 by) { return descriptor >> 32 << 32 | u32(u32(descriptor) + by); }

INLINE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
INLINE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
// Keeps the compiler from moving a use of these registers above the wait that precedes this.
template <int N>
INLINE void pin_registers(float (&values)[N]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <class Integer, int N>
INLINE void pin_registers(Integer (&values)[N]) {
#pragma unroll
  for (Integer& value : values) asm volatile("" : "+r"(value)::"memory");
}

// With weights packed by pack_weights, a thread holds runs of Width neighbouring columns: the `group`-th of those in
// its upper or lower row.
template <class Sum, int N, int Width>
INLINE void read_columns(const Sum (&sums)[N], int lower, int group, float (&values)[Width]) {
#pragma unroll
  for (int i = 0; i < Width; ++i) values[i] = sums[group * 2 * Width + lower * 2 + i / 2 * 4 + i % 2];
}

template <int Count>
INLINE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
INLINE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}
