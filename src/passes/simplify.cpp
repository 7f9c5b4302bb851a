#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <tuple>

#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// The elements of an integer tensor that steps evenly along each axis, such as a table of positions.
std::optional<Expr> as_progression(const Tensor& tensor) {
  const Shape shape(tensor.shape.begin(), tensor.shape.end());
  const std::vector<Expr> strides = dense_strides(shape);
  const int64_t first = as_int(tensor.at(0));
  if (!is_modest(first)) return std::nullopt;
  std::vector<int64_t> steps;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t next = shape[axis] == 1 ? first : as_int(tensor.at(strides[axis].constant()));
    if (!is_modest(next)) return std::nullopt;
    steps.push_back(next - first);
  }
  for (int64_t at = 0, count = tensor.count(); at < count; ++at) {
    int64_t expected = first;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      expected += at / strides[axis].constant() % tensor.shape[axis] * steps[axis];
    }
    if (as_int(tensor.at(at)) != expected) return std::nullopt;
  }
  return dot(axes_of(shape), std::vector<Expr>(steps.begin(), steps.end())) + first;
}

// Every value of `from` is one of `to`, and goes on to any third type as it would directly.
bool is_widening(DType from, DType to) {
  if (from == DType::Bool) return true;
  if (is_float(from) != is_float(to)) return false;
  return size_of(to) > size_of(from);
}

Value simplify_constant(Value x) {
  const auto [tensor, name] = x.node().as<ConstantAttr>();
  // A weight stays one whatever it holds, so that other weights give the same kernels.
  if (tensor.count() == 0 || (!name.empty() && is_float(tensor.dtype))) return {};
  const size_t element = size_of(tensor.dtype);
  if (std::memcmp(tensor.data.get(), tensor.data.get() + element, tensor.bytes() - element) == 0) {
    return fill_like(x, tensor.at(0));
  }
  const auto progression = tensor.dtype == DType::I64 ? as_progression(tensor) : std::nullopt;
  return progression ? x.builder->index(x.shape(), *progression) : Value{};
}

Value simplify_view(Value x) {
  const Value source = operand(x, 0);
  const IndexMap index = x.node().as<IndexMap>();
  if (NodeRef(source).is(Prim::Fill)) return fill_like(x, source.node().as<Scalar>());
  if (NodeRef(source).is(Prim::Index)) {
    return x.builder->index(x.shape(), substitute_axes(source.node().as<Expr>(), index));
  }
  return x.node().shape == source.node().shape && index == axes_of(x.node().shape) ? source : Value{};
}

Value simplify_cast(Value x) {
  const Value source = operand(x, 0);
  const NodeRef from = source;
  if (source.dtype() == x.dtype()) return source;
  if (from.is(Prim::Fill)) return fill_like(x, round_to(x.dtype(), from->as<Scalar>()));
  if (from.is(Prim::Cast) && is_widening(from.input(0)->dtype, from->dtype)) return cast(operand(source, 0), x.dtype());
  return {};
}

// Indices that are known, and known to be in range, move into the index map.
Value simplify_gather(Value x) {
  const Node node = x.node();
  std::vector<std::optional<Expr>> known;
  for (int position = 1; position < std::ssize(node.inputs); ++position) known.push_back(as_expr(operand(x, position)));
  for (const Expr& position : node.as<IndexMap>()) {
    for_each_atom(position, [&](const Atom& atom) {
      if (atom.kind != Atom::Kind::Value) return;
      std::optional<Expr>& value = known[atom.id];
      if (value && !(provably_less_equal(0, *value) && provably_less_equal(*value + 1, atom.a))) value.reset();
    });
  }

  std::vector<Value> indices;
  std::vector<int> new_ids;
  for (int id = 0; id < std::ssize(known); ++id) {
    new_ids.push_back(static_cast<int>(indices.size()));
    if (!known[id]) indices.push_back(operand(x, id + 1));
  }
  if (!indices.empty() && indices.size() == known.size()) return {};
  IndexMap index = node.as<IndexMap>();
  for (Expr& position : index) {
    position = substitute(position, [&](const Atom& atom) -> std::optional<Expr> {
      if (atom.kind != Atom::Kind::Value) return std::nullopt;
      return known[atom.id] ? *known[atom.id] : Expr::value(new_ids[atom.id], atom.a);
    });
  }
  const Value data = operand(x, 0);
  return indices.empty() ? view(data, node.shape, index) : gather(data, node.shape, index, indices);
}

