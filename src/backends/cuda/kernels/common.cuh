// Types, conversions and memory access for every kernel. NVRTC compiles it with no other header.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

INLINE float infinity() { return __int_as_float(0x7f800000); }

// The narrow floats convert to and from float, and have no arithmetic of their own.
struct f16 {
  u16 bits;
  f16() = default;
  INLINE explicit f16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  INLINE operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct bf16 {
  u16 bits;
  bf16() = default;
  INLINE explicit bf16(float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    const u32 wide = __float_as_uint(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  INLINE operator float() const { return __uint_as_float(u32(bits) << 16); }
};

// PyTorch's float8_e4m3fn: no infinity, and what is too large becomes NaN.
struct f8e4m3 {
  u8 bits;
  f8e4m3() = default;
  INLINE explicit f8e4m3(float x) {
    // Scaling moves the exponent bias to this format's, subnormals included; the rest rounds to three bits.
    const u32 wide = __float_as_uint(fabsf(x) * 0x1p-120f);
    const u32 magnitude = fabsf(x) <= 464.0f ? (wide + 0x7ffff + (wide >> 20 & 1)) >> 20 : 0x7f;
    bits = magnitude | (__float_as_uint(x) >> 24 & 0x80);
  }
  INLINE operator float() const {
#if __CUDA_ARCH__ >= 890
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(bits)));
    return __builtin_bit_cast(f16, u16(pair));
#else
    if ((bits & 0x7f) == 0x7f) return __int_as_float(0x7fffffff);
    return __uint_as_float(u32(bits & 0x80) << 24 | u32(bits & 0x7f) << 20) * 0x1p120f;
#endif
  }
};

// Two floats as a pair of T in one register, the first in the low half.
template <class T>
INLINE u32 pack_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  if constexpr (kSame<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return T(low).bits | u32(T(high).bits) << 16;
#endif
}

// Two floats as the nearest values of the 8-bit type T, the first in the low byte, below the low half of `above`.
template <class T>
INLINE u32 saturate_pair(float low, float high, u32 above = 0) {
  u32 word;
  if constexpr (kSame<T, i8>) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;"
        : "=r"(word)
        : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)), "r"(above));
  } else if constexpr (kSame<T, u8>) {
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;"
        : "=r"(word)
        : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)), "r"(above));
  } else {
    u16 pair;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#else
    const auto bits = [](float x) { return f8e4m3(fabsf(x) > 448.0f ? copysignf(448.0f, x) : x).bits; };
    pair = bits(low) | bits(high) << 8;
#endif
    word = pair | above << 16;
  }
  return word;
}

template <class T>
INLINE T from_low_byte(u32 word) {
  if constexpr (kSame<T, f8e4m3>) {
    T element;
    element.bits = word;
    return element;
  } else {
    return T(word);
  }
}

template <class T>
INLINE T saturate(float x) {
  return from_low_byte<T>(saturate_pair<T>(x, 0));
}

// An 8-bit T in memory that floats are saturated to as they are stored.
template <class T>
struct Saturating {
  T value;
  Saturating() = default;
  INLINE explicit Saturating(float x) : value(saturate<T>(x)) {}
};

// A byte in the mantissa of 2^23 needs no conversion, which has an eighth of the rate of an addition.
INLINE float byte_to_float(u8 x) { return __uint_as_float(0x4b000000 | x) - 0x1p23f; }
INLINE float byte_to_float(i8 x) { return __uint_as_float(0x4b000080 ^ u8(x)) - (0x1p23f + 128); }

template <class T>
INLINE float to_float(T x) {
  if constexpr (kSame<T, i8> || kSame<T, u8>) {
    return byte_to_float(x);
  } else {
    return x;
  }
}

// N neighbouring elements, moved by the widest loads and stores that their size allows.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  static constexpr bool kPaired = (kSame<T, f16> || kSame<T, bf16>)&&N % 2 == 0;
  T at[N];
  INLINE T operator[](int i) const { return at[i]; }
  template <class From>
  INLINE void set(const From (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) at[i] = T(values[i]);
  }
};

