#include "ir/op.hpp"

#include <array>

namespace cupola {
namespace {

using enum OpDomain;

constexpr std::array kOps = {
    OpInfo{Op::Neg, "neg", 1, Number},
    OpInfo{Op::Abs, "abs", 1, Number},
    OpInfo{Op::Floor, "floor", 1, Float},
    OpInfo{Op::Ceil, "ceil", 1, Float},
    OpInfo{Op::Round, "round", 1, Float},
    OpInfo{Op::Trunc, "trunc", 1, Float},
    OpInfo{Op::Sqrt, "sqrt", 1, Float},
    OpInfo{Op::Rsqrt, "rsqrt", 1, Float},
    OpInfo{Op::Exp, "exp", 1, Float},
    OpInfo{Op::Expm1, "expm1", 1, Float},
    OpInfo{Op::Log, "log", 1, Float},
    OpInfo{Op::Log1p, "log1p", 1, Float},
    OpInfo{Op::Sin, "sin", 1, Float},
    OpInfo{Op::Cos, "cos", 1, Float},
    OpInfo{Op::Tan, "tan", 1, Float},
    OpInfo{Op::Asin, "asin", 1, Float},
    OpInfo{Op::Acos, "acos", 1, Float},
    OpInfo{Op::Atan, "atan", 1, Float},
    OpInfo{Op::Sinh, "sinh", 1, Float},
    OpInfo{Op::Cosh, "cosh", 1, Float},
    OpInfo{Op::Tanh, "tanh", 1, Float},
    OpInfo{Op::Asinh, "asinh", 1, Float},
    OpInfo{Op::Acosh, "acosh", 1, Float},
    OpInfo{Op::Atanh, "atanh", 1, Float},
    OpInfo{Op::Erf, "erf", 1, Float},
    OpInfo{Op::Erfc, "erfc", 1, Float},
    OpInfo{Op::Lgamma, "lgamma", 1, Float},
    OpInfo{Op::Sigmoid, "sigmoid", 1, Float},
    OpInfo{Op::Gelu, "gelu", 1, Float},
    OpInfo{Op::Pow, "pow", 2, Float},
    OpInfo{Op::Atan2, "atan2", 2, Float},
    OpInfo{Op::Add, "add", 2, Number},
    OpInfo{Op::Sub, "sub", 2, Number},
    OpInfo{Op::Mul, "mul", 2, Number},
    OpInfo{Op::Div, "div", 2, Number},
    OpInfo{Op::Rem, "rem", 2, Number},
    OpInfo{Op::Min, "min", 2, Any},
    OpInfo{Op::Max, "max", 2, Any},
    OpInfo{Op::Not, "not", 1, Bits},
    OpInfo{Op::And, "and", 2, Bits},
    OpInfo{Op::Or, "or", 2, Bits},
    OpInfo{Op::Xor, "xor", 2, Bits},
    OpInfo{Op::ShiftLeft, "shift_left", 2, Integer},
    OpInfo{Op::ShiftRight, "shift_right", 2, Integer},
    OpInfo{Op::Equal, "equal", 2, Any},
    OpInfo{Op::NotEqual, "not_equal", 2, Any},
    OpInfo{Op::Less, "less", 2, Any},
    OpInfo{Op::LessEqual, "less_equal", 2, Any},
    OpInfo{Op::Select, "select", 3, Any},
};

constexpr bool follows_the_enumeration() {
  for (size_t i = 0; i < kOps.size(); ++i) {
    if (kOps[i].op != static_cast<Op>(i)) return false;
  }
  return kOps.back().op == Op::Select;
}
static_assert(follows_the_enumeration());

}  // namespace

const OpInfo& info(Op op) { return kOps[static_cast<size_t>(op)]; }

std::optional<Op> op_named(std::string_view name) {
  for (const OpInfo& entry : kOps) {
    if (entry.name == name) return entry.op;
  }
  return std::nullopt;
}

}  // namespace cupola
