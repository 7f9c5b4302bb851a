#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "passes/linear.hpp"
#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

using PerColumn = std::vector<double>;

// A node whose elements are root[index] * scale[column] + shift[column].
struct Affine {
  IndexMap index;  // the last is the column
  PerColumn scale, shift;
};

// The value of `x` for each column, where it depends on nothing else.
std::optional<PerColumn> per_column(NodeRef x, const Expr& column, int64_t columns) {
  if (const std::optional<double> value = x.fill_value()) return PerColumn(columns, *value);
  const ConstantAttr* constant = x.source().constant();
  if (!constant) return std::nullopt;
  const Expr position = x.position();
  const int64_t step = position.is_constant() ? 0 : 1;
  const Expr first = position - column * step;
  if (!first.is_constant() || first.constant() < 0) return std::nullopt;
  if (first.constant() + (columns - 1) * step >= constant->tensor.count()) return std::nullopt;
  PerColumn values(columns);
  for (int64_t i = 0; i < columns; ++i) values[i] = as_double(constant->tensor.at(first.constant() + i * step));
  return values;
}

// Takes in `user`, whose operand `from` the affine describes. False where the result is not affine.
bool extend(Affine& affine, NodeRef user, NodeRef from, DType dtype) {
  if (user.is(Prim::View)) {
    affine.index = compose(affine.index, user->as<IndexMap>());
    return true;
  }
  if (user.is(Prim::Cast)) return user->dtype == dtype || user->dtype == compute_type(dtype);
  if (!user.is(Prim::Pointwise) || user->inputs.size() != 2) return false;
  const bool on_left = user.input(0).id() == from.id();
  if (!user.is(Op::Add) && !user.is(Op::Mul) && !user.is(Op::Sub) && !(user.is(Op::Div) && on_left)) return false;
  const auto values = per_column(user.input(on_left ? 1 : 0), affine.index.back(), std::ssize(affine.scale));
  if (!values) return false;

  const Op op = user->as<Op>();
  for (size_t i = 0; i < values->size(); ++i) {
    const double value = (*values)[i];
    double factor = 1, term = 0;
    if (op == Op::Mul || op == Op::Div) factor = op == Op::Mul ? value : 1 / value;
    if (op == Op::Add || op == Op::Sub) term = op == Op::Sub && on_left ? -value : value;
    if (op == Op::Sub && !on_left) factor = -1;
    affine.scale[i] *= factor;
    affine.shift[i] = affine.shift[i] * factor + term;
  }
  return true;
}

bool is_finite_in(DType dtype, const PerColumn& values) {
  return std::ranges::all_of(values, [&](double value) { return std::isfinite(as_double(round_to(dtype, value))); });
}

// No column's weights overflow, or shrink into the subnormals, where they would lose their digits.
bool survives_scaling(const Tensor& weight, const PerColumn& scale) {
  const double least = 2 * (weight.dtype == DType::F16 ? 0x1p-14 : std::numeric_limits<float>::min());
  const std::vector<double> largest = largest_magnitudes(weight, weight.count() / std::ssize(scale));
  for (int64_t column = 0; column < std::ssize(scale); ++column) {
    const double factor = std::abs(scale[column]), scaled = largest[column] * factor;
    if (!std::isfinite(as_double(round_to(weight.dtype, scaled)))) return false;
    if (scaled > 0 && scaled < least && factor < 0.5) return false;
  }
  return true;
}

struct Fold {
  NodeRef root;
  Affine affine;
};

// Follows the root's only user, and that one's, to the last arithmetic that gives the root's type again.
std::optional<std::pair<NodeId, Fold>> find_fold(const Graph& graph, NodeRef root,
                                                 const std::vector<std::vector<NodeId>>& users) {
  const auto columns = static_cast<size_t>(root->shape.back().constant());
  Affine affine{axes_of(root->shape), PerColumn(columns, 1), PerColumn(columns, 0)};
  std::optional<std::pair<NodeId, Fold>> found;
  bool pending = false;
  for (NodeRef node = root; users[node.id()].size() == 1 && users[node.id()][0] != kNoNode;) {
    const NodeRef user(graph, users[node.id()][0]);
    if (!extend(affine, user, node, root->dtype)) break;
    node = user;
    pending = pending || node.is(Prim::Pointwise);
    if (!pending || node->dtype != root->dtype) continue;
    const DType wide = compute_type(root->dtype);
    if (!is_finite_in(wide, affine.scale) || !is_finite_in(wide, affine.shift)) break;
    found = {node.id(), {root, affine}};
    pending = false;
  }
  return found;
}

Value apply_fold(Rewriter& rewriter, const Fold& fold, const Shape& shape, bool weight_is_shared) {
  const auto& [index, scale, shift] = fold.affine;
  const ConstantAttr& weight = *fold.root.input(1).constant();
  const DType dtype = fold.root->dtype, wide = compute_type(dtype);
  const auto constant = [&](const PerColumn& values, DType type) {
    const Tensor tensor = Tensor::allocate(type, {std::ssize(values)});
    for (int64_t i = 0; i < std::ssize(values); ++i) tensor.set(i, values[i]);
    return rewriter.builder().constant(tensor, weight.name);
  };
  const bool scales = std::ranges::count(scale, 1.0) != std::ssize(scale);

  Value result = rewriter[fold.root];
  // A scaled copy of a shared weight would take memory.
  if (!is_finite_in(dtype, shift) || (scales && (weight_is_shared || !survives_scaling(weight.tensor, scale)))) {
    result = cast(result, wide) * constant(scale, wide);
    return view(cast(result + constant(shift, wide), dtype), shape, index);
  }
  if (scales) {
    const Value old_weight = operand(result, 1);
    const int column_axis = fold.root.is(Prim::Conv) ? 0 : 1;
    const Value factors = view(constant(scale, wide), old_weight.shape(), {axes_of(old_weight.shape())[column_axis]});
    const std::vector operands{operand(result, 0), cast(cast(old_weight, wide) * factors, dtype)};
    result = rewriter.builder().add(fold.root->prim, dtype, fold.root->shape, operands, fold.root->attr);
  }
  return view(result + constant(shift, dtype), shape, index);
}

}  // namespace

Graph fold_scales(const Graph& graph) {
  const std::vector<std::vector<NodeId>> users = users_of(graph);
  const auto weight_uses = constant_uses(graph);
  std::map<NodeId, Fold> folds;  // by the node that each replaces
  for (NodeId id = 0; id < graph.size(); ++id) {
    const NodeRef node(graph, id);
    if (auto fold = has_constant_weight(node) ? find_fold(graph, node, users) : std::nullopt)
      folds.insert(*std::move(fold));
  }
  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeRef old) -> Value {
    const auto entry = folds.find(old.id());
    if (entry == folds.end()) return {};
    const Fold& fold = entry->second;
    rewriter.builder().set_module(fold.root->module);
    return apply_fold(rewriter, fold, old->shape, weight_uses.at(fold.root.input(1).constant()->tensor.data.get()) > 1);
  });
}

}  // namespace cupola
