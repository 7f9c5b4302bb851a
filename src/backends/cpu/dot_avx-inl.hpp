// What the integer products on 256-bit vectors share. Each file that includes it has other instructions switched on, so
// it gets a copy of its own.
#pragma once

#include <immintrin.h>

#include "backends/cpu/dot_tiles-inl.hpp"

namespace cupola::cpu {

template <class Isa>
struct AvxVectors {
  using Vector = __m256i;
  static constexpr int kLanes = 8, kPanelVectors = 2;
  static constexpr bool kTakesUnsigned = true;

  static Vector load(const float* from) { return _mm256_loadu_si256(reinterpret_cast<const Vector*>(from)); }
  static void store(Vector x, float* to) { _mm256_storeu_si256(reinterpret_cast<Vector*>(to), x); }
  static Vector repeat(int32_t word) { return _mm256_set1_epi32(word); }
  static Vector flip_signs(Vector x) { return _mm256_xor_si256(x, _mm256_set1_epi8(-128)); }
  static Vector to_floats(Vector x) { return _mm256_castps_si256(_mm256_cvtepi32_ps(x)); }
  static HWY_INLINE void prefetch(const void* at) { _mm_prefetch(static_cast<const char*>(at), _MM_HINT_T0); }

 private:
  AvxVectors() = default;
  friend Isa;
};

}  // namespace cupola::cpu
