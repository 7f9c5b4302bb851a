// Integer products on AVX-VNNI, for processors that have no AVX-512.
#include "backends/cpu/dot_kernels.hpp"

#if defined(__AVXVNNI__)
#include "backends/cpu/dot_avx-inl.hpp"

namespace cupola::cpu {
namespace {

struct AvxVnni : AvxVectors<AvxVnni> {
  static Vector dot(Vector total, Vector x, Vector weights) { return _mm256_dpbusd_avx_epi32(total, x, weights); }
};

}  // namespace

constinit const DotKernels kAvxVnniKernels = kDotKernels<AvxVnni>;

}  // namespace cupola::cpu
#else
constinit const cupola::cpu::DotKernels cupola::cpu::kAvxVnniKernels = {};
#endif
