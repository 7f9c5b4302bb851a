#include "onnx/legalise.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "passes/rewriter.hpp"

namespace cupola::onnx {
namespace {

Value with(Op op, Value x, double number) { return apply(op, {x, fill_like(x, number)}); }

// The same node on operands of another type. Those that are conditions or indices keep theirs.
Value computed_in(DType dtype, Value x, int first = 0, int end = std::numeric_limits<int>::max()) {
  const Node node = x.node();
  std::vector<Value> operands;
  for (int i = 0; i < std::ssize(node.inputs); ++i) {
    const Value given = operand(x, i);
    if (i < first || i >= end) {
      operands.push_back(given);
    } else if (NodeRef(given).is(Prim::Fill) && is_float(dtype)) {
      operands.push_back(x.builder->fill(dtype, given.shape(), given.node().as<Scalar>()));
    } else {
      operands.push_back(cast(given, dtype));
    }
  }
  const bool keeps_type = node.prim == Prim::Sort || (node.prim == Prim::Pointwise && is_comparison(node.as<Op>()));
  return x.builder->add(node.prim, keeps_type ? node.dtype : dtype, node.shape, operands, node.attr);
}

// Also for -0.
Value is_negative(Value x) { return apply(Op::Or, {with(Op::Less, x, 0), with(Op::Less, fill_like(x, 1.0) / x, 0)}); }

Value angle_of(Value y, Value x) {
  const Value rise = apply(Op::Abs, {y}), run = apply(Op::Abs, {x});
  const Value diagonal = select(with(Op::Equal, rise, 0), rise, fill_like(x, std::numbers::pi / 4));
  const Value acute = select(apply(Op::Equal, {rise, run}), diagonal, apply(Op::Atan, {rise / run}));
  const Value angle = select(is_negative(x), fill_like(x, std::numbers::pi) - acute, acute);
  return select(is_negative(y), -angle, angle);
}

// These keep their digits near zero.
Value spelled_out(Value x) {
  const Value a = operand(x, 0);
  switch (x.node().as<Op>()) {
    case Op::Trunc: return select(with(Op::Less, a, 0), apply(Op::Ceil, {a}), apply(Op::Floor, {a}));
    case Op::Expm1: return apply(Op::Tanh, {with(Op::Mul, a, 0.5)}) * with(Op::Add, apply(Op::Exp, {a}), 1);
    case Op::Log1p:
      return select(with(Op::Less, apply(Op::Abs, {a}), 0.5),
                    with(Op::Mul, apply(Op::Atanh, {a / with(Op::Add, a, 2)}), 2),
                    apply(Op::Log, {with(Op::Add, a, 1)}));
    default: return angle_of(a, operand(x, 1));
  }
}

// Runtimes stop at a division by zero, and one takes a remainder by way of floats.
Value integer_division(Value x) {
  const Value a = operand(x, 0), b = operand(x, 1), zero = fill_like(b, int64_t{0});
  const bool is_safe = NodeRef(b).fill_value().value_or(0) != 0;
  const Value divisor = is_safe ? b : select(apply(Op::Equal, {b, zero}), fill_like(b, int64_t{1}), b);
  const Value quotient = a / divisor;
  if (x.node().as<Op>() == Op::Rem) return a - quotient * divisor;
  return is_safe ? quotient : select(apply(Op::Equal, {b, zero}), zero, quotient);
}

// A fill is held in float32, and may not fit the halves that it is applied to.
bool has_wide_fill(Value x) {
  return std::ranges::any_of(x.node().inputs, [&](NodeId id) {
    const NodeRef input(x.builder->graph(), id);
    return input.fill_value() && as_double(round_to(input->dtype, *input.fill_value())) != *input.fill_value();
  });
}

Value pointwise(Value x) {
  const Op op = x.node().as<Op>();
  const DType dtype = operand(x, op == Op::Select ? 1 : 0).dtype();
  if (op == Op::Select) {
    if (dtype != DType::Bool) return {};
    const Value chosen = operand(x, 0);
    return apply(Op::Or,
                 {apply(Op::And, {chosen, operand(x, 1)}), apply(Op::And, {apply(Op::Not, {chosen}), operand(x, 2)})});
  }
  if (dtype == DType::Bool && (op == Op::Min || op == Op::Max)) {
    return apply(op == Op::Min ? Op::And : Op::Or, {operand(x, 0), operand(x, 1)});
  }
  const bool is_missing = op == Op::Trunc || op == Op::Expm1 || op == Op::Log1p || op == Op::Atan2;
  Value result = x;
  if (dtype == DType::U8 || (dtype == DType::Bool && is_comparison(op))) result = computed_in(DType::I32, x);
  if (is_half(dtype) && (is_missing || op == Op::Rsqrt || has_wide_fill(x))) result = computed_in(DType::F32, x);
  if (is_missing) result = spelled_out(result);
  if (is_integer(dtype) && (op == Op::Div || op == Op::Rem)) result = integer_division(result);
  return cast(result, x.dtype());
}

// TopK has no rule for NaN. Here it becomes the one infinity.
Value sort(Value x) {
  const auto [axis, descending] = x.node().as<SortAttr>();
  const DType dtype = operand(x, 0).dtype();
  if (!is_float(dtype)) return size_of(dtype) == 1 ? computed_in(DType::I32, x) : x;
  const Value key = cast(operand(x, 0), DType::F32);
  return argsort(select(apply(Op::Equal, {key, key}), with(Op::Min, key, std::numeric_limits<float>::max()),
                        fill_like(key, std::numeric_limits<double>::infinity())),
                 axis, descending);
}

// TensorRT has only symmetric ranges, of signed values.
Value quantised(Value x) {
  QuantiseAttr attr = x.node().as<QuantiseAttr>();
  if (!attr.values || attr.values == DType::F8E4M3) return {};
  const int low = (attr.values == DType::U8 ? 0 : -128) - attr.zero_point, high = low + 255;
  if (low != -128 && attr.from_model) {
    const Value steps = apply(Op::Round, {with(Op::Mul, cast(operand(x, 0), DType::F32), 1 / attr.scale)});
    return cast(with(Op::Mul, with(Op::Min, with(Op::Max, steps, low), high), attr.scale), x.dtype());
  }
  if (low != -128) attr.scale *= static_cast<float>(std::max(-low, high)) / 127;
  attr.values = DType::I8;
  attr.zero_point = 0;
  return quantise(operand(x, 0), attr);
}

// Each round combines every element with the one twice as far back. The order changes no integer and no extreme.
Value scan_by_doubling(Value x) {
  constexpr int64_t kLongest = int64_t{1} << 40;  // no memory holds more
  const auto [op, axis] = x.node().as<ScanAttr>();
  const Shape shape = x.shape();
  const Expr position = Expr::axis(axis, shape[axis]);
  Value result = cast(operand(x, 0), size_of(x.dtype()) == 1 ? DType::I32 : x.dtype());
  for (int64_t step = 1; step < std::min(shape[axis].range().max, kLongest); step *= 2) {
    IndexMap back = axes_of(shape);
    back[axis] = max(position - step, 0);
    const Value is_early = apply(Op::Less, {x.builder->index(shape, position), x.builder->index(shape, step)});
    result = select(is_early, result, apply(op, {view(result, shape, back), result}));
  }
  return cast(result, x.dtype());
}

Value integer_product(Value x) {
  const Value a = cast(operand(x, 0), DType::I64), b = cast(operand(x, 1), DType::I64);
  const Value terms =
      reshape(a, {a.size(0), a.size(1), 1, a.size(2)}) * reshape(b, {b.size(0), 1, b.size(1), b.size(2)});
  return cast(reshape(reduce(Op::Add, terms, {3}), x.shape()), x.dtype());
}

Value legal(Value x) {
  const DType dtype = x.dtype();
  const auto accumulated = [&](std::optional<Op> op, int end) {
    if (size_of(dtype) == 1 && op) return cast(computed_in(DType::I32, x, 0, end), dtype);
    return is_half(dtype) && (op == Op::Add || op == Op::Mul) ? cast(computed_in(DType::F32, x, 0, end), dtype) : x;
  };
  switch (x.node().prim) {
    case Prim::Pointwise: return pointwise(x);
    case Prim::Reduce: return accumulated(x.node().as<ReduceAttr>().op, 1);
    case Prim::Scan:
      return is_float(dtype) && x.node().as<ScanAttr>().op == Op::Add ? accumulated(Op::Add, 1) : scan_by_doubling(x);
    case Prim::MatMul: return is_float(dtype) ? x : integer_product(x);
    case Prim::Scatter:
      if (dtype == DType::Bool) return cast(computed_in(DType::I32, x, 0, 2), dtype);
      return accumulated(x.node().as<ScatterAttr>().combine, 2);
    case Prim::Sort: return sort(x);
    case Prim::Quantise: return quantised(x);
    default: return {};
  }
}

}  // namespace

Graph legalise(const Graph& graph) { return Rewriter::run_on_copies(graph, legal); }

}  // namespace cupola::onnx
