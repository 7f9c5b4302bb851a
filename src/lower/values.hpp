// The vocabulary that operators are written in, over ir/builder.hpp. Nothing here promotes types.
#pragma once

#include <limits>
#include <vector>

#include "ir/builder.hpp"

namespace cupola::lowering {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// An operand that is a value, or a number that takes the other operand's type and shape.
struct Term {
  Term(Value value) : value(value) {}                         // NOLINT(google-explicit-constructor)
  Term(double number) : number(number) {}                     // NOLINT(google-explicit-constructor)
  Term(int64_t number) : number(number) {}                    // NOLINT(google-explicit-constructor)
  Term(int number) : number(static_cast<int64_t>(number)) {}  // NOLINT(google-explicit-constructor)
  Term(Scalar number) : number(number) {}                     // NOLINT(google-explicit-constructor)
  Value value;
  Scalar number;
};

Value unary(Op op, Value x);
Value binary(Op op, Term a, Term b);
Value where(Value condition, Term a, Term b);

inline Value operator+(Term a, Term b) { return binary(Op::Add, a, b); }
inline Value operator-(Term a, Term b) { return binary(Op::Sub, a, b); }
inline Value operator*(Term a, Term b) { return binary(Op::Mul, a, b); }
inline Value operator/(Term a, Term b) { return binary(Op::Div, a, b); }
inline Value operator&(Term a, Term b) { return binary(Op::And, a, b); }
inline Value operator|(Term a, Term b) { return binary(Op::Or, a, b); }
inline Value operator^(Term a, Term b) { return binary(Op::Xor, a, b); }
inline Value operator~(Value x) { return unary(Op::Not, x); }
inline Value less(Term a, Term b) { return binary(Op::Less, a, b); }
inline Value at_most(Term a, Term b) { return binary(Op::LessEqual, a, b); }
inline Value equals(Term a, Term b) { return binary(Op::Equal, a, b); }
inline Value differs(Term a, Term b) { return binary(Op::NotEqual, a, b); }
inline Value maximum(Term a, Term b) { return binary(Op::Max, a, b); }
inline Value minimum(Term a, Term b) { return binary(Op::Min, a, b); }
inline Value clip(Value x, Term low, Term high) { return minimum(maximum(x, low), high); }
inline Value is_nan(Value x) { return differs(x, x); }
inline Value square(Value x) { return x * x; }
inline Value magnitude(Value x) { return unary(Op::Abs, x); }
inline Value exponential(Value x) { return unary(Op::Exp, x); }
inline Value logarithm(Value x) { return unary(Op::Log, x); }
inline Value sigmoid(Value x) { return unary(Op::Sigmoid, x); }
inline Value log_sigmoid(Value x) { return minimum(x, 0) - unary(Op::Log1p, exponential(-magnitude(x))); }
Value power(Value x, double exponent);
// Python's // and %.
Value floor_divide(Value a, Value b);
Value floor_remainder(Value a, Value b);

// In the float type that kernels compute in, so that a formula of several steps rounds only at its end.
Value widen(Value x);
DType float_type(DType dtype);  // itself, or F32 for an integer or a bool
Scalar lowest(DType dtype);     // minus infinity for a float
Scalar highest(DType dtype);

// A size as a 0-d tensor.
Value size_value(Builder& builder, const Expr& size, DType dtype);
// An I64 tensor of this shape that counts along `axis`.
Value positions(Builder& builder, const Shape& shape, int axis);

std::vector<int> axis_range(int first, int end);
Shape sizes_between(Value x, int first, int end);
Shape joined(Shape a, const Shape& b);
Value transpose(Value x, int a, int b);
Value move_axis(Value x, int from, int to);
Value unsqueeze(Value x, int axis);
Value remove_axes(Value x, const std::vector<int>& axes);  // takes position 0 of each
Value at_least(Value x, int rank);                         // as torch.atleast_2d and its like
inline Value at_least_1d(Value x) { return at_least(x, 1); }
inline Value flattened(Value x) { return reshape(x, {element_count(x.shape())}); }
Value diagonal_of(Value x, const Expr& offset);  // of the last two axes
// A vector laid along one axis of a tensor of this rank, to broadcast against it.
Value along_axis(Value vector, int axis, int rank);
// Reads `axis` at position(i) for each i below `size`.
Value remap_axis(Value x, int axis, const Expr& size, const std::function<Expr(const Expr&)>& position);
Value pad_axis(Value x, int axis, const Expr& before, const Expr& after, Scalar value);
// x[..., index[i, j, k], ...] with the index on `axis`, in the shape of `index`.
Value take_along(Value x, int axis, Value index);
// In I64, with negative positions counted from the end.
Value wrap_index(Value index, const Expr& size);

// Elements of a tensor that index tensors pick, in the form that Gather and Scatter take.
struct Selection {
  Shape shape;
  IndexMap map;
  std::vector<Value> indices;

  Value read(Value x) const { return gather(x, shape, map, indices); }
};
// The axes of `index` take the place of `axis`.
Selection select_slices(Value x, int axis, Value index);
inline Value index_select(Value x, int axis, Value index) { return select_slices(x, axis, index).read(x); }

// These keep the reduced axes.
Expr count_along(Value x, const std::vector<int>& axes);
inline Value sum(Value x, const std::vector<int>& axes) { return reduce(Op::Add, x, axes); }
Value mean(Value x, const std::vector<int>& axes);
Value vector_norm(Value x, double order, const std::vector<int>& axes);
Value softmax(Value x, int axis);
Value log_softmax(Value x, int axis);
Value safe_softmax(Value x, int axis);  // zeros where a whole row is minus infinity

// torch.matmul and F.linear, on operands of one type.
Value product(Value a, Value b);
Value linear(Value x, Value weight, Value bias = {});

}  // namespace cupola::lowering
