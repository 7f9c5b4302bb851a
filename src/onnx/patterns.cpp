#include "onnx/patterns.hpp"

#include <algorithm>

#include "ir/polynomial.hpp"

namespace cupola::onnx {
namespace {

using Kind = Atom::Kind;

bool is_reduce(NodeRef x, Op op) { return x.is(Prim::Reduce) && x->as<ReduceAttr>().op == op; }

// What `x` broadcasts, where that has the same rank.
NodeRef unbroadcast(NodeRef x) {
  const NodeRef source = x.source();
  return source->rank() == x->rank() && x.index() == axes_of(source->shape) ? source : x;
}

// The Reduce that `x` is the mean of, in the shape of that.
std::optional<NodeRef> plain_mean(NodeRef x) {
  return x.is(Op::Div) && x.input(0).is(Prim::Reduce) ? match_mean(x) : std::nullopt;
}

std::optional<Norm> match_standardised(NodeRef x) {
  if (!x.is(Op::Mul) || x->dtype != DType::F32 || !x.input(0).is(Op::Sub)) return std::nullopt;
  const NodeRef centred = x.input(0), factor = unbroadcast(x.input(1));
  if (!factor.is(Op::Rsqrt) || !factor.input(0).is(Op::Add)) return std::nullopt;
  const std::optional<double> epsilon = factor.input(0).input(1).fill_value();
  const std::optional<NodeRef> sum = plain_mean(unbroadcast(centred.input(1)));
  const std::optional<NodeRef> squares = plain_mean(factor.input(0).input(0));
  if (!epsilon || !sum || !squares || sum->input(0).id() != centred.input(0).id()) return std::nullopt;
  const std::vector<int>& axes = (*sum)->as<ReduceAttr>().axes;
  if (!squares->input(0).is(Op::Mul) || squares->input(0)->inputs != std::vector(2, centred.id())) return std::nullopt;
  if ((*squares)->as<ReduceAttr>().axes != axes) return std::nullopt;
  const bool is_trailing = element_count(std::span((*sum)->shape).subspan(axes[0])) == 1;
  return is_trailing ? std::optional(Norm{centred.input(0), axes[0], static_cast<float>(*epsilon)}) : std::nullopt;
}

bool is_parameter(NodeRef x, const Norm& norm) {
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (axis < norm.first ? depends_on_axis(x.index(), axis) : !x->shape[axis].is_constant()) return false;
  }
  return x.source().constant() != nullptr;
}

void collect_conditions(NodeRef x, std::vector<NodeRef>& conditions) {
  if (!x.is(Op::And)) return conditions.push_back(x);
  collect_conditions(x.input(0), conditions);
  collect_conditions(x.input(1), conditions);
}

// Where `x` is a conjunction of `op` on positions: the right side less the left of each.
std::optional<std::vector<Expr>> margins_of(NodeRef x, Op op) {
  std::vector<NodeRef> conditions;
  collect_conditions(x, conditions);
  std::vector<Expr> margins;
  for (const NodeRef condition : conditions) {
    if (!condition.is(op)) return std::nullopt;
    const std::optional<Expr> left = as_expr(condition.input(0)), right = as_expr(condition.input(1));
    if (!left || !right) return std::nullopt;
    margins.push_back(*right - *left);
  }
  return margins;
}

Expr unclamped(const Expr& position) {
  const Atom* atom = sole_atom(position);
  if (atom == nullptr || (atom->kind != Kind::Min && atom->kind != Kind::Max)) return position;
  return unclamped(is_size(atom->a) ? atom->b : atom->a);
}

struct Window {
  int axis;  // of the result
  int source_axis;
  int64_t taps, stride, before, after;
  Expr overhang;  // how far the clamp moves a tap
};

std::optional<Window> match_window(NodeRef windows, int tap_axis) {
  const IndexMap index = windows.index();
  const auto uses = [](int axis) { return [axis](const Expr& at) { return depends_on(at, Kind::Axis, axis); }; };
  if (std::ranges::count_if(index, uses(tap_axis)) != 1 || !windows->shape[tap_axis].is_constant()) return std::nullopt;
  const auto position = std::ranges::find_if(index, uses(tap_axis));
  const int source_axis = static_cast<int>(position - index.begin());
  const Expr wanted = unclamped(*position), length = windows.source()->shape[source_axis];
  const Expr start = wanted - Expr::axis(tap_axis, windows->shape[tap_axis]);
  if (start.terms().size() != 1 || *position != max(min(wanted, length - 1), 0)) return std::nullopt;
  const auto& [stride, factors] = start.terms()[0];
  const int axis = factors[0]->id;
  const int64_t taps = windows->shape[tap_axis].constant(), before = -start.offset();
  if (factors.size() != 1 || factors[0]->kind != Kind::Axis || stride < 1 || before < 0 || before >= taps) {
    return std::nullopt;
  }
  if (axis >= tap_axis || std::ranges::count_if(index, uses(axis)) != 1) return std::nullopt;
  for (int64_t tried = 0; tried < taps; ++tried) {
    const int64_t after = (before + tried) % taps;
    // Ceil mode also demands that the last window starts inside, as it does with less padding than taps.
    const Expr count = floor_div(length + before + after - taps, stride) + 1, found = windows->shape[axis];
    if (found != count && found != min(count, ceil_div(length + before, stride))) continue;
    return Window{axis, source_axis, taps, stride, before, after, *position - wanted};
  }
  return std::nullopt;
}

}  // namespace