// Parts that all follow one formula, as a range does with its predecessor put in front.
Value simplify_concat(Value x) {
  const int axis = x.node().as<AxisAttr>().axis;
  std::vector<std::pair<IndexMap, Expr>> parts;  // where each lies in the result, and its elements
  std::optional<Expr> formula;
  Expr start = 0;
  for (int position = 0; position < std::ssize(x.node().inputs); ++position) {
    const Value part = operand(x, position);
    const std::optional<Expr> element = as_expr(part);
    if (!element) return {};
    IndexMap in_part = axes_of(x.shape()), in_result = axes_of(part.shape());
    in_part[axis] = in_part[axis] - start;
    in_result[axis] = in_result[axis] + start;
    // What was simplified for a part's own range need not hold outside it, so this is only a guess.
    if (!formula || part.size(axis) != 1) formula = substitute_axes(*element, in_part);
    parts.emplace_back(in_result, *element);
    start = start + part.size(axis);
  }
  const auto follows = [&](const auto& part) { return substitute_axes(*formula, part.first) == part.second; };
  return std::ranges::all_of(parts, follows) ? x.builder->index(x.shape(), *formula) : Value{};
}

Value simplify_scan(Value x) {
  const auto [op, axis] = x.node().as<ScanAttr>();
  const std::optional<Expr> step = as_expr(operand(x, 0));
  if (op != Op::Add || !step || !step->is_constant()) return {};
  return x.builder->index(x.shape(), (Expr::axis(axis, x.size(axis)) + 1) * *step);
}

Value apply_to_exprs(Value x, Op op, const Expr& a, const Expr& b) {
  const auto index = [&](const Expr& element) { return x.builder->index(x.shape(), element); };
  const auto decide = [&](bool always, bool never) {
    return always || never ? fill_like(x, int64_t{always}) : Value{};
  };
  const auto apart = [&] { return provably_less_equal(a + 1, b) || provably_less_equal(b + 1, a); };
  switch (op) {
    case Op::Add: return index(a + b);
    case Op::Sub: return index(a - b);
    case Op::Mul: return a.is_constant() || b.is_constant() ? index(a * b) : Value{};
    case Op::Min: return index(min(a, b));
    case Op::Max: return index(max(a, b));
    case Op::Less: return decide(provably_less_equal(a + 1, b), provably_less_equal(b, a));
    case Op::LessEqual: return decide(provably_less_equal(a, b), provably_less_equal(b + 1, a));
    case Op::Equal: return decide(a == b, apart());
    case Op::NotEqual: return decide(apart(), a == b);
    default: return {};
  }
}

// op(kept, other) where `other` may be a Fill.
Value apply_to_fill(Op op, Value kept, Value other) {
  const std::optional<double> value = NodeRef(other).fill_value();
  if (!value) return {};
  const bool is_bool = kept.dtype() == DType::Bool;
  // A float -0 plus 0 is 0, so only one of the two zeros leaves every float alone.
  const auto is_zero = [&](bool negative) {
    return *value == 0 && (!is_float(kept.dtype()) || std::signbit(*value) == negative);
  };
  switch (op) {
    case Op::Add: return is_zero(true) ? kept : Value{};
    case Op::Sub: return is_zero(false) ? kept : Value{};
    case Op::Mul:
    case Op::Div: return *value == 1 ? kept : Value{};
    case Op::And: return *value == 0 ? other : is_bool ? kept : Value{};
    case Op::Or: return *value == 0 ? kept : is_bool ? other : Value{};
    default: return {};
  }
}

