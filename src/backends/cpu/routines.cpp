// Plain loops for every operation and type. Vector routines take over where there is one.
#include "backends/cpu/routines.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>

#include "ir/error.hpp"
#include "ir/polynomial.hpp"

namespace cupola::cpu {
namespace {

using Bool = uint8_t;

template <class T, class Function>
Routine unary(Function /*stateless*/) {
  return [](const Block* blocks, int64_t rows, int64_t columns) {
    using Result = std::invoke_result_t<Function, T>;
    for (int64_t r = 0; r < rows; ++r) {
      auto* out = blocks[0].row<Result>(r);
      const T* x = blocks[1].row<T>(r);
      for (int64_t c = 0; c < columns; ++c) out[c] = Function{}(x[c]);
    }
  };
}

template <class T, class Function>
Routine binary(Function /*stateless*/) {
  return [](const Block* blocks, int64_t rows, int64_t columns) {
    using Result = std::invoke_result_t<Function, T, T>;
    const int64_t a_step = blocks[1].column_stride, b_step = blocks[2].column_stride;
    for (int64_t r = 0; r < rows; ++r) {
      auto* out = blocks[0].row<Result>(r);
      const T *a = blocks[1].row<T>(r), *b = blocks[2].row<T>(r);
      for (int64_t c = 0; c < columns; ++c) out[c] = Function{}(a[c * a_step], b[c * b_step]);
    }
  };
}

template <class T>
void select(const Block* blocks, int64_t rows, int64_t columns) {
  const int64_t step = blocks[1].column_stride, a_step = blocks[2].column_stride, b_step = blocks[3].column_stride;
  for (int64_t r = 0; r < rows; ++r) {
    T* out = blocks[0].row<T>(r);
    const Bool* condition = blocks[1].row<Bool>(r);
    const T *a = blocks[2].row<T>(r), *b = blocks[3].row<T>(r);
    for (int64_t c = 0; c < columns; ++c) out[c] = condition[c * step] ? a[c * a_step] : b[c * b_step];
  }
}

// Integer arithmetic is unsigned, so that it wraps.
template <class T>
using Wrapping = std::conditional_t<std::is_same_v<T, int64_t>, uint64_t, T>;

template <class T, class Make>
Routine with_combiner(Op op, Make make) {
  switch (op) {
    case Op::Add:
      if constexpr (std::is_same_v<T, Bool>) {
        return make([](T a, T b) -> T { return a | b; });
      } else {
        return make([](T a, T b) { return static_cast<T>(Wrapping<T>(a) + Wrapping<T>(b)); });
      }
    case Op::Mul: return make([](T a, T b) { return static_cast<T>(Wrapping<T>(a) * Wrapping<T>(b)); });
    case Op::Min: return make([](T a, T b) { return a < b || std::isnan(a) ? a : b; });
    case Op::Max: return make([](T a, T b) { return a > b || std::isnan(a) ? a : b; });
    default: return nullptr;
  }
}

template <class T>
Routine any_type_op(Op op) {
  switch (op) {
    case Op::Equal: return binary<T>([](T a, T b) -> Bool { return a == b; });
    case Op::NotEqual: return binary<T>([](T a, T b) -> Bool { return a != b; });
    case Op::Less: return binary<T>([](T a, T b) -> Bool { return a < b; });
    case Op::LessEqual: return binary<T>([](T a, T b) -> Bool { return a <= b; });
    case Op::Select: return select<T>;
    default: return with_combiner<T>(op, [](auto combine) { return binary<T>(combine); });
  }
}

template <class T>
Routine float_op(Op op) {
  switch (op) {
    case Op::Neg: return unary<T>([](T x) { return -x; });
    case Op::Abs: return unary<T>([](T x) { return std::fabs(x); });
    case Op::Floor: return unary<T>([](T x) { return std::floor(x); });
    case Op::Ceil: return unary<T>([](T x) { return std::ceil(x); });
    case Op::Round: return unary<T>([](T x) { return std::nearbyint(x); });
    case Op::Trunc: return unary<T>([](T x) { return std::trunc(x); });
    case Op::Sqrt: return unary<T>([](T x) { return std::sqrt(x); });
    case Op::Rsqrt: return unary<T>([](T x) { return 1 / std::sqrt(x); });
    case Op::Exp: return unary<T>([](T x) { return std::exp(x); });
    case Op::Expm1: return unary<T>([](T x) { return std::expm1(x); });
    case Op::Log: return unary<T>([](T x) { return std::log(x); });
    case Op::Log1p: return unary<T>([](T x) { return std::log1p(x); });
    case Op::Sin: return unary<T>([](T x) { return std::sin(x); });
    case Op::Cos: return unary<T>([](T x) { return std::cos(x); });
    case Op::Tan: return unary<T>([](T x) { return std::tan(x); });
    case Op::Asin: return unary<T>([](T x) { return std::asin(x); });
    case Op::Acos: return unary<T>([](T x) { return std::acos(x); });
    case Op::Atan: return unary<T>([](T x) { return std::atan(x); });
    case Op::Sinh: return unary<T>([](T x) { return std::sinh(x); });
    case Op::Cosh: return unary<T>([](T x) { return std::cosh(x); });
    case Op::Tanh: return unary<T>([](T x) { return std::tanh(x); });
    case Op::Asinh: return unary<T>([](T x) { return std::asinh(x); });
    case Op::Acosh: return unary<T>([](T x) { return std::acosh(x); });
    case Op::Atanh: return unary<T>([](T x) { return std::atanh(x); });
    case Op::Erf: return unary<T>([](T x) { return std::erf(x); });
    case Op::Erfc: return unary<T>([](T x) { return std::erfc(x); });
    case Op::Lgamma: return unary<T>([](T x) { return std::lgamma(x); });
    case Op::Sigmoid: return unary<T>([](T x) { return 1 / (1 + std::exp(-x)); });
    case Op::Gelu: return unary<T>([](T x) { return x / 2 * std::erfc(-x / std::numbers::sqrt2_v<T>); });
    case Op::Pow: return binary<T>([](T a, T b) { return std::pow(a, b); });
    case Op::Atan2: return binary<T>([](T a, T b) { return std::atan2(a, b); });
    case Op::Sub: return binary<T>([](T a, T b) { return a - b; });
    case Op::Div: return binary<T>([](T a, T b) { return a / b; });
    case Op::Rem: return binary<T>([](T a, T b) { return std::fmod(a, b); });
    default: return any_type_op<T>(op);
  }
}

template <class T>
Routine bitwise_op(Op op) {
  switch (op) {
    case Op::Not: return unary<T>([](T x) -> T { return std::is_same_v<T, Bool> ? !x : ~x; });
    case Op::And: return binary<T>([](T a, T b) -> T { return a & b; });
    case Op::Or: return binary<T>([](T a, T b) -> T { return a | b; });
    case Op::Xor: return binary<T>([](T a, T b) -> T { return a ^ b; });
    default: return any_type_op<T>(op);
  }
}

Routine integer_op(Op op) {
  using T = int64_t;
  using U = uint64_t;
  switch (op) {
    case Op::Neg: return unary<U>([](U x) { return 0 - x; });
    case Op::Abs: return unary<T>([](T x) { return x < 0 ? 0 - U(x) : U(x); });
    case Op::Sub: return binary<U>([](U a, U b) { return a - b; });
    // The least integer over -1 would trap.
    case Op::Div: return binary<T>([](T a, T b) { return b == 0 ? 0 : b == -1 ? T(0 - U(a)) : a / b; });
    case Op::Rem: return binary<T>([](T a, T b) { return b == 0 || b == -1 ? 0 : a % b; });
    case Op::ShiftLeft: return binary<U>([](U a, U b) { return b > 63 ? 0 : a << b; });
    case Op::ShiftRight: return binary<T>([](T a, T b) { return a >> std::min<U>(b, 63); });
    default: return bitwise_op<T>(op);
  }
}

template <class T>
Routine fold(Op op) {
  return with_combiner<T>(op, []<class Function>(Function) -> Routine {
    return [](const Block* blocks, int64_t rows, int64_t columns) {
      for (int64_t r = 0; r < rows; ++r) {
        const T* x = blocks[1].row<T>(r);
        T total = x[0];
        for (int64_t c = 1; c < columns; ++c) total = Function{}(total, x[c]);
        *blocks[0].row<T>(r) = total;
      }
    };
  });
}

template <class From, class To>
Routine cast() {
  return unary<From>([](From x) {
    if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
      return static_cast<To>(std::fabs(x) < 0x1p63 ? static_cast<int64_t>(x) : std::numeric_limits<int64_t>::min());
    } else {
      return static_cast<To>(x);
    }
  });
}

template <class From, DType kTo, class Bits>
Routine encode() {
  return unary<From>([](From x) {
    Bits bits = 0;
    store_scalar(kTo, double{static_cast<float>(x)}, &bits);
    return bits;
  });
}

template <DType kFrom, class Bits>
Routine decode() {
  return unary<Bits>([](Bits bits) { return static_cast<float>(as_double(load_scalar(kFrom, &bits))); });
}

template <class From>
Routine narrow(DType to) {
  switch (to) {
    case DType::Bool: return unary<From>([](From x) -> Bool { return x != 0; });
    case DType::U8:
    case DType::I8: return cast<From, uint8_t>();
    case DType::I16: return cast<From, uint16_t>();
    case DType::I32: return cast<From, uint32_t>();
    case DType::I64: return cast<From, int64_t>();
    case DType::F8E4M3: return encode<From, DType::F8E4M3, uint8_t>();
    case DType::F16: return encode<From, DType::F16, uint16_t>();
    case DType::BF16: return encode<From, DType::BF16, uint16_t>();
    case DType::F32: return cast<From, float>();
    default: return cast<From, double>();
  }
}

// Elements move by memcpy, since T stands for every type of its size.
template <class T>
void copy(const Block* blocks, int64_t rows, int64_t columns) {
  Block to = blocks[0], from = blocks[1];
  if (to.column_stride == 1 && from.column_stride == 1 && to.row_stride == columns && from.row_stride == columns) {
    columns *= rows;
    rows = std::min<int64_t>(rows, 1);
  }
  // The inner loop follows whichever side would otherwise touch the most cache lines.
  const bool downwards = std::max(to.row_stride, from.row_stride) < std::max(to.column_stride, from.column_stride);
  if (columns == 1 || (rows >= 8 && downwards)) {
    std::swap(to.row_stride, to.column_stride);
    std::swap(from.row_stride, from.column_stride);
    std::swap(rows, columns);
  }
  for (int64_t r = 0; r < rows; ++r) {
    T* out = to.row<T>(r);
    const T* in = from.row<T>(r);
    if (to.column_stride == 1 && from.column_stride == 1) {
      std::memmove(out, in, columns * sizeof(T));
      continue;
    }
    for (int64_t c = 0; c < columns; ++c) {
      std::memcpy(out + c * to.column_stride, in + c * from.column_stride, sizeof(T));
    }
  }
}

int64_t quotient(int64_t a, int64_t b) {
  if (std::has_single_bit(static_cast<uint64_t>(b))) return a >> std::countr_zero(static_cast<uint64_t>(b));
  return b == 0 ? 0 : floor_quotient(a, b);
}

Routine required(Routine routine, Op op, DType type) {
  if (!routine) fail(ErrorKind::Internal, "the CPU backend has no {} on {}", info(op).name, name_of(type));
  return routine;
}

}  // namespace