std::optional<NodeRef> match_mean(NodeRef x) {
  if (!x.is(Op::Div) || !is_float(x->dtype) || !is_reduce(x.input(0).source(), Op::Add)) return std::nullopt;
  const NodeRef sum = x.input(0).source(), divisor = x.input(1).source();
  Expr count = 1;
  for (const int axis : sum->as<ReduceAttr>().axes) count = count * sum.input(0)->shape[axis];
  // ReduceMean has no answer for an empty axis.
  if (!provably_less_equal(1, count)) return std::nullopt;
  const bool divides = count.is_constant() ? divisor.fill_value() == static_cast<double>(count.constant())
                                           : divisor.is(Prim::Cast) && as_expr(divisor.input(0)) == count;
  return divides ? std::optional(sum) : std::nullopt;
}

std::optional<Softmax> match_softmax(NodeRef x) {
  const bool is_logarithm = x.is(Op::Sub);
  if (!is_logarithm && !x.is(Op::Div)) return std::nullopt;
  NodeRef total = unbroadcast(x.input(1));
  if (is_logarithm && !total.is(Op::Log)) return std::nullopt;
  if (is_logarithm) total = total.input(0);
  if (!is_reduce(total, Op::Add) || !total.input(0).is(Op::Exp)) return std::nullopt;
  const NodeRef weights = total.input(0), shifted = weights.input(0);
  if (x.input(0).id() != (is_logarithm ? shifted : weights).id() || !shifted.is(Op::Sub)) return std::nullopt;
  const NodeRef largest = unbroadcast(shifted.input(1));
  const std::vector<int>& axes = total->as<ReduceAttr>().axes;
  if (!is_reduce(largest, Op::Max) || largest.input(0).id() != shifted.input(0).id()) return std::nullopt;
  if (axes.size() != 1 || largest->as<ReduceAttr>().axes != axes) return std::nullopt;
  return Softmax{shifted.input(0), axes[0], is_logarithm};
}

std::optional<Norm> match_norm(NodeRef x) {
  if (std::optional<Norm> plain = match_standardised(x)) return plain;
  const bool shifts = x.is(Op::Add);
  if (!shifts && !x.is(Op::Mul)) return std::nullopt;
  const NodeRef inner = x.input(0);
  std::optional<Norm> norm = match_standardised(inner);
  if (!norm && shifts && inner.is(Op::Mul)) norm = match_norm(inner);
  if (!norm || !is_parameter(x.input(1), *norm)) return std::nullopt;
  (shifts ? norm->shift : norm->scale) = x.input(1);
  return norm;
}

