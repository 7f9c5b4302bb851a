// Combining values between threads.
#pragma once

#include "math.cuh"

template <int Threads>
INLINE u64* block_scratch() {
  __shared__ u64 scratch[Threads];
  return scratch;
}

// Combines the values of `Count` threads that lie `Stride` apart, and gives each the same result.
// Every thread of the block calls it.
template <int Count, int Stride, int Threads, class T, class Combine>
INLINE T across_threads(T value, Combine combine) {
  constexpr int kSpan = Count * Stride;
#pragma unroll
  for (int distance = Stride; distance < kSpan && distance < 32; distance *= 2) {
    value = combine(value, T(__shfl_xor_sync(~0u, value, distance)));
  }
  if constexpr (Count > 1 && kSpan > 32) {
    constexpr int kStep = Stride > 32 ? Stride : 32;
    T* scratch = reinterpret_cast<T*>(block_scratch<Threads>());
    scratch[threadIdx.x] = value;
    __syncthreads();
    const T* first = scratch + threadIdx.x / kSpan * kSpan + threadIdx.x % kStep;
    value = first[0];
#pragma unroll
    for (int at = kStep; at < kSpan; at += kStep) value = combine(value, first[at]);
    __syncthreads();
  }
  return value;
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