Routine op_routine(Op op, DType type) {
  switch (type) {
    case DType::Bool: return required(bitwise_op<Bool>(op), op, type);
    case DType::I64: return required(integer_op(op), op, type);
    case DType::F64: return required(float_op<double>(op), op, type);
    default: {
      const Routine vector = vector_routines().op(op);
      return required(vector ? vector : float_op<float>(op), op, type);
    }
  }
}

Routine fold_routine(Op op, DType type) {
  switch (type) {
    case DType::Bool: return required(fold<Bool>(op), op, type);
    case DType::I64: return required(fold<int64_t>(op), op, type);
    case DType::F64: return required(fold<double>(op), op, type);
    default: return required(vector_routines().fold(op), op, type);
  }
}

Routine convert_routine(DType from, DType to) {
  if (from == to) return copy_routine(size_of(from));
  if (is_quantised(from) && to == DType::F32) return widen_bytes_routine(from);
  if (const Routine vector = vector_routines().convert(from, to)) return vector;
  switch (from) {
    case DType::Bool: return narrow<Bool>(to);
    case DType::U8: return cast<uint8_t, int64_t>();
    case DType::I8: return cast<int8_t, int64_t>();
    case DType::I16: return cast<int16_t, int64_t>();
    case DType::I32: return cast<int32_t, int64_t>();
    case DType::I64: return narrow<int64_t>(to);
    case DType::F16: return decode<DType::F16, uint16_t>();
    case DType::BF16: return decode<DType::BF16, uint16_t>();
    case DType::F32: return narrow<float>(to);
    default: return narrow<double>(to);
  }
}

Routine copy_routine(size_t element_bytes) {
  const Routine vector = vector_routines().copy(element_bytes);
  return vector ? vector : plain_copy_routine(element_bytes);
}

Routine plain_copy_routine(size_t element_bytes) {
  switch (element_bytes) {
    case 1: return copy<uint8_t>;
    case 2: return copy<uint16_t>;
    case 4: return copy<uint32_t>;
    default: return copy<uint64_t>;
  }
}

Routine floor_div_routine() {
  return binary<int64_t>([](int64_t a, int64_t b) { return quotient(a, b); });
}

Routine mod_routine() {
  return binary<int64_t>([](int64_t a, int64_t b) { return b == 0 ? 0 : a - quotient(a, b) * b; });
}

}  // namespace cupola::cpu
