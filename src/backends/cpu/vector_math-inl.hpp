// Vectors of floats: partial loads and stores, and functions accurate to a few units in the last place.
// It is compiled once for each instruction set, hence Highway's toggling guard.
#if defined(CUPOLA_VECTOR_MATH_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef CUPOLA_VECTOR_MATH_INL
#undef CUPOLA_VECTOR_MATH_INL
#else
#define CUPOLA_VECTOR_MATH_INL
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <cstring>

#include "backends/cpu/layer_kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace cupola::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Ints = hn::RebindToSigned<Floats>;
using Vector = hn::Vec<Floats>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr int kVectorRegisters = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 32 : 16;

HWY_INLINE Vector splat(float x) { return hn::Set(Floats(), x); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void store(Vector x, float* to) { hn::StoreU(x, Floats(), to); }

// These touch only the first `count` elements. The other lanes load as zero.
HWY_INLINE Vector load(const float* from, int64_t count) {
  if (count == kLanes) return load(from);
#if HWY_MEM_OPS_MIGHT_FAULT
  float padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(float));
  return load(padded);
#else
  return hn::MaskedLoad(hn::FirstN(Floats(), count), Floats(), from);
#endif
}

HWY_INLINE void store(Vector x, float* to, int64_t count) {
  if (count == kLanes) return store(x, to);
#if HWY_MEM_OPS_MIGHT_FAULT
  float padded[kLanes];
  store(x, padded);
  std::memcpy(to, padded, count * sizeof(float));
#else
  hn::BlendedStore(x, hn::FirstN(Floats(), count), Floats(), to);
#endif
}

// kConvert converts one whole vector.
template <class From, class To, void (*kConvert)(const From*, To*)>
void convert(const Block* blocks, int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; ++r) {
    To* out = blocks[0].row<To>(r);
    const From* in = blocks[1].row<From>(r);
    int64_t c = 0;
    for (; c + kLanes <= columns; c += kLanes) kConvert(in + c, out + c);
    if (c == columns) continue;
    From padded[kLanes] = {};
    To converted[kLanes];
    std::memcpy(padded, in + c, (columns - c) * sizeof(From));
    kConvert(padded, converted);
    std::memcpy(out + c, converted, (columns - c) * sizeof(To));
  }
}

HWY_INLINE float sum_of_lanes(Vector x) { return hn::GetLane(hn::SumOfLanes(Floats(), x)); }

// Coefficients come lowest first. Those below are weighted minimax fits.
HWY_INLINE Vector polynomial(Vector /*x*/, float last) { return splat(last); }
HWY_INLINE Vector polynomial(Vector x, float first, float last) { return hn::MulAdd(splat(last), x, splat(first)); }
// Taking terms in pairs halves the chain of dependent operations, which is what limits speed.
template <class... Rest>
HWY_INLINE Vector polynomial(Vector x, float first, float second, float third, Rest... rest) {
  return hn::MulAdd(polynomial(x, third, rest...), hn::Mul(x, x), polynomial(x, first, second));
}

// These leave a NaN as it is.
HWY_INLINE Vector min_of(Vector a, Vector b) { return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b); }
HWY_INLINE Vector max_of(Vector a, Vector b) { return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b); }
HWY_INLINE Vector at_most(Vector x, float limit) { return hn::IfThenElse(hn::Gt(x, splat(limit)), splat(limit), x); }
HWY_INLINE Vector at_least(Vector x, float limit) { return hn::IfThenElse(hn::Lt(x, splat(limit)), splat(limit), x); }

// Adding this rounds to an integer, which lands in the low bits.
constexpr float kRounder = 0x1.8p23f, kLog2OfE = 1.44269504f;

// exp(x) / 2^n, where n is the integer nearest to x / ln 2.
HWY_INLINE Vector exp_mantissa(Vector x, Vector n) {
  // ln 2 in two parts, the first so short that its product with n is exact.
  const Vector r = hn::MulAdd(n, splat(-1.42860677e-6f), hn::MulAdd(n, splat(-0x1.62e4p-1f), x));
  return hn::MulAdd(polynomial(r, 1.0f, 0.5f, 0.166665182f, 0.041666206f, 0.00836890191f, 0.00139505067f), r, splat(1));
}

// Returns m, where exp(x) = m * 2^exponent.
HWY_INLINE Vector exp_parts(Vector x, hn::Vec<Ints>& exponent) {
  const Vector rounder = splat(kRounder), shifted = hn::MulAdd(x, splat(kLog2OfE), rounder);
  exponent = hn::Sub(hn::BitCast(Ints(), shifted), hn::BitCast(Ints(), rounder));
  return exp_mantissa(x, hn::Sub(shifted, rounder));
}

HWY_INLINE Vector power_of_two(hn::Vec<Ints> exponent) {
  return hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::Add(exponent, hn::Set(Ints(), 127))));
}

// For NaN, and for x in [-87, 88], where the result is a normal number.
HWY_INLINE Vector exp_in_range(Vector x) {
  hn::Vec<Ints> exponent;
  const Vector mantissa = exp_parts(x, exponent);
  return hn::Mul(mantissa, power_of_two(exponent));
}

