// Conversions between F32 and the 8-bit types, compiled once for each instruction set.

#include "backends/cpu/routines.hpp"
#include "backends/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/byte_routines.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace cupola::cpu::HWY_NAMESPACE {
namespace {

using Integers = hn::Vec<Ints>;

// E4M3's exponent is biased by 120 less than F32's, and its subnormals are multiples of 1/512.
constexpr int kRebias = 120 << 3, kFp8NaN = 0x7f, kLeastNormal = 8;

HWY_INLINE Integers repeat(int32_t x) { return hn::Set(Ints(), x); }

// Adding this leaves the nearest integer in the low bits of the sum.
HWY_INLINE Integers nearest(Vector x) {
  const Vector shift = splat(0x1.8p23F);
  return hn::Sub(hn::BitCast(Ints(), hn::Add(x, shift)), hn::BitCast(Ints(), shift));
}

template <class T>
HWY_INLINE void saturate_integers(const float* in, T* out) {
  const Vector x = load(in), numbers = hn::IfThenElseZero(hn::Eq(x, x), x);
  const Vector bounded = hn::Min(hn::Max(numbers, splat(-256)), splat(256));
  hn::StoreU(hn::DemoteTo(hn::Rebind<T, Floats>(), nearest(bounded)), hn::Rebind<T, Floats>(), out);
}

template <class T>
HWY_INLINE void widen_integers(const T* in, float* out) {
  store(hn::ConvertTo(Floats(), hn::PromoteTo(Ints(), hn::LoadU(hn::Rebind<T, Floats>(), in))), out);
}

HWY_INLINE void saturate_fp8(const float* in, uint8_t* out) {
  const Vector x = load(in), size = hn::Min(hn::Abs(x), splat(448));
  const Integers bits = hn::BitCast(Ints(), size), odd = hn::And(hn::ShiftRight<20>(bits), repeat(1));
  const Integers normal = hn::Sub(hn::ShiftRight<20>(hn::Add(hn::Add(bits, odd), repeat(0x7ffff))), repeat(kRebias));
  Integers code = hn::IfThenElse(hn::Lt(normal, repeat(kLeastNormal + 1)), nearest(hn::Mul(size, splat(512))), normal);
  code = hn::Or(code, hn::And(hn::ShiftRight<24>(hn::BitCast(Ints(), x)), repeat(0x80)));
  code = hn::IfThenElse(hn::RebindMask(Ints(), hn::IsNaN(x)), repeat(kFp8NaN), code);
  hn::StoreU(hn::DemoteTo(hn::Rebind<uint8_t, Floats>(), code), hn::Rebind<uint8_t, Floats>(), out);
}

HWY_INLINE void widen_fp8(const uint8_t* in, float* out) {
  const Integers byte = hn::PromoteTo(Ints(), hn::LoadU(hn::Rebind<uint8_t, Floats>(), in));
  const Integers code = hn::And(byte, repeat(0x7f));
  const Integers subnormal = hn::BitCast(Ints(), hn::Mul(hn::ConvertTo(Floats(), code), splat(1.0F / 512)));
  Integers bits =
      hn::IfThenElse(hn::Lt(code, repeat(kLeastNormal)), subnormal, hn::ShiftLeft<20>(hn::Add(code, repeat(kRebias))));
  bits = hn::IfThenElse(hn::Eq(code, repeat(kFp8NaN)), repeat(0x7fc00000), bits);
  store(hn::BitCast(Floats(), hn::Or(bits, hn::ShiftLeft<24>(hn::And(byte, repeat(0x80))))), out);
}

}  // namespace

Routine find_saturate(DType to) {
  if (to == DType::F8E4M3) return convert<float, uint8_t, saturate_fp8>;
  return to == DType::I8 ? convert<float, int8_t, saturate_integers> : convert<float, uint8_t, saturate_integers>;
}

Routine find_widen(DType from) {
  if (from == DType::F8E4M3) return convert<uint8_t, float, widen_fp8>;
  return from == DType::I8 ? convert<int8_t, float, widen_integers> : convert<uint8_t, float, widen_integers>;
}

}  // namespace cupola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cupola::cpu {

HWY_EXPORT(find_saturate);
HWY_EXPORT(find_widen);
Routine saturate_routine(DType to) { return HWY_DYNAMIC_DISPATCH(find_saturate)(to); }
Routine widen_bytes_routine(DType from) { return HWY_DYNAMIC_DISPATCH(find_widen)(from); }

}  // namespace cupola::cpu
#endif
