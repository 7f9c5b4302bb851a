// Operations on single elements.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace cupola {

// Operands share one type, but for the Bool condition of Select. Integers wrap.
enum class Op : uint8_t {
  // Any number.
  Neg,
  Abs,
  // Floats only. Round goes to the nearest even. Gelu is the exact form, x * (1 + erf(x / sqrt 2)) / 2.
  Floor,
  Ceil,
  Round,
  Trunc,
  Sqrt,
  Rsqrt,
  Exp,
  Expm1,
  Log,
  Log1p,
  Sin,
  Cos,
  Tan,
  Asin,
  Acos,
  Atan,
  Sinh,
  Cosh,
  Tanh,
  Asinh,
  Acosh,
  Atanh,
  Erf,
  Erfc,
  Lgamma,
  Sigmoid,
  Gelu,
  Pow,
  Atan2,
  // Any number. On integers Div truncates, and Div and Rem by zero give 0. Rem has the dividend's sign, as fmod.
  // Min and Max pass a NaN on, and take Bool too.
  Add,
  Sub,
  Mul,
  Div,
  Rem,
  Min,
  Max,
  // Logical on Bool, bitwise on integers.
  Not,
  And,
  Or,
  Xor,
  // Integers only. ShiftRight keeps the sign. A count outside [0, 63] shifts everything out.
  ShiftLeft,
  ShiftRight,
  // Any type; the result is Bool.
  Equal,
  NotEqual,
  Less,
  LessEqual,
  // Select(condition, if true, if false).
  Select,
};

enum class OpDomain : uint8_t { Any, Number, Float, Integer, Bits };

struct OpInfo {
  Op op;
  std::string_view name;
  int arity;
  OpDomain domain;
};

const OpInfo& info(Op op);
std::optional<Op> op_named(std::string_view name);
constexpr bool is_comparison(Op op) { return op >= Op::Equal && op <= Op::LessEqual; }

}  // namespace cupola
