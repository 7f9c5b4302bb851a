// The operations of ir/op.hpp on the four compute types, by their names there.
#pragma once

#include "common.cuh"

#define LIBRARY_FUNCTION(name)                           \
  INLINE float op_##name(float x) { return name##f(x); } \
  INLINE double op_##name(double x) { return name(x); }
LIBRARY_FUNCTION(floor)
LIBRARY_FUNCTION(ceil)
LIBRARY_FUNCTION(trunc)
LIBRARY_FUNCTION(sqrt)
LIBRARY_FUNCTION(rsqrt)
LIBRARY_FUNCTION(exp)
LIBRARY_FUNCTION(expm1)
LIBRARY_FUNCTION(log)
LIBRARY_FUNCTION(log1p)
LIBRARY_FUNCTION(sin)
LIBRARY_FUNCTION(cos)
LIBRARY_FUNCTION(tan)
LIBRARY_FUNCTION(asin)
LIBRARY_FUNCTION(acos)
LIBRARY_FUNCTION(atan)
LIBRARY_FUNCTION(sinh)
LIBRARY_FUNCTION(cosh)
LIBRARY_FUNCTION(tanh)
LIBRARY_FUNCTION(asinh)
LIBRARY_FUNCTION(acosh)
LIBRARY_FUNCTION(atanh)
LIBRARY_FUNCTION(erf)
LIBRARY_FUNCTION(erfc)
LIBRARY_FUNCTION(lgamma)

INLINE float op_round(float x) { return rintf(x); }
INLINE double op_round(double x) { return rint(x); }
INLINE float op_pow(float x, float y) { return powf(x, y); }
INLINE double op_pow(double x, double y) { return pow(x, y); }
INLINE float op_atan2(float y, float x) { return atan2f(y, x); }
INLINE double op_atan2(double y, double x) { return atan2(y, x); }
INLINE float op_abs(float x) { return fabsf(x); }
INLINE double op_abs(double x) { return fabs(x); }
INLINE float op_rem(float a, float b) { return fmodf(a, b); }
INLINE double op_rem(double a, double b) { return fmod(a, b); }

#define GENERIC      \
  template <class T> \
  INLINE
GENERIC T op_sigmoid(T x) { return 1 / (1 + op_exp(-x)); }
GENERIC T op_gelu(T x) { return x * T(0.5) * (1 + op_erf(x * T(0.70710678118654752440))); }
GENERIC T op_neg(T x) { return -x; }
GENERIC T op_add(T a, T b) { return a + b; }
GENERIC T op_sub(T a, T b) { return a - b; }
GENERIC T op_mul(T a, T b) { return a * b; }
GENERIC T op_div(T a, T b) { return a / b; }
GENERIC T op_min(T a, T b) { return a < b || a != a ? a : b; }
GENERIC T op_max(T a, T b) { return a > b || a != a ? a : b; }
GENERIC T op_and(T a, T b) { return a & b; }
GENERIC T op_or(T a, T b) { return a | b; }
GENERIC T op_xor(T a, T b) { return a ^ b; }
GENERIC bool op_equal(T a, T b) { return a == b; }
GENERIC bool op_not_equal(T a, T b) { return a != b; }
GENERIC bool op_less(T a, T b) { return a < b; }
GENERIC bool op_less_equal(T a, T b) { return a <= b; }
GENERIC T op_select(bool condition, T a, T b) { return condition ? a : b; }

#if __CUDA_ARCH__ >= 800
INLINE float op_min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
INLINE float op_max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

INLINE bool op_not(bool x) { return !x; }
INLINE i64 op_not(i64 x) { return ~x; }
INLINE i64 op_neg(i64 x) { return i64(0 - u64(x)); }
INLINE i64 op_abs(i64 x) { return x < 0 ? op_neg(x) : x; }
INLINE i64 op_add(i64 a, i64 b) { return i64(u64(a) + u64(b)); }
INLINE i64 op_sub(i64 a, i64 b) { return i64(u64(a) - u64(b)); }
INLINE i64 op_mul(i64 a, i64 b) { return i64(u64(a) * u64(b)); }
INLINE i64 op_div(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? op_neg(a) : a / b; }
INLINE i64 op_rem(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }
INLINE i64 op_shift_left(i64 a, i64 count) { return u64(count) > 63 ? 0 : i64(u64(a) << count); }
INLINE i64 op_shift_right(i64 a, i64 count) { return a >> (u64(count) > 63 ? 63 : count); }

// Cheaper forms for kernels that store only halves. Each errs by far less than a half's rounding.
INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float quick_exp(float x) { return __expf(x); }
INLINE float quick_sigmoid(float x) { return quick_reciprocal(1 + quick_exp2(x * -1.44269504f)); }

INLINE float quick_tanh(float x) {
  const float away_from_zero = 1 - 2 * quick_reciprocal(1 + quick_exp2(x * 2.88539008f));
  return fabsf(x) < 0.01f ? x : away_from_zero;
}

// The exact GELU, from the tail Q of the normal distribution. The polynomial is a weighted minimax fit of log2 Q on
// [0, 6] that keeps falling beyond, and it leaves an error under 1e-5.
INLINE float quick_gelu(float x) {
  const float t = fabsf(x);
  float log_tail = -0.00032589715f * t + 0.0060453972f;
  log_tail = log_tail * t - 0.049518297f;
  log_tail = log_tail * t - 0.461839f;
  log_tail = log_tail * t - 1.1503823f;
  const float tail = quick_exp2(log_tail * t - 1.000029f);
  return x * (x < 0 ? tail : 1 - tail);
}

// For kernels that store only 8-bit values. A minimax fit to the exact GELU, with an error under 3e-4.
INLINE float coarse_gelu(float x) {
  float odd = x * (0.0347f * (x * x) + 0.80015f);
  asm("tanh.approx.f32 %0, %0;" : "+f"(odd));
  const float half = 0.5f * x;
  return fmaf(half, odd, half);
}

// Index arithmetic, as in ir/expr.hpp.
GENERIC T floor_div(T a, T b) { return b <= 0 ? 0 : a / b - (a % b < 0); }
GENERIC T floor_mod(T a, T b) { return b <= 0 ? 0 : a - b * floor_div(a, b); }
// For a >= 0 and b > 0, where unsigned division is shorter.
INLINE int plain_div(int a, int b) { return u32(a) / u32(b); }
INLINE int plain_mod(int a, int b) { return u32(a) % u32(b); }
INLINE i64 plain_div(i64 a, i64 b) { return (a | b) >> 32 ? u64(a) / u64(b) : u32(a) / u32(b); }
INLINE i64 plain_mod(i64 a, i64 b) { return a - b * plain_div(a, b); }
