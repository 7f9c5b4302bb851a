#include "lower/sizes.hpp"

#include "ir/error.hpp"

namespace cupola::lowering {
namespace {

void require(Builder& builder, const Expr& condition, const Expr& a, std::string_view relation, const Expr& b) {
  if (condition == 1) return;
  Graph& graph = builder.graph();
  const auto name = [&](const Atom& atom) { return graph.symbols[atom.id].name; };
  aten::add_guard(graph.guards, condition, fmt::format("{} {} {}", to_string(a, name), relation, to_string(b, name)));
}

int64_t at_hints(Builder& builder, const Expr& size) {
  return size.is_constant() ? size.offset() : evaluate(size, builder.graph().size_hints());
}

// The caller can keep to a guess about its own sizes, but not to one about a count.
void refuse_to_guess(Builder& builder, const Expr& condition) {
  if (!builder.graph().depends_on_a_count(condition)) return;
  fail(ErrorKind::Unsupported, "what it does depends on a size that comes from the contents of a tensor");
}

int complexity(const Expr& size) {
  int atoms = 0;
  for_each_atom(size, [&](const Atom&) { ++atoms; });
  return atoms;
}

// Whether a size that meets a different one is stretched to it.
bool is_stretched(Builder& builder, const Expr& size, const Expr& other) {
  if (size == 1) return true;
  return size != other && at_hints(builder, other) != 1 && at_hints(builder, size) == 1 &&
         decide_equal(builder, size, 1);
}

}  // namespace

void require_at_most(Builder& builder, const Expr& a, const Expr& b) { require(builder, is_at_most(a, b), a, "<=", b); }

void require_equal(Builder& builder, const Expr& a, const Expr& b) { require(builder, is_equal(a, b), a, "==", b); }

bool decide_at_most(Builder& builder, const Expr& a, const Expr& b) {
  const bool holds = at_hints(builder, a) <= at_hints(builder, b);
  if (a.is_constant() && b.is_constant()) return holds;
  refuse_to_guess(builder, is_at_most(a, b));
  holds ? require_at_most(builder, a, b) : require_at_most(builder, b + 1, a);
  return holds;
}

bool decide_equal(Builder& builder, const Expr& a, const Expr& b) {
  const bool holds = at_hints(builder, a) == at_hints(builder, b);
  refuse_to_guess(builder, is_equal(a, b));
  require(builder, holds ? is_equal(a, b) : 1 - is_equal(a, b), a, holds ? "==" : "!=", b);
  return holds;
}

Expr divide_evenly(Builder& builder, const Expr& a, const Expr& b) {
  if (auto whole = exact_div(a, b)) return *whole;
  const Expr quotient = floor_div(a, b);
  require_equal(builder, quotient * b, a);
  return quotient;
}

int wrap_axis(int64_t axis, int rank) {
  const int count = std::max(rank, 1);
  if (axis < -count || axis >= count) {
    fail(ErrorKind::InvalidArgument, "a tensor with {} axes has no axis {}", rank, axis);
  }
  return static_cast<int>(axis < 0 ? axis + count : axis);
}

Value conform(Value x, const Shape& shape) {
  if (x.shape().size() != shape.size()) {
    fail(ErrorKind::InvalidArgument, "expected shape {}, but got {}", to_string(std::span(shape)),
         to_string(std::span(x.node().shape)));
  }
  if (x.node().shape == shape) return x;
  for (int axis = 0; axis < x.rank(); ++axis) require_equal(*x.builder, x.size(axis), shape[axis]);
  return view(x, shape, axes_of(shape));
}

Value conform(Value x, int axis, const Expr& size) {
  Shape shape = x.shape();
  shape[wrap_axis(axis, x.rank())] = size;
  return conform(x, shape);
}

Shape common_shape(Builder& builder, const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return common_shape(builder, b, a);
  Shape shape = a;
  for (size_t i = 0; i < b.size(); ++i) {
    Expr& size = shape[a.size() - b.size() + i];
    if (size == b[i] || is_stretched(builder, b[i], size)) continue;
    if (is_stretched(builder, size, b[i]) || complexity(b[i]) < complexity(size)) size = b[i];
  }
  return shape;
}

Value expand(Value x, const Shape& shape) {
  const Shape from = x.shape();
  if (from == shape) return x;
  if (from.size() > shape.size()) {
    fail(ErrorKind::InvalidArgument, "cannot broadcast {} to {}", to_string(std::span(from)),
         to_string(std::span(shape)));
  }
  IndexMap index;
  for (const Expr& size : from) {
    const size_t axis = shape.size() - from.size() + index.size();
    const bool stretched = is_stretched(*x.builder, size, shape[axis]);
    if (!stretched) require_equal(*x.builder, size, shape[axis]);
    index.push_back(stretched ? 0 : Expr::axis(static_cast<int>(axis), shape[axis]));
  }
  if (x.node().prim == Prim::Fill) return x.builder->fill(x.dtype(), shape, x.node().as<Scalar>());
  return view(x, shape, std::move(index));
}

void broadcast_all(std::span<Value> values) {
  Shape shape;
  for (const Value& value : values) shape = common_shape(*value.builder, shape, value.shape());
  for (Value& value : values) value = expand(value, shape);
}

}  // namespace cupola::lowering