std::optional<Pooling> match_pooling(NodeRef reduce) {
  const auto& [op, tap_axes] = reduce->as<ReduceAttr>();
  if (!is_float(reduce->dtype) || (op != Op::Max && op != Op::Add)) return std::nullopt;
  NodeRef taps = reduce.input(0);
  std::optional<std::vector<Expr>> masked = std::vector<Expr>();
  if (op == Op::Add && taps.is(Op::Select) && taps.input(2).fill_value() == 0.0) {
    masked = margins_of(taps.input(0), Op::Equal);
    taps = taps.input(1);
  }
  if (taps.is(Prim::Cast) && is_half(taps.input(0)->dtype)) taps = taps.input(0);
  if (!masked || !taps.is(Prim::View)) return std::nullopt;

  std::vector<Window> windows;
  std::vector<Expr> overhangs;
  for (const int axis : tap_axes) {
    const std::optional<Window> window = match_window(taps, axis);
    if (!window) return std::nullopt;
    windows.push_back(*window);
    if (window->overhang != 0) overhangs.push_back(window->overhang);
  }
  // A clamped tap repeats one of its own window, which changes a sum but no maximum.
  if (op == Op::Add && !std::ranges::is_permutation(overhangs, *masked)) return std::nullopt;
  const auto [first, last] = std::ranges::minmax(windows, {}, &Window::axis);
  const int added = std::max(2 - first.axis, 0), rank = added + last.axis + 1;
  if (rank > 5 || element_count(std::span(reduce->shape).subspan(last.axis + 1)) != 1) return std::nullopt;

  Pooling pooling{taps.source(), {}, {}, Shape(added, 1)};
  pooling.result.insert(pooling.result.end(), reduce->shape.begin(), reduce->shape.begin() + last.axis + 1);
  pooling.image = pooling.result;
  pooling.kernel = pooling.strides = std::vector<int64_t>(rank - 2, 1);
  pooling.before = pooling.after = std::vector<int64_t>(rank - 2, 0);
  IndexMap axes = axes_of(pooling.result);
  axes.erase(axes.begin(), axes.begin() + added);
  axes.resize(reduce->shape.size());
  pooling.index = compose(taps.index(), axes);
  for (const Window& window : windows) {
    const int axis = added + window.axis;
    pooling.image[axis] = taps.source()->shape[window.source_axis];
    pooling.index[window.source_axis] = Expr::axis(axis, pooling.image[axis]);
    pooling.kernel[axis - 2] = window.taps;
    pooling.strides[axis - 2] = window.stride;
    pooling.before[axis - 2] = window.before;
    pooling.after[axis - 2] = window.after;
  }
  return pooling;
}

std::optional<Padding> match_padding(NodeRef x) {
  if (!x.is(Op::Select) || !x.input(1).is(Prim::View) || !x.input(2).is(Prim::Fill)) return std::nullopt;
  const std::optional<std::vector<Expr>> margins = margins_of(x.input(0), Op::LessEqual);
  if (!margins) return std::nullopt;
  Shape first(x->shape.size(), 0), end = x->shape;
  const IndexMap axes = axes_of(x->shape);
  for (const Expr& margin : *margins) {
    const auto bounds = std::ranges::find_if(
        axes, [&](const Expr& at) { return at != 0 && (is_size(margin - at) || is_size(margin + at)); });
    if (bounds == axes.end()) return std::nullopt;
    const auto axis = bounds - axes.begin();
    if (is_size(margin - *bounds)) {
      first[axis] = max(first[axis], *bounds - margin);
    } else {
      end[axis] = min(end[axis], margin + *bounds + 1);
    }
  }
  Padding padding{first, {}};
  for (size_t axis = 0; axis < first.size(); ++axis) {
    padding.inside.push_back(end[axis] - first[axis]);
    if (padding.inside.back() != x->shape[axis] && !provably_less_equal(1, padding.inside.back())) return std::nullopt;
  }
  return padding;
}

}  // namespace cupola::onnx
