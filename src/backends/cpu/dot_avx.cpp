// Integer products on AVX-VNNI, for processors that have no AVX-512.
#include "backends/cpu/dot_kernels.hpp"

#if defined(__AVXVNNI__)
#include <immintrin.h>

#include "backends/cpu/dot_tiles-inl.hpp"

namespace cupola::cpu {
namespace {

struct AvxVnni {
  using Vector = __m256i;
  static constexpr int kLanes = 8, kPanelVectors = 2;
  static constexpr bool kTakesUnsigned = true;

  static Vector load(const float* from) { return _mm256_loadu_si256(reinterpret_cast<const Vector*>(from)); }
  static void store(Vector x, float* to) { _mm256_storeu_si256(reinterpret_cast<Vector*>(to), x); }
  static Vector repeat(int32_t word) { return _mm256_set1_epi32(word); }
  static Vector flip_signs(Vector x) { return _mm256_xor_si256(x, _mm256_set1_epi8(-128)); }
  static Vector dot(Vector total, Vector x, Vector weights) { return _mm256_dpbusd_avx_epi32(total, x, weights); }
  static Vector to_floats(Vector x) { return _mm256_castps_si256(_mm256_cvtepi32_ps(x)); }
  static void prefetch(const void* at) { _mm_prefetch(static_cast<const char*>(at), _MM_HINT_T0); }
};

}  // namespace

constinit const DotKernels kAvxVnniKernels = kDotKernels<AvxVnni>;

}  // namespace cupola::cpu
#else
constinit const cupola::cpu::DotKernels cupola::cpu::kAvxVnniKernels = {};
#endif
