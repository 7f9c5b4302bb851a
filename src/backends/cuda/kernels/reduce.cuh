// Combining values between threads.
#pragma once

#include "math.cuh"

template <int Bytes>
INLINE u64* block_scratch() {
  __shared__ u64 scratch[(Bytes + 7) / 8];
  return scratch;
}

// Combines the values of `Count` lanes that lie `Stride` apart, and gives each the same result.
template <int Count, int Stride, class T, class Combine>
INLINE T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = Stride; distance < Count * Stride && distance < 32; distance *= 2) {
    value = combine(value, T(__shfl_xor_sync(~0u, value, distance)));
  }
  return value;
}

// The same for threads of a block, and for several values at once. Every thread of the block calls it.
template <int Count, int Stride, int Threads, class T, int N, class Combine>
INLINE void across_threads(T (&values)[N], Combine combine) {
#pragma unroll
  for (T& value : values) value = across_lanes<Count, Stride>(value, combine);
  if constexpr (Count > 1 && Count * Stride > 32) {
    // Each warp leaves a part. Lanes that now hold the same value then share the reading of the parts.
    constexpr int kStep = Stride > 32 ? Stride : 32, kParts = Count * Stride / kStep;
    constexpr int kReaders = kStep / Stride < kParts ? kStep / Stride : kParts, kEntries = Threads / kStep * Stride;
    T* scratch = reinterpret_cast<T*>(block_scratch<N * kEntries * sizeof(T)>());
    const int part = threadIdx.x / kStep, position = threadIdx.x % Stride;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (threadIdx.x % kStep < Stride) scratch[i * kEntries + part * Stride + position] = values[i];
    }
    __syncthreads();
    const T* first = scratch + (part / kParts * kParts + threadIdx.x / Stride % kReaders) * Stride + position;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      T value = first[i * kEntries];
#pragma unroll
      for (int next = kReaders; next < kParts; next += kReaders)
        value = combine(value, first[i * kEntries + next * Stride]);
      values[i] = across_lanes<kReaders, Stride>(value, combine);
    }
    __syncthreads();
  }
}

template <bool Wide>
struct AtomicWord {
  using Type = u32;
};
template <>
struct AtomicWord<true> {
  using Type = u64;
};

// *to = combine(*to, value) for any type, by swapping the word that holds it.
template <class T, class Value, class Combine>
INLINE void combine_atomically(T* to, Value value, Combine combine) {
  using Word = typename AtomicWord<sizeof(T) == 8>::Type;
  const u64 place = u64(to) % sizeof(Word);
  Word* word = reinterpret_cast<Word*>(u64(to) - place);
  for (Word seen = *word;;) {
    union {
      Word whole;
      T parts[sizeof(Word) / sizeof(T)];
    } next = {seen};
    T& part = next.parts[place / sizeof(T)];
    part = T(combine(Value(part), value));
    const Word found = atomicCAS(word, seen, next.whole);
    if (found == seen) return;
    seen = found;
  }
}
