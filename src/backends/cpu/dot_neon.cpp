// Integer products on the dot product of Armv8.2.
#include "backends/cpu/dot_kernels.hpp"

#if defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>

#include "backends/cpu/dot_tiles-inl.hpp"

namespace cupola::cpu {
namespace {

struct NeonDot {
  using Vector = int32x4_t;
  static constexpr int kLanes = 4, kPanelVectors = 4;
  static constexpr bool kTakesUnsigned = false;

  static Vector load(const float* from) { return vreinterpretq_s32_f32(vld1q_f32(from)); }
  static void store(Vector x, float* to) { vst1q_f32(to, vreinterpretq_f32_s32(x)); }
  static Vector repeat(int32_t word) { return vdupq_n_s32(word); }
  static Vector flip_signs(Vector x) { return veorq_s32(x, vreinterpretq_s32_s8(vdupq_n_s8(-128))); }
  static Vector dot(Vector total, Vector x, Vector weights) {
    return vdotq_s32(total, vreinterpretq_s8_s32(x), vreinterpretq_s8_s32(weights));
  }
  static Vector to_floats(Vector x) { return vreinterpretq_s32_f32(vcvtq_f32_s32(x)); }
  static void prefetch(const void* /*at*/) {}
};

}  // namespace

constinit const DotKernels kNeonDotKernels = kDotKernels<NeonDot>;

}  // namespace cupola::cpu
#else
constinit const cupola::cpu::DotKernels cupola::cpu::kNeonDotKernels = {};
#endif
