// The routines on F32 that matter for speed, compiled once for each instruction set.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/routines.hpp"
#include "backends/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/vector_routines.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace cupola::cpu::HWY_NAMESPACE {
namespace {

using Bytes = hn::Rebind<uint8_t, Floats>;
using Shorts = hn::Rebind<uint16_t, Floats>;
using Words = hn::RebindToUnsigned<Floats>;

HWY_INLINE Vector neg_of(Vector x) { return hn::Neg(x); }
HWY_INLINE Vector abs_of(Vector x) { return hn::Abs(x); }
HWY_INLINE Vector same(Vector x) { return x; }
HWY_INLINE Vector sum_of(Vector a, Vector b) { return hn::Add(a, b); }
HWY_INLINE Vector difference_of(Vector a, Vector b) { return hn::Sub(a, b); }
HWY_INLINE Vector product_of(Vector a, Vector b) { return hn::Mul(a, b); }
HWY_INLINE Vector quotient_of(Vector a, Vector b) { return hn::Div(a, b); }
// Highway's one-lane fallback only approximates these, so it leaves them to <cmath>.
#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_INLINE Vector floor_of(Vector x) { return hn::Floor(x); }
HWY_INLINE Vector ceil_of(Vector x) { return hn::Ceil(x); }
HWY_INLINE Vector round_of(Vector x) { return hn::Round(x); }
HWY_INLINE Vector trunc_of(Vector x) { return hn::Trunc(x); }
HWY_INLINE Vector sqrt_of(Vector x) { return hn::Sqrt(x); }
HWY_INLINE Vector rsqrt_of(Vector x) { return hn::Div(splat(1), hn::Sqrt(x)); }
#endif

template <Vector (*kFunction)(Vector)>
void unary(const Block* blocks, int64_t rows, int64_t columns) {
  const Block to = blocks[0], from = blocks[1];
  for (int64_t r = 0; r < rows; ++r) {
    float* out = to.row<float>(r);
    const float* x = from.row<float>(r);
    int64_t c = 0;
    for (; c + kLanes <= columns; c += kLanes) store(kFunction(load(x + c)), out + c);
    if (c < columns) store(kFunction(load(x + c, columns - c)), out + c, columns - c);
  }
}

template <Vector (*kFunction)(Vector, Vector), bool kRepeatA, bool kRepeatB>
HWY_INLINE void binary_loop(const Block* blocks, int64_t rows, int64_t columns) {
  const Block to = blocks[0], first = blocks[1], second = blocks[2];
  for (int64_t r = 0; r < rows; ++r) {
    float* out = to.row<float>(r);
    const float *a = first.row<float>(r), *b = second.row<float>(r);
    const Vector a0 = splat(*a), b0 = splat(*b);
    int64_t c = 0;
    HWY_UNROLL(2)
    for (; c + kLanes <= columns; c += kLanes) {
      store(kFunction(kRepeatA ? a0 : load(a + c), kRepeatB ? b0 : load(b + c)), out + c);
    }
    if (const int64_t rest = columns - c; rest > 0) {
      store(kFunction(kRepeatA ? a0 : load(a + c, rest), kRepeatB ? b0 : load(b + c, rest)), out + c, rest);
    }
  }
}

template <Vector (*kFunction)(Vector, Vector)>
void binary(const Block* blocks, int64_t rows, int64_t columns) {
  if (blocks[2].column_stride == 0) return binary_loop<kFunction, false, true>(blocks, rows, columns);
  if (blocks[1].column_stride == 0) return binary_loop<kFunction, true, false>(blocks, rows, columns);
  binary_loop<kFunction, false, false>(blocks, rows, columns);
}

HWY_INLINE Vector load_or_repeat(const float* row, int64_t stride, int64_t column) {
  return stride == 0 ? splat(*row) : load(row + column);
}

template <Op kOp>
void compare(const Block* blocks, int64_t rows, int64_t columns) {
  const int64_t a_step = blocks[1].column_stride, b_step = blocks[2].column_stride;
  for (int64_t r = 0; r < rows; ++r) {
    auto* out = blocks[0].row<uint8_t>(r);
    const float *a = blocks[1].row<float>(r), *b = blocks[2].row<float>(r);
    int64_t c = 0;
    for (; c + kLanes <= columns; c += kLanes) {
      const Vector x = load_or_repeat(a, a_step, c), y = load_or_repeat(b, b_step, c);
      const auto holds = kOp == Op::Less        ? hn::Lt(x, y)
                         : kOp == Op::LessEqual ? hn::Le(x, y)
                         : kOp == Op::Equal     ? hn::Eq(x, y)
                                                : hn::Not(hn::Eq(x, y));
      const auto ones = hn::IfThenElseZero(hn::RebindMask(Ints(), holds), hn::Set(Ints(), 1));
      hn::StoreU(hn::DemoteTo(Bytes(), ones), Bytes(), out + c);
    }
    for (; c < columns; ++c) {
      const float x = a[c * a_step], y = b[c * b_step];
      out[c] = kOp == Op::Less ? x < y : kOp == Op::LessEqual ? x <= y : kOp == Op::Equal ? x == y : x != y;
    }
  }
}

HWY_INLINE void fill_row(float* out, const float* value, int64_t columns) {
  const Vector x = splat(*value);
  for (int64_t c = 0; c < columns; c += kLanes) store(x, out + c, std::min(kLanes, columns - c));
}

void select(const Block* blocks, int64_t rows, int64_t columns) {
  const int64_t a_step = blocks[2].column_stride, b_step = blocks[3].column_stride;
  for (int64_t r = 0; r < rows; ++r) {
    float* out = blocks[0].row<float>(r);
    const uint8_t* condition = blocks[1].row<uint8_t>(r);
    if (blocks[1].column_stride == 0) {
      const Block& chosen = blocks[*condition ? 2 : 3];
      const Block pair[] = {{out}, {chosen.row<float>(r)}};
      chosen.column_stride == 0 ? fill_row(out, chosen.row<float>(r), columns) : unary<same>(pair, 1, columns);
      continue;
    }
    const float *a = blocks[2].row<float>(r), *b = blocks[3].row<float>(r);
    int64_t c = 0;
    for (; c + kLanes <= columns; c += kLanes) {
      const auto unset = hn::Eq(hn::PromoteTo(Ints(), hn::LoadU(Bytes(), condition + c)), hn::Zero(Ints()));
      const Vector x = load_or_repeat(a, a_step, c), y = load_or_repeat(b, b_step, c);
      store(hn::IfThenElse(hn::RebindMask(Floats(), unset), y, x), out + c);
    }
    for (; c < columns; ++c) out[c] = condition[c] ? a[c * a_step] : b[c * b_step];
  }
}

// Four running totals hide the latency.
template <Vector (*kFunction)(Vector, Vector)>
HWY_INLINE Vector fold_row(const float* x, int64_t columns, float identity) {
  Vector t0 = splat(identity), t1 = t0, t2 = t0, t3 = t0;
  int64_t c = 0;
  for (; c + 4 * kLanes <= columns; c += 4 * kLanes) {
    t0 = kFunction(t0, load(x + c));
    t1 = kFunction(t1, load(x + c + kLanes));
    t2 = kFunction(t2, load(x + c + 2 * kLanes));
    t3 = kFunction(t3, load(x + c + 3 * kLanes));
  }
  for (; c + kLanes <= columns; c += kLanes) t0 = kFunction(t0, load(x + c));
  if (const int64_t rest = columns - c; rest > 0) {
    t1 = hn::IfThenElse(hn::FirstN(Floats(), rest), kFunction(t1, load(x + c, rest)), t1);
  }
  return kFunction(kFunction(t0, t1), kFunction(t2, t3));
}

template <Op kOp>
void fold(const Block* blocks, int64_t rows, int64_t columns) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (int64_t r = 0; r < rows; ++r) {
    const float* x = blocks[1].row<float>(r);
    float& total = *blocks[0].row<float>(r);
    if constexpr (kOp == Op::Add) {
      // Short pieces keep the sum accurate, however few the lanes.
      constexpr int64_t kPiece = 64 * kLanes;
      double sum = 0;
      for (int64_t c = 0; c < columns; c += kPiece) {
        sum += sum_of_lanes(fold_row<sum_of>(x + c, std::min(kPiece, columns - c), 0));
      }
      total = static_cast<float>(sum);
    } else if constexpr (kOp == Op::Mul) {
      float lanes[kLanes];
      store(fold_row<product_of>(x, columns, 1), lanes);
      total = 1;
      for (const float lane : lanes) total *= lane;
    } else {
      const Vector best =
          kOp == Op::Min ? fold_row<min_of>(x, columns, kInfinity) : fold_row<max_of>(x, columns, -kInfinity);
      total = hn::GetLane(kOp == Op::Min ? hn::MinOfLanes(Floats(), best) : hn::MaxOfLanes(Floats(), best));
      if (!hn::AllFalse(Floats(), hn::IsNaN(best))) total = std::numeric_limits<float>::quiet_NaN();
    }
  }
}