// Halves stay in pairs, so that they take half the registers and convert two at a time.
template <class T, int N>
struct alignas(N < 8 ? 2 * N : 16) PairedVector {
  u32 pairs[N / 2];
  INLINE T operator[](int i) const {
    T element;
    element.bits = i % 2 ? pairs[i / 2] >> 16 : pairs[i / 2] & 0xffff;
    return element;
  }
  INLINE void set(const float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += 2) pairs[i / 2] = pack_pair<T>(values[i], values[i + 1]);
  }
};

// Bytes stay in words for the same reasons.
template <class T, int N>
struct alignas(N < 16 ? N : 16) ByteVector {
  u32 words[N / 4];
  INLINE T operator[](int i) const { return from_low_byte<T>(words[i / 4] >> i % 4 * 8); }
  template <class From>
  INLINE void set(const From (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) words[i / 4] = (i % 4 ? words[i / 4] : 0) | u32(u8(T(values[i]))) << i % 4 * 8;
  }
};

template <class T, int N>
struct ByteVector<Saturating<T>, N> : ByteVector<T, N> {
  INLINE void set(const float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      this->words[i / 4] = saturate_pair<T>(values[i], values[i + 1], saturate_pair<T>(values[i + 2], values[i + 3]));
    }
  }
};

template <class T, int N, bool Paired = Vector<T, N>::kPaired,
          bool Bytes = sizeof(T) == 1 && !kSame<T, bool> && !kSame<T, f8e4m3> && N % 4 == 0>
struct VectorChoice {
  using Type = Vector<T, N>;
};
template <class T, int N>
struct VectorChoice<T, N, false, true> {
  using Type = ByteVector<T, N>;
};
template <class T, int N>
struct VectorChoice<T, N, true, false> {
  using Type = PairedVector<T, N>;
};
template <class T, int N>
using Pack = typename VectorChoice<T, N>::Type;

// The address must be aligned to the pack.
template <int N, class T>
INLINE Pack<T, N> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <class T, class From, int N>
INLINE void store_pack(T* to, const From (&values)[N]) {
  Pack<T, N> pack;
  pack.set(values);
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

// The same for global memory, and without a branch, into which the compiler would move the values' arithmetic too.
template <class T, class From, int N>
INLINE void store_pack_if(bool condition, T* to, const From (&values)[N]) {
  union {
    Pack<T, N> pack;
    u32 words[(sizeof(T) * N + 3) / 4];
  } bits;
  bits.pack.set(values);
  const u32* words = bits.words;
  if constexpr (sizeof(T) * N % 16 == 0) {
#pragma unroll
    for (int i = 0; i < sizeof(T) * N / 4; i += 4) {
      asm volatile(
          "{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(u32(condition)),
          "l"(reinterpret_cast<u32*>(to) + i), "r"(words[i]), "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3]));
    }
  } else if constexpr (sizeof(T) * N == 8) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}" ::"r"(u32(condition)),
                 "l"(to), "r"(words[0]), "r"(words[1]));
  } else if (condition) {
    *reinterpret_cast<Pack<T, N>*>(to) = bits.pack;
  }
}

// The values as they read back once stored.
template <class T, int N>
INLINE Vector<float, N> rounded(const float (&values)[N]) {
  Pack<T, N> pack;
  pack.set(values);
  Vector<float, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result.at[i] = pack[i];
  return result;
}

// Programmatic dependent launch. A kernel starts early, reads only constants, and then waits until every earlier
// kernel has finished. Do not mark pointers __restrict__: loads could then move above the wait.
INLINE void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same, once `addresses` has been computed. It must not be zero. The assembler moves a plain wait above all
// arithmetic and reads of parameters, which puts them on the critical path.
INLINE void wait_for_previous_after(u64 addresses) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{.reg .pred p; setp.ne.u64 p, %0, 0; @p griddepcontrol.wait;}" ::"l"(addresses) : "memory");
#endif
}

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
