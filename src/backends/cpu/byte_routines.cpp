// Conversions between F32 and the 8-bit types, alone and at the end of a product. Compiled once for each instruction
// set.

#include <type_traits>

#include "backends/cpu/routines.hpp"
#include "backends/cpu/scaled_ending.hpp"
#include "backends/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/byte_routines.cpp"
#include <hwy/foreach_target.h>
// The others must follow that.
#include <hwy/cache_control.h>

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
HWY_INLINE void store_saturated(Vector x, T* out) {
  const Vector bounded = std::is_signed_v<T>
                             ? hn::IfThenElseZero(hn::Eq(x, x), hn::Min(hn::Max(x, splat(-128)), splat(127)))
                             : hn::IfThenElseZero(hn::Gt(x, splat(0)), hn::Min(x, splat(255)));
  const hn::Rebind<T, Floats> bytes;
#if HWY_TARGET == HWY_AVX3
  // Highway 1.0 takes four instructions for this one.
  const hn::Vec128<T> narrow{_mm512_maskz_cvtepi32_epi8(0xffff, _mm512_maskz_cvtps_epi32(0xffff, bounded.raw))};
  hn::StoreU(narrow, bytes, out);
#else
  hn::StoreU(hn::DemoteTo(bytes, nearest(bounded)), bytes, out);
#endif
}

template <class T>
HWY_INLINE Vector load_widened(const T* in) {
  return hn::ConvertTo(Floats(), hn::PromoteTo(Ints(), hn::LoadU(hn::Rebind<T, Floats>(), in)));
}

template <class T>
HWY_INLINE void saturate_integers(const float* in, T* out) {
  store_saturated(load(in), out);
}

template <class T>
HWY_INLINE void widen_integers(const T* in, float* out) {
  store(load_widened(in), out);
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

// These touch only the first `count` elements.
template <class T>
HWY_INLINE Vector load_widened(const T* in, int64_t count) {
  if (count == kLanes) return load_widened(in);
  T padded[kLanes] = {};
  std::memcpy(padded, in, count);
  return load_widened(padded);
}

template <class T>
HWY_INLINE void store_result(Vector x, T* out, int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    store(x, out, count);
  } else if (count == kLanes) {
    store_saturated(x, out);
  } else {
    T padded[kLanes];
    store_saturated(x, padded);
    std::memcpy(out, padded, count);
  }
}

// Neighbouring vectors. Only a lone one may have fewer than kLanes elements.
template <class T, int kVectors>
HWY_INLINE void store_results(const Vector (&x)[kVectors], T* out, int64_t count) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kVectors == 4 && std::is_same_v<T, uint8_t>) {
    // Packing saturates, and a NaN passes the minimum, as its second operand, and converts to the least integer, which
    // packs to 0.
    __m512i steps[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v)
      steps[v] = _mm512_maskz_cvtps_epi32(0xffff, _mm512_maskz_min_ps(0xffff, splat(255).raw, x[v].raw));
    const __m512i bytes =
        _mm512_packus_epi16(_mm512_packs_epi32(steps[0], steps[1]), _mm512_packs_epi32(steps[2], steps[3]));
    const __m512i order = _mm512_set_epi32(15, 11, 7, 3, 14, 10, 6, 2, 13, 9, 5, 1, 12, 8, 4, 0);
    return _mm512_storeu_si512(out, _mm512_maskz_permutexvar_epi32(0xffff, order, bytes));
  }
#endif
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v) store_result(x[v], out + v * kLanes, count);
}

// `Shortcut` is void where there is none.
template <class Result, class Shortcut, bool kClamps>
struct Scaled {
  using enum ScaledEnding::Term;
  static constexpr bool kHasShortcut = !std::is_void_v<Shortcut>;

  static void finish(const ScaledEnding& ending, const Block& sums, int64_t row, int64_t rows, int64_t column,
                     int64_t columns) {
    constexpr int kTogether = 4;
    int64_t c = 0;
    for (; c + kTogether * kLanes <= columns; c += kTogether * kLanes)
      finish_vectors<kTogether>(ending, sums.row<float>(0) + c, sums.row_stride, row, rows, column + c, kLanes);
    for (; c < columns; c += kLanes) {
      const int64_t count = columns - c < kLanes ? columns - c : kLanes;
      finish_vectors<1>(ending, sums.row<float>(0) + c, sums.row_stride, row, rows, column + c, count);
    }
  }

  template <int kVectors>
  static HWY_INLINE void finish_vectors(const ScaledEnding& ending, const float* sums, int64_t sums_stride, int64_t row,
                                        int64_t rows, int64_t column, int64_t count) {
    Vector terms[kTerms][kVectors];
    HWY_UNROLL(4)
    for (int t = 0; t < kTerms; ++t) {
      const float* term = ending.terms[t].row<float>(0);
      const bool is_row = ending.terms[t].column_stride != 0;
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) terms[t][v] = is_row ? load(term + column + v * kLanes, count) : splat(*term);
    }
    // A store of bytes could change anything that is not copied.
    const Block result = ending.result, shortcut = ending.shortcut;
    const float low = ending.low, high = ending.high;
    for (int64_t r = row; r < row + rows; ++r, sums += sums_stride) {
      // The tile below comes soon, and its memory can arrive while its sums are made.
      hwy::Prefetch(result.row<Result>(r + 2 * rows) + column);
      if constexpr (kHasShortcut) hwy::Prefetch(shortcut.row<Shortcut>(r + 2 * rows) + column);
      Vector x[kVectors];
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        x[v] = hn::Add(hn::Mul(load(sums + v * kLanes), terms[kScale][v]), terms[kBias][v]);
        if constexpr (kHasShortcut) {
          const Vector steps = load_widened(shortcut.row<Shortcut>(r) + column + v * kLanes, count);
          x[v] = hn::Add(x[v], hn::Mul(steps, terms[kShortcutScale][v]));
        }
        if constexpr (kClamps) x[v] = hn::Mul(activate<Activation::Clamp>(x[v], low, high), terms[kFactor][v]);
      }
      store_results(x, result.row<Result>(r) + column, count);
    }
  }
};

template <class Result, class Shortcut>
FinishScaled ending_with(bool clamps) {
  return clamps ? Scaled<Result, Shortcut, true>::finish : Scaled<Result, Shortcut, false>::finish;
}

template <class Result>
FinishScaled ending_into(std::optional<DType> shortcut, bool clamps) {
  if (!shortcut) return ending_with<Result, void>(clamps);
  return *shortcut == DType::I8 ? ending_with<Result, int8_t>(clamps) : ending_with<Result, uint8_t>(clamps);
}

}  // namespace

FinishScaled find_scaled_ending(DType result, std::optional<DType> shortcut, bool clamps) {
  if (result == DType::F32) return ending_into<float>(shortcut, clamps);
  return result == DType::I8 ? ending_into<int8_t>(shortcut, clamps) : ending_into<uint8_t>(shortcut, clamps);
}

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
HWY_EXPORT(find_scaled_ending);
FinishScaled scaled_ending(DType result, std::optional<DType> shortcut, bool clamps) {
  return HWY_DYNAMIC_DISPATCH(find_scaled_ending)(result, shortcut, clamps);
}
Routine saturate_routine(DType to) { return HWY_DYNAMIC_DISPATCH(find_saturate)(to); }
Routine widen_bytes_routine(DType from) { return HWY_DYNAMIC_DISPATCH(find_widen)(from); }

}  // namespace cupola::cpu
#endif
