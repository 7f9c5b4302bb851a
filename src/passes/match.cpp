#include "passes/match.hpp"

#include <algorithm>
#include <cmath>

namespace cupola {

IndexMap NodeRef::index() const { return is(Prim::View) ? (*this)->as<IndexMap>() : axes_of((*this)->shape); }

Expr NodeRef::position() const { return dot(index(), dense_strides(source()->shape)); }

bool NodeRef::is_reshape() const {
  const Shape& shape = (*this)->shape;
  return element_count(shape) == element_count(source()->shape) &&
         position() == dot(axes_of(shape), dense_strides(shape));
}

std::optional<double> NodeRef::fill_value() const {
  return is(Prim::Fill) ? std::optional(as_double((*this)->as<Scalar>())) : std::nullopt;
}

std::optional<Scaled> as_scaled(NodeRef x) {
  if (!x.is(Op::Mul) && !x.is(Op::Div)) return std::nullopt;
  const int side = x.is(Op::Mul) && x.input(0).is(Prim::Fill) ? 0 : 1;
  const double value = x.input(side).fill_value().value_or(0);
  if (value <= 0 || !std::isnormal(value)) return std::nullopt;
  return Scaled{x.input(1 - side), x.is(Op::Mul) ? value : 1 / value};
}

bool is_modest(const Expr& expr) {
  const auto is_small = [](int64_t value) { return value > -(int64_t{1} << 31) && value < int64_t{1} << 31; };
  return is_small(expr.offset()) && std::ranges::all_of(expr.terms(), is_small, &Expr::Term::coefficient);
}

std::optional<Expr> as_expr(NodeRef x) {
  if (x->dtype != DType::I64 || (!x.is(Prim::Index) && !x.is(Prim::Fill))) return std::nullopt;
  const Expr element = x.is(Prim::Index) ? x->as<Expr>() : as_int(x->as<Scalar>());
  return is_modest(element) ? std::optional(element) : std::nullopt;
}

bool is_static(const Node& node) {
  const auto symbolic = [](const Expr& expr) { return depends_on(expr, Atom::Kind::Symbol); };
  if (std::ranges::any_of(node.shape, symbolic)) return false;
  if (const auto* element = std::get_if<Expr>(&node.attr)) return !symbolic(*element);
  if (const auto* index = std::get_if<IndexMap>(&node.attr)) return std::ranges::none_of(*index, symbolic);
  if (const auto* scatter = std::get_if<ScatterAttr>(&node.attr)) return std::ranges::none_of(scatter->index, symbolic);
  if (const auto* loop = std::get_if<LoopAttr>(&node.attr)) return loop->body->symbols.empty();
  return true;
}

bool depends_on_axis(const IndexMap& index, int axis) {
  return std::ranges::any_of(index, [&](const Expr& position) { return depends_on(position, Atom::Kind::Axis, axis); });
}

IndexMap compose(IndexMap source_index, const IndexMap& index) {
  for (Expr& position : source_index) position = substitute_axes(position, index);
  return source_index;
}

std::vector<Expr> divisors_of_axis(const IndexMap& index, int axis) {
  std::vector<Expr> divisors;
  for (const Expr& position : index) {
    for_each_atom(position, [&](const Atom& atom) {
      const bool divides = atom.kind == Atom::Kind::FloorDiv || atom.kind == Atom::Kind::Mod;
      if (divides && depends_on(atom.a, Atom::Kind::Axis, axis)) divisors.push_back(atom.b);
    });
  }
  return divisors;
}

std::vector<bool> index_arithmetic(const Graph& graph) {
  std::vector<bool> found(graph.nodes.size());
  const auto is_found = [&](NodeId id) -> bool { return found[id]; };
  const auto is_free = [&](NodeId id) { return found[id] || graph[id].prim == Prim::Fill; };
  for (NodeId id = 0; id < graph.size(); ++id) {
    const NodeRef node(graph, id);
    found[id] = node.is(Prim::Index) ||
                (node.is_elementwise() && !is_float(node->dtype) && std::ranges::all_of(node->inputs, is_free) &&
                 std::ranges::any_of(node->inputs, is_found));
  }
  return found;
}

std::vector<std::vector<NodeId>> users_of(const Graph& graph) {
  std::vector<std::vector<NodeId>> users(graph.nodes.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId input : graph[id].inputs) users[input].push_back(id);
  }
  for (const GraphOutput& output : graph.outputs) users[output.node].push_back(kNoNode);
  for (const Update& update : graph.updates) users[update.node].push_back(kNoNode);
  return users;
}

}  // namespace cupola
