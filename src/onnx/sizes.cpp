// Sizes and positions as ONNX values.
#include <algorithm>

#include "ir/error.hpp"
#include "ir/polynomial.hpp"
#include "onnx/writer.hpp"

namespace cupola::onnx {
namespace {

using Kind = Atom::Kind;

// A larger table of positions is computed by the model, and not stored in it.
constexpr int64_t kLargestTable = int64_t{1} << 16;

Tensor table_of(const Expr& element, const Shape& shape) {
  const Tensor table = Tensor::allocate(DType::I64, evaluate(shape, {}));
  std::vector<int64_t> at(shape.size());
  for (int64_t i = 0, count = table.count(); i < count; ++i) {
    table.set(i, evaluate(element, {}, at));
    for (size_t axis = at.size(); axis-- > 0 && ++at[axis] == table.shape[axis];) at[axis] = 0;
  }
  return table;
}

}  // namespace

// Each comes from an axis whose size is the symbol, or else a multiple of it plus what is known already.
void Writer::find_symbols() {
  for (int id = 0; id < std::ssize(graph_.symbols); ++id) {
    if (graph_.symbols[id].min == graph_.symbols[id].max) symbols_[id] = sizes({graph_.symbols[id].min});
  }
  const auto solve = [&](const Wire& input, int axis, bool plain_only) {
    const Expr& size = input.shape[axis];
    std::vector<Atom> unknown;
    for_each_atom(size, [&](const Atom& atom) {
      if (atom.kind == Kind::Symbol && !symbols_.contains(atom.id)) unknown.push_back(atom);
    });
    if (unknown.size() != 1 || (plain_only && sole_atom(size) == nullptr)) return;
    const auto [scale, offset] = divide(size, Expr::symbol(unknown[0].id, unknown[0].range.min, unknown[0].range.max));
    if (depends_on(offset, Kind::Symbol, unknown[0].id)) return;
    const Wire all = add("Shape", {cast(input, carrier_of(input.dtype))}, DType::I64, {input.rank()});
    Wire value = add("Gather", {all, sizes({axis})}, DType::I64, {1});
    if (offset != 0) value = apply("Sub", {value, sizes({offset})});
    symbols_[unknown[0].id] = scale == 1 ? value : apply("Div", {value, sizes({max(scale, 1)})});
  };
  for (size_t round = 0; round <= graph_.symbols.size(); ++round) {
    for (const Wire& input : inputs()) {
      for (int axis = 0; axis < input.rank(); ++axis) solve(input, axis, round == 0);
    }
  }
}

Wire Writer::sizes(const Shape& sizes) {
  std::vector<Wire> parts;
  std::vector<Scalar> run;
  const auto end_run = [&] {
    if (!run.empty() || sizes.empty()) parts.push_back(list(DType::I64, run, {std::ssize(run)}));
    run.clear();
  };
  for (const Expr& size : sizes) {
    if (size.is_constant()) {
      run.emplace_back(size.constant());
    } else {
      end_run();
      parts.push_back(compute(size, {}, {}));
    }
  }
  end_run();
  return concat(parts, 0);
}

Wire Writer::positions(const Expr& element, const Shape& shape, const std::vector<Wire>& values) {
  Shape varying(shape.size(), 1);
  for_each_atom(element, [&](const Atom& atom) {
    if (atom.kind == Kind::Axis) varying[atom.id] = shape[atom.id];
  });
  const bool is_known = is_fixed(varying) && !depends_on(element, Kind::Symbol) && !depends_on(element, Kind::Value);
  if (is_known && element_count(varying).constant() <= kLargestTable) {
    return weight("table " + to_string(element),
                  {DType::I64, evaluate(varying, {}), [=] { return table_of(element, varying); }}, "positions");
  }
  const Wire result = compute(element, shape, values);
  return result.rank() == std::ssize(shape) ? result : reshape(result, varying);
}

Wire Writer::compute(const Expr& expr, const Shape& shape, const std::vector<Wire>& values) {
  if (expr.is_constant()) return sizes({expr});
  // A size may meet a value that has no axes.
  const auto fitted = [&](const Wire& x) { return shape.empty() && !values.empty() ? reshape(x, {}) : x; };
  Wire sum;
  for (const Expr::Term& term : expr.terms()) {
    Wire product = term.coefficient == 1 ? Wire() : scalar(DType::I64, term.coefficient);
    for (const AtomPtr& atom : term.factors) {
      const Wire factor = fitted(compute(*atom, shape, values));
      product = product ? apply("Mul", {product, factor}) : factor;
    }
    sum = sum ? apply("Add", {sum, product}) : product;
  }
  return expr.offset() == 0 ? sum : apply("Add", {sum, scalar(DType::I64, expr.offset())});
}

Wire Writer::compute(const Atom& atom, const Shape& shape, const std::vector<Wire>& values) {
  const auto of = [&](const Expr& operand) { return compute(operand, shape, values); };
  switch (atom.kind) {
    case Kind::Symbol:
      if (symbols_.contains(atom.id)) return symbols_.at(atom.id);
      fail(ErrorKind::Unsupported, "the size '{}' cannot be worked out from the shapes of the inputs",
           graph_.symbols[atom.id].name);
    case Kind::Axis: {
      const Expr& length = shape[atom.id];
      Shape along(shape.size(), 1);
      along[atom.id] = length;
      const Wire end = reshape(sizes({length}), {});
      return reshape(
          add("Range", {scalar(DType::I64, int64_t{0}), end, scalar(DType::I64, int64_t{1})}, DType::I64, {length}),
          along);
    }
    case Kind::Value: return cast(values.at(atom.id), DType::I64);
    case Kind::Min: return apply("Min", {of(atom.a), of(atom.b)});
    case Kind::Max: return apply("Max", {of(atom.a), of(atom.b)});
    default: break;
  }
  // Mod has the sign of the divisor, as ours does, but Div truncates. Dividing by zero gives zero.
  const Wire a = of(atom.a), b = of(max(atom.b, 1));
  if (atom.kind == Kind::Mod) return apply("Mod", {a, b});
  const Wire quotient = apply("Div", {atom.a.range().min >= 0 ? a : apply("Sub", {a, apply("Mod", {a, b})}), b});
  return provably_less_equal(1, atom.b) ? quotient : apply("Mul", {quotient, of(min(atom.b, 1))});
}

}  // namespace cupola::onnx