HWY_INLINE void widen_bf16(const uint16_t* in, float* out) {
  store(hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), hn::LoadU(Shorts(), in)))), out);
}

// Highway's own conversion truncates in some versions.
HWY_INLINE void narrow_bf16(const float* in, uint16_t* out) {
  const Vector x = load(in);
  const auto bits = hn::BitCast(Words(), x);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
  const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), hn::Set(Words(), 0x7fff)));
  const auto result = hn::IfThenElse(hn::RebindMask(Words(), hn::IsNaN(x)), hn::Set(Words(), 0x7fc0), rounded);
  hn::StoreU(hn::DemoteTo(Shorts(), hn::BitCast(Ints(), result)), Shorts(), out);
}

// Elsewhere Highway emulates F16, without infinities or rounding.
#undef CUPOLA_CONVERTS_F16
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || (HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128)
#define CUPOLA_CONVERTS_F16
using Halves = hn::Rebind<hwy::float16_t, Floats>;
HWY_INLINE void widen_f16(const hwy::float16_t* in, float* out) {
  store(hn::PromoteTo(Floats(), hn::LoadU(Halves(), in)), out);
}
HWY_INLINE void narrow_f16(const float* in, hwy::float16_t* out) {
  hn::StoreU(hn::DemoteTo(Halves(), load(in)), Halves(), out);
}
#endif