HWY_INLINE Vector exp_of(Vector x) {
  hn::Vec<Ints> exponent;
  // Underflow is slow on many processors, and masked scores would meet it all the time.
  const auto vanishes = hn::Lt(x, splat(-104.0f));
  const Vector mantissa = exp_parts(hn::IfThenZeroElse(vanishes, at_most(x, 89.0f)), exponent);
  // Two factors reach the subnormals and infinity.
  const auto half = hn::ShiftRight<1>(exponent);
  const Vector partly = hn::Mul(mantissa, power_of_two(half));
  return hn::IfThenZeroElse(vanishes, hn::Mul(partly, power_of_two(hn::Sub(exponent, half))));
}

HWY_INLINE Vector sigmoid_of(Vector x) {
  const Vector ordinary = hn::Div(splat(1), hn::Add(splat(1), exp_in_range(hn::Neg(x))));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-88)), hn::IfThenElse(hn::Gt(x, splat(20)), splat(1), ordinary));
}

// Adding this rounds to an integer n, of which `power_in` makes 2^n.
constexpr float kExponentRounder = kRounder + 127;
HWY_INLINE Vector power_in(Vector shifted) {
  return hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(Ints(), shifted)));
}

// x / (1 + exp(y)). The bounds keep the power of two between 2^-29 and infinity, and a NaN comes through in x.
HWY_INLINE Vector gated_by(Vector x, Vector y) {
  y = hn::Min(hn::Max(y, splat(-20)), splat(89));
  const Vector rounder = splat(kExponentRounder), shifted = hn::MulAdd(y, splat(kLog2OfE), rounder);
  return hn::Div(x, hn::MulAdd(exp_mantissa(y, hn::Sub(shifted, rounder)), power_in(shifted), splat(1)));
}

HWY_INLINE Vector tanh_of(Vector x) {
  const Vector size = at_most(hn::Abs(x), 10.0f), square = hn::Mul(size, size);
  const Vector series = polynomial(square, -0.333332837f, 0.133315146f, -0.0537451431f, 0.0206552185f, -0.00572163006f);
  const Vector near_zero = hn::MulAdd(hn::Mul(series, square), size, size);
  const Vector beyond = hn::Sub(splat(1), hn::Div(splat(2), hn::Add(exp_in_range(hn::Add(size, size)), splat(1))));
  return hn::CopySign(hn::IfThenElse(hn::Lt(size, splat(0.625f)), near_zero, beyond), x);
}

HWY_INLINE Vector erf_of(Vector x) {
  const Vector size = at_most(hn::Abs(x), 4.0f);
  const Vector series = polynomial(hn::Mul(size, size), 0.128379166f, -0.37612626f, 0.112836003f, -0.0268544443f,
                                   0.00518953521f, -0.000802084105f, 7.8891193e-05f);
  const Vector log_erfc = polynomial(hn::Sub(size, splat(1)), -1.84960556f, -2.63896561f, -0.843135357f, -0.0414245799f,
                                     0.00974940229f, -0.00171366229f, 0.000154241716f);
  const Vector beyond = hn::Sub(splat(1), exp_in_range(log_erfc));
  return hn::CopySign(hn::IfThenElse(hn::Lt(size, splat(1)), hn::MulAdd(series, size, size), beyond), x);
}

// The normal distribution's tail comes from a fit to its binary logarithm, which needs no second branch near zero.
// As in x * (1 + erf) / 2, the error is a few units in the last place of x.
HWY_INLINE Vector gelu_of(Vector x) {
  const Vector size = hn::Abs(x);
  const Vector log_tail = polynomial(size, -1.0f, -1.15110624f, -0.459195584f, -0.0525465943f, 0.00715465238f,
                                     -0.000221486931f, -0.000144817081f, 2.92777713e-05f, -1.87069008e-06f);
  const Vector rounder = splat(kExponentRounder), shifted = hn::Add(log_tail, rounder);
  const Vector fraction = hn::Sub(log_tail, hn::Sub(shifted, rounder));
  const Vector mantissa =
      polynomial(fraction, 1.0f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647296f);
  const Vector tail = hn::IfThenElseZero(hn::Lt(size, splat(6)), hn::Mul(mantissa, power_in(shifted)));
  return hn::Mul(x, hn::IfThenElse(hn::Lt(x, splat(0)), tail, hn::Sub(splat(1), tail)));
}

// But for Silu and TanhGelu, the same operations, in the same order, as the program that each stands for.
template <Activation kKind>
HWY_INLINE Vector activate(Vector x, float low, float high) {
  if constexpr (kKind == Activation::Floor) return at_least(x, low);
  if constexpr (kKind == Activation::Clamp) return at_most(at_least(x, low), high);
  if constexpr (kKind == Activation::Silu) return gated_by(x, hn::Neg(x));
  if constexpr (kKind == Activation::TanhGelu)
    return gated_by(x, hn::Mul(x, polynomial(hn::Mul(x, x), -2 * low, -2 * high)));
  if constexpr (kKind == Activation::Gelu) return gelu_of(x);
  // Whatever these make of a NaN, the product with x is one.
  if constexpr (kKind == Activation::HardSwish)
    return hn::Mul(x, hn::Mul(hn::Min(hn::Max(hn::Add(x, splat(3)), splat(0)), splat(6)), splat(1.0f / 6)));
  return x;
}

}  // namespace cupola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
