// Questions that passes ask about nodes.
#pragma once

#include <optional>
#include <vector>

#include "ir/builder.hpp"

namespace cupola {

// A node of a graph, finished or under construction. What `->` gives is valid until the next node is added.
class NodeRef {
 public:
  NodeRef(const Graph& graph, NodeId id) : graph_(&graph), id_(id) {}
  NodeRef(Value value) : NodeRef(value.builder->graph(), value.id) {}  // NOLINT(google-explicit-constructor)

  NodeId id() const { return id_; }
  const Node* operator->() const { return &(*graph_)[id_]; }
  NodeRef input(int position) const { return {*graph_, (*this)->inputs[position]}; }
  bool is(Prim prim) const { return (*this)->prim == prim; }
  bool is(Op op) const { return is(Prim::Pointwise) && (*this)->as<Op>() == op; }
  // Each element of its result comes from one element of each operand.
  bool is_elementwise() const { return is(Prim::Pointwise) || is(Prim::Cast) || is(Prim::View); }

  // Any node is a view: of its operand if it is a View, and otherwise of itself.
  NodeRef source() const { return is(Prim::View) ? input(0) : *this; }
  IndexMap index() const;
  // The row-major position in source() that each element comes from.
  Expr position() const;
  // It has the elements of source(), in the same row-major order.
  bool is_reshape() const;

  std::optional<double> fill_value() const;
  // Of a Constant, else null.
  const ConstantAttr* constant() const { return std::get_if<ConstantAttr>(&(*this)->attr); }

 private:
  const Graph* graph_;
  NodeId id_;
};

inline Value operand(Value x, int position) { return x.builder->at(x.node().inputs[position]); }
inline Value source_of(Value x) { return x.builder->at(NodeRef(x).source().id()); }

// A node that multiplies or divides `value` by a positive, finite Fill.
struct Scaled {
  NodeRef value;
  double factor;
};
std::optional<Scaled> as_scaled(NodeRef x);

// Expr does not wrap as int64 does, so it takes only numbers that are far from overflowing.
bool is_modest(const Expr& expr);
// The elements of an I64 Index or Fill, as a function of its axes.
std::optional<Expr> as_expr(NodeRef x);

// Its size and its index do not depend on symbols.
bool is_static(const Node& node);
bool depends_on_axis(const IndexMap& index, int axis);
IndexMap compose(IndexMap source_index, const IndexMap& index);
// What the expressions divide this axis by, in a quotient or a remainder.
std::vector<Expr> divisors_of_axis(const IndexMap& index, int axis);
// For each node, whether it is integer or bool arithmetic on positions alone, which is cheaper to do than to load.
std::vector<bool> index_arithmetic(const Graph& graph);
// For each node, the nodes that use it. An output or update is listed as kNoNode.
constexpr NodeId kNoNode = -1;
std::vector<std::vector<NodeId>> users_of(const Graph& graph);

}  // namespace cupola