Value simplify_pointwise(Value x) {
  const Op op = x.node().as<Op>();
  const Value a = operand(x, 0);
  const std::optional<double> first = NodeRef(a).fill_value();
  if (op == Op::Select) {
    if (first) return operand(x, *first != 0 ? 1 : 2);
    return operand(x, 1).id == operand(x, 2).id ? operand(x, 1) : Value{};
  }
  if (op == Op::Not && first && x.dtype() == DType::Bool) return fill_like(x, int64_t{*first == 0});
  if (op == Op::Not && NodeRef(a).is(Op::Not)) return operand(a, 0);
  if (info(op).arity != 2) return {};

  const Value b = operand(x, 1);
  if (const auto left = as_expr(a), right = as_expr(b); left && right) return apply_to_exprs(x, op, *left, *right);
  const Value result = apply_to_fill(op, a, b);
  return result || op == Op::Sub || op == Op::Div ? result : apply_to_fill(op, b, a);
}

// A write into a view, which is then written back whole, is a write into the view's source.
Value simplify_scatter(Value x) {
  const NodeRef outer(x), inner = outer.input(1);
  if (outer->inputs.size() > 2 || outer->as<ScatterAttr>().combine || !inner.is(Prim::Scatter)) return {};
  const NodeRef part = inner.input(0);
  const IndexMap place = outer->as<ScatterAttr>().index;
  if (!part.is(Prim::View) || part->inputs[0] != outer->inputs[0] || part->as<IndexMap>() != place) return {};
  // Elements of the view that shared one of the source would each be written back.
  for (int axis = 0; axis < part->rank(); ++axis) {
    const Expr position = Expr::axis(axis, part->shape[axis]);
    const auto is_plain = [&](const Expr& index) { return (index - position).is_constant(); };
    if (part->shape[axis] != 1 && std::ranges::none_of(place, is_plain)) return {};
  }
  std::vector<Value> operands = {operand(x, 0)};
  for (const NodeId input : std::span(inner->inputs).subspan(1)) operands.push_back(x.builder->at(input));
  const ScatterAttr attr{compose(place, inner->as<ScatterAttr>().index), inner->as<ScatterAttr>().combine};
  return x.builder->add(Prim::Scatter, x.dtype(), x.shape(), operands, attr);
}

// One step towards a simpler form, which adds at most one node; or Value{}.
Value simplify_once(Value x) {
  switch (x.node().prim) {
    case Prim::Constant: return simplify_constant(x);
    case Prim::Index: {
      const Expr element = x.node().as<Expr>();
      return element.is_constant() ? fill_like(x, element.constant()) : Value{};
    }
    case Prim::View: return simplify_view(x);
    case Prim::Cast: return simplify_cast(x);
    case Prim::Gather: return simplify_gather(x);
    case Prim::Scatter: return simplify_scatter(x);
    case Prim::Concat: return simplify_concat(x);
    case Prim::Scan: return simplify_scan(x);
    case Prim::Pointwise: return simplify_pointwise(x);
    default: return {};
  }
}

// Finds the first node that is equal to a given one.
class Interner {
 public:
  Value operator()(Value x) {
    const Node& node = x.node();
    if (node.prim == Prim::Input) return x;
    const ConstantAttr* constant = NodeRef(x).constant();
    const auto address = constant ? reinterpret_cast<uintptr_t>(constant->tensor.data.get()) : 0;
    std::vector<NodeId>& alike = seen_[{node.inputs, node.prim, node.dtype, address, to_string(node.attr)}];
    for (const NodeId id : alike) {
      if (x.builder->graph()[id].shape == node.shape) return x.builder->at(id);
    }
    alike.push_back(x.id);
    return x;
  }

 private:
  std::map<std::tuple<std::vector<NodeId>, Prim, DType, uintptr_t, std::string>, std::vector<NodeId>> seen_;
};

}  // namespace

Graph simplify(const Graph& graph) {
  Interner intern;
  return Rewriter::run_on_copies(graph, [&](Value x) {
    while (const Value simpler = simplify_once(x)) x = simpler;
    return intern(x);
  });
}

}  // namespace cupola
