// Integer products on AVX2 alone. Its one product of bytes adds each pair in 16 bits and saturates, so it is used only
// on inputs that are too small for that. The others are widened first, which takes half as long again.
#include "backends/cpu/dot_kernels.hpp"

#if defined(__AVX2__)
#include "backends/cpu/dot_avx-inl.hpp"

namespace cupola::cpu {
namespace {

struct Avx2 : AvxVectors<Avx2> {
  // The compiler would otherwise gather a step's products before adding any, and run out of registers.
  static Vector add_pairs(Vector total, Vector x, Vector y) {
    total = _mm256_add_epi32(total, _mm256_madd_epi16(x, y));
#if defined(__GNUC__)
    asm("" : "+x"(total));
#endif
    return total;
  }
  static Vector dot(Vector total, Vector x, Vector weights) {
    return add_pairs(total, _mm256_maddubs_epi16(x, weights), _mm256_set1_epi16(1));
  }
};

class Avx2Steps {
 public:
  using Vector = Avx2::Vector;

  template <bool kFlips, int kRows, int kVectors>
  static HWY_INLINE void add(Vector (&totals)[kRows][kVectors], const float* const (&runs)[kRows], int64_t first,
                             int64_t last, WeightCursor& at) {
    for (int64_t k = first; k < last; k += Avx2::kLanes) {
      const int64_t count = HWY_MIN(last - k, Avx2::kLanes);
      // Flipped bytes lie around 128, so some pair is nearly always too large.
      if (!kFlips && cannot_saturate(runs, k, count)) {
        DotSteps<Avx2>::add<false>(totals, runs, k, k + count, at);
      } else {
        add_widened<kFlips>(totals, runs, k, count, at);
      }
    }
  }

 private:
  static HWY_INLINE Vector load_words(const float* from, int64_t count) {
    const Vector wanted =
        _mm256_cmpgt_epi32(Avx2::repeat(static_cast<int32_t>(count)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    return _mm256_maskload_epi32(reinterpret_cast<const int*>(from), wanted);
  }

  // Two inputs that add up to at most 256, times weights from -128 to 127, fit 16 bits.
  template <int kRows>
  static HWY_INLINE bool cannot_saturate(const float* const (&runs)[kRows], int64_t k, int64_t count) {
    Vector greatest = _mm256_setzero_si256();
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r)
      greatest = _mm256_max_epi16(greatest, _mm256_maddubs_epi16(load_words(runs[r] + k, count), _mm256_set1_epi8(1)));
    return _mm256_movemask_epi8(_mm256_cmpgt_epi16(greatest, _mm256_set1_epi16(256))) == 0;
  }

  // A word's even bytes make one pair of 16-bit numbers, and its odd bytes another.
  template <bool kFlips, int kRows, int kVectors>
  static HWY_INLINE void add_widened(Vector (&totals)[kRows][kVectors], const float* const (&runs)[kRows],
                                     int64_t first, int64_t count, WeightCursor& at) {
    alignas(Vector) float pairs[2][kRows][Avx2::kLanes];
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) {
      const Vector words = load_words(runs[r] + first, count), x = kFlips ? Avx2::flip_signs(words) : words;
      Avx2::store(_mm256_and_si256(x, _mm256_set1_epi16(0xff)), pairs[0][r]);
      Avx2::store(_mm256_srli_epi16(x, 8), pairs[1][r]);
    }
    for (int64_t k = 0; k < count; ++k, at.panel += kVectors * Avx2::kLanes, at.upcoming += at.upcoming_step) {
      Avx2::prefetch(at.upcoming);
      HWY_UNROLL(2)
      for (int odd = 0; odd < 2; ++odd) {
        Vector weights[kVectors];
        HWY_UNROLL(8)
        for (int v = 0; v < kVectors; ++v) {
          const Vector bytes = Avx2::load(at.panel + v * Avx2::kLanes);
          weights[v] = _mm256_srai_epi16(odd != 0 ? bytes : _mm256_slli_epi16(bytes, 8), 8);
        }
        HWY_UNROLL(8)
        for (int r = 0; r < kRows; ++r) {
          const Vector x = _mm256_castps_si256(_mm256_broadcast_ss(&pairs[odd][r][k]));
          HWY_UNROLL(8)
          for (int v = 0; v < kVectors; ++v) totals[r][v] = Avx2::add_pairs(totals[r][v], x, weights[v]);
        }
        HWY_FENCE;
      }
    }
  }
};

}  // namespace

constinit const DotKernels kAvx2Kernels = kDotKernels<Avx2, Avx2Steps>;

}  // namespace cupola::cpu
#else
constinit const cupola::cpu::DotKernels cupola::cpu::kAvx2Kernels = {};
#endif
