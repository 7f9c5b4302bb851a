// Builds primitive graphs. Every node is verified as it is added; nothing here promotes types.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/graph.hpp"

namespace cupola {

class Builder;

// A node under construction. Accessors return copies, because adding a node moves the others.
struct Value {
  Builder* builder = nullptr;
  NodeId id = -1;

  explicit operator bool() const { return builder != nullptr; }
  const Node& node() const;  // valid until the next node is added
  DType dtype() const { return node().dtype; }
  Shape shape() const { return node().shape; }
  int rank() const { return node().rank(); }
  Expr size(int axis) const;  // a negative axis counts from the end
};

class Builder {
 public:
  explicit Builder(Graph& graph) : graph_(graph) {}
  Graph& graph() const { return graph_; }
  // New nodes are attributed to this module.
  void set_module(std::string path) { module_ = std::move(path); }

  Value add(Prim prim, DType dtype, Shape shape, std::span<const Value> inputs, Attr attr = {});
  Value at(NodeId id) { return {this, id}; }

  Expr symbol(Symbol symbol);
  Value input(std::string name, DType dtype, Shape shape, std::vector<int> order = {});
  void output(std::string name, Value value);
  // A new symbol that is this 0-d I64 value.
  Expr count(Value value, Symbol described);
  Value constant(Tensor tensor, std::string name = {});
  // The value is held in compute_type(dtype). Round it first (round_to) where PyTorch would make a tensor of it.
  Value fill(DType dtype, Shape shape, Scalar value);
  Value index(Shape shape, Expr element);

 private:
  Graph& graph_;
  std::string module_;
};

// Pointwise operations broadcast their operands as NumPy does.
Value apply(Op op, std::vector<Value> operands);
Value fill_like(Value like, Scalar value);
Value cast(Value x, DType dtype);  // x itself where it has that type
Value saturate(Value x, DType dtype);
Value quantise(Value x, const QuantiseAttr& attr);
inline Value operator+(Value a, Value b) { return apply(Op::Add, {a, b}); }
inline Value operator-(Value a, Value b) { return apply(Op::Sub, {a, b}); }
inline Value operator*(Value a, Value b) { return apply(Op::Mul, {a, b}); }
inline Value operator/(Value a, Value b) { return apply(Op::Div, {a, b}); }
inline Value operator-(Value a) { return apply(Op::Neg, {a}); }
inline Value select(Value condition, Value a, Value b) { return apply(Op::Select, {condition, a, b}); }

// A view of a view is composed into one, and an identity view is x itself. `index` is over axes_of(shape).
Value view(Value x, Shape shape, IndexMap index);
Value reshape(Value x, Shape shape);
Value permute(Value x, std::span<const int> order);
inline Value permute(Value x, std::initializer_list<int> order) {
  return permute(x, std::span(order.begin(), order.end()));
}
Value broadcast_to(Value x, Shape shape);
Shape broadcast_shapes(const Shape& a, const Shape& b);
Value slice(Value x, int axis, const Expr& start, const Expr& length, const Expr& step = 1);
// A view whose index may leave x, and gives `value` there.
Value view_or(Value x, const Shape& shape, IndexMap index, Scalar value);
// Negative amounts crop.
Value pad(Value x, std::span<const Expr> before, std::span<const Expr> after, Scalar value);

// `indices` are integers and are broadcast to `shape`. An element outside the extent of its Expr::value is an error
// at run time, so wrap negative indices first.
Value gather(Value data, Shape shape, IndexMap index, std::vector<Value> indices);
Value scatter(Value base, Value updates, IndexMap index, std::vector<Value> indices, std::optional<Op> combine = {});
Value concat(std::span<const Value> parts, int axis);
Value reduce(Op op, Value x, std::vector<int> axes);
Value scan(Op op, Value x, int axis);
Value argsort(Value x, int axis, bool descending);
Value matmul(Value a, Value b);
Value conv(Value x, Value weight, ConvAttr attr);
Value attention(Value q, Value k, Value v, Value mask /* or Value{} */, AttentionAttr attr);

}  // namespace cupola
