// Integer products on AVX-512 VNNI.
#include "backends/cpu/dot_kernels.hpp"

#if defined(__AVX512VNNI__)
#include <immintrin.h>

#include "backends/cpu/dot_tiles-inl.hpp"

namespace cupola::cpu {
namespace {

struct Avx512Vnni {
  using Vector = __m512i;
  static constexpr int kLanes = 16, kPanelVectors = 4;
  static constexpr bool kTakesUnsigned = true;

  static Vector load(const float* from) { return _mm512_loadu_si512(from); }
  static void store(Vector x, float* to) { _mm512_storeu_si512(to, x); }
  static Vector repeat(int32_t word) { return _mm512_set1_epi32(word); }
  static Vector flip_signs(Vector x) { return _mm512_xor_si512(x, _mm512_set1_epi8(-128)); }
  static Vector dot(Vector total, Vector x, Vector weights) { return _mm512_dpbusd_epi32(total, x, weights); }
  static Vector to_floats(Vector x) { return _mm512_castps_si512(_mm512_maskz_cvtepi32_ps(0xffff, x)); }
  static HWY_INLINE void prefetch(const void* at) { _mm_prefetch(static_cast<const char*>(at), _MM_HINT_T0); }
};

}  // namespace

constinit const DotKernels kAvx512VnniKernels = kDotKernels<Avx512Vnni>;

}  // namespace cupola::cpu
#else
constinit const cupola::cpu::DotKernels cupola::cpu::kAvx512VnniKernels = {};
#endif