#if HWY_TARGET != HWY_SCALAR
// out[i][j] = in[j][i], for a square with sides of 16 bytes.
template <class T>
HWY_INLINE void transpose_square(const T* in, int64_t in_stride, T* out, int64_t out_stride) {
  constexpr int kSide = 16 / sizeof(T);
  const hn::FixedTag<T, kSide> tag;
  hn::Vec<decltype(tag)> rows[kSide], mixed[kSide];
  HWY_UNROLL(16)
  for (int i = 0; i < kSide; ++i) rows[i] = hn::LoadU(tag, in + i * in_stride);
  // Each round moves one bit of an element's row into its column.
  HWY_UNROLL(4)
  for (int round = 1; round < kSide; round *= 2) {
    HWY_UNROLL(8)
    for (int i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(tag, rows[i], rows[i + kSide / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(tag, rows[i], rows[i + kSide / 2]);
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
  HWY_UNROLL(16)
  for (int i = 0; i < kSide; ++i) hn::StoreU(rows[i], tag, out + i * out_stride);
}

// `to` is contiguous along its columns, and `from` along its rows. Both sides are at least a square's.
// Long strides map many cache lines to one set, so each line is used up at once, through a buffer if need be.
template <class T>
void transpose(const Block& to, const Block& from, int64_t rows, int64_t columns) {
  constexpr int64_t kSide = 16 / sizeof(T), kLine = 64 / sizeof(T), kWidth = 64;
  T buffer[kLine * kWidth];
  const bool buffered = to.row_stride * sizeof(T) >= 1024;
  // The last of the pieces moves back, over the one before, until it has a whole square.
  for (int64_t r0 = 0; r0 < rows; r0 += kLine) {
    const int64_t top = std::min(r0, rows - kSide), height = std::min(kLine, rows - top);
    for (int64_t c0 = 0; c0 < columns; c0 += kWidth) {
      const int64_t left = std::min(c0, columns - kSide), width = std::min(kWidth, columns - left);
      const Block in = from.from(top, left, sizeof(T)), target = to.from(top, left, sizeof(T));
      const Block out = buffered ? Block{buffer, kWidth} : target;
      for (int64_t c = 0; c < width; c += kSide) {
        for (int64_t r = 0; r < height; r += kSide) {
          const int64_t y = std::min(r, height - kSide), x = std::min(c, width - kSide);
          transpose_square(in.row<T>(y) + x * in.column_stride, in.column_stride, out.row<T>(y) + x, out.row_stride);
        }
      }
      for (int64_t r = 0; buffered && r < height; ++r) std::memcpy(target.row<T>(r), out.row<T>(r), width * sizeof(T));
    }
  }
}
#endif

// Three planes become pixels, as an image's do before its first convolution.
void interleave_three(float* to, const float* from, int64_t plane_stride, int64_t pixels) {
  for (int64_t first = 0; first < pixels; first += kLanes) {
    const int64_t at = std::min(first, pixels - kLanes);
    hn::StoreInterleaved3(load(from + at), load(from + plane_stride + at), load(from + 2 * plane_stride + at), Floats(),
                          to + 3 * at);
  }
}

template <class T>
void copy(const Block* blocks, int64_t rows, int64_t columns) {
  const Block &to = blocks[0], &from = blocks[1];
  if (sizeof(T) == sizeof(float) && columns >= 4 && to.column_stride == 1) {
    if (from.column_stride == 1) return unary<same>(blocks, rows, columns);
    if (from.column_stride == 0) {
      for (int64_t r = 0; r < rows; ++r) fill_row(to.row<float>(r), from.row<float>(r), columns);
      return;
    }
  }
  if constexpr (sizeof(T) == sizeof(float)) {
    if (rows == 3 && columns >= kLanes && to.row_stride == 1 && to.column_stride == 3 && from.column_stride == 1)
      return interleave_three(to.row<float>(0), from.row<float>(0), from.row_stride, columns);
    if (columns == 3 && rows >= kLanes && to.column_stride == 1 && to.row_stride == 3 && from.row_stride == 1)
      return interleave_three(to.row<float>(0), from.row<float>(0), from.column_stride, rows);
  }
#if HWY_TARGET != HWY_SCALAR
  if (std::min(rows, columns) * sizeof(T) >= 16) {
    if (to.column_stride == 1 && from.row_stride == 1) return transpose<T>(to, from, rows, columns);
    if (to.row_stride == 1 && from.column_stride == 1) {
      return transpose<T>({to.data, to.column_stride, 1}, {from.data, 1, from.row_stride}, columns, rows);
    }
  }
#endif
  plain_copy_routine(sizeof(T))(blocks, rows, columns);
}

Routine find_copy(size_t element_bytes) {
  switch (element_bytes) {
    case 1: return copy<uint8_t>;
    case 2: return copy<uint16_t>;
    case 4: return copy<uint32_t>;
    default: return nullptr;
  }
}

Routine find_op(Op op) {
  switch (op) {
    case Op::Neg: return unary<neg_of>;
    case Op::Abs: return unary<abs_of>;
#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
    case Op::Floor: return unary<floor_of>;
    case Op::Ceil: return unary<ceil_of>;
    case Op::Round: return unary<round_of>;
    case Op::Trunc: return unary<trunc_of>;
    case Op::Sqrt: return unary<sqrt_of>;
    case Op::Rsqrt: return unary<rsqrt_of>;
#endif
    case Op::Exp: return unary<exp_of>;
    case Op::Tanh: return unary<tanh_of>;
    case Op::Erf: return unary<erf_of>;
    case Op::Sigmoid: return unary<sigmoid_of>;
    case Op::Gelu: return unary<gelu_of>;
    case Op::Add: return binary<sum_of>;
    case Op::Sub: return binary<difference_of>;
    case Op::Mul: return binary<product_of>;
    case Op::Div: return binary<quotient_of>;
    case Op::Min: return binary<min_of>;
    case Op::Max: return binary<max_of>;
    case Op::Equal: return compare<Op::Equal>;
    case Op::NotEqual: return compare<Op::NotEqual>;
    case Op::Less: return compare<Op::Less>;
    case Op::LessEqual: return compare<Op::LessEqual>;
    case Op::Select: return select;
    default: return nullptr;
  }
}

Routine find_convert(DType from, DType to) {
  if (from == DType::BF16) return convert<uint16_t, float, widen_bf16>;
  if (from == DType::F32 && to == DType::BF16) return convert<float, uint16_t, narrow_bf16>;
#ifdef CUPOLA_CONVERTS_F16
  if (from == DType::F16) return convert<hwy::float16_t, float, widen_f16>;
  if (from == DType::F32 && to == DType::F16) return convert<float, hwy::float16_t, narrow_f16>;
#endif
  return nullptr;
}

Routine find_fold(Op op) {
  switch (op) {
    case Op::Add: return fold<Op::Add>;
    case Op::Mul: return fold<Op::Mul>;
    case Op::Min: return fold<Op::Min>;
    case Op::Max: return fold<Op::Max>;
    default: return nullptr;
  }
}

}  // namespace

const VectorRoutines* routine_table() {
  static const VectorRoutines table = {find_op, find_convert, find_fold, find_copy, hwy::TargetName(HWY_TARGET)};
  return &table;
}

}  // namespace cupola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cupola::cpu {

HWY_EXPORT(routine_table);
const VectorRoutines& vector_routines() { return *HWY_DYNAMIC_DISPATCH(routine_table)(); }

}  // namespace cupola::cpu
#endif
