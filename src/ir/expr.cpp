// Walks over expressions, and the arithmetic of shapes.
#include "ir/expr.hpp"

#include <algorithm>

#include "ir/error.hpp"
#include "ir/polynomial.hpp"

namespace cupola {
namespace {

using Kind = Atom::Kind;
using Replacement = std::function<std::optional<Expr>(const Atom&)>;

Expr substitute_atom(const AtomPtr& atom, const Replacement& replacement) {
  if (atom->is_variable()) {
    if (auto replaced = replacement(*atom)) return *replaced;
  }
  const Expr a = substitute(atom->a, replacement), b = substitute(atom->b, replacement);
  if (a == atom->a && b == atom->b) return Expr::of(atom);
  switch (atom->kind) {
    case Kind::Axis: return Expr::axis(atom->id, a);
    case Kind::Value: return Expr::value(atom->id, a);
    case Kind::FloorDiv: return floor_div(a, b);
    case Kind::Mod: return mod(a, b);
    case Kind::Min: return min(a, b);
    default: return max(a, b);
  }
}

int64_t lookup(std::span<const int64_t> values, const Atom& atom) {
  if (static_cast<size_t>(atom.id) >= values.size()) fail(ErrorKind::Internal, "variable {} has no value", atom.id);
  return values[atom.id];
}

int64_t evaluate_atom(const Atom& atom, Sizes sizes, std::span<const int64_t> axes, std::span<const int64_t> values) {
  if (atom.is_variable())
    return lookup(atom.kind == Kind::Symbol ? sizes : atom.kind == Kind::Axis ? axes : values, atom);
  const int64_t a = evaluate(atom.a, sizes, axes, values), b = evaluate(atom.b, sizes, axes, values);
  switch (atom.kind) {
    case Kind::FloorDiv: return floor_quotient(a, b);
    case Kind::Mod: return b <= 0 ? 0 : a - b * floor_quotient(a, b);
    case Kind::Min: return std::min(a, b);
    default: return std::max(a, b);
  }
}

std::string atom_text(const Atom& atom, const std::function<std::string(const Atom&)>& name) {
  if (atom.is_variable()) return name ? name(atom) : fmt::format("{}{}", "siv"[static_cast<int>(atom.kind)], atom.id);
  const auto text = [&](const Expr& operand) {
    const bool bare = operand.is_constant() || sole_atom(operand) || atom.kind >= Kind::Min;
    return bare ? to_string(operand, name) : "(" + to_string(operand, name) + ")";
  };
  switch (atom.kind) {
    case Kind::FloorDiv: return fmt::format("({} // {})", text(atom.a), text(atom.b));
    case Kind::Mod: return fmt::format("({} % {})", text(atom.a), text(atom.b));
    default: return fmt::format("{}({}, {})", atom.kind == Kind::Min ? "min" : "max", text(atom.a), text(atom.b));
  }
}

}  // namespace

Expr substitute(const Expr& expr, const Replacement& replacement) {
  if (expr.is_constant()) return expr;
  Expr sum = expr.offset();
  for (const Expr::Term& term : expr.terms()) {
    Expr product = term.coefficient;
    for (const AtomPtr& factor : term.factors) product = product * substitute_atom(factor, replacement);
    sum = sum + product;
  }
  return recombine(sum);
}

Expr substitute_axes(const Expr& expr, std::span<const Expr> axes) {
  return substitute(expr, [&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind != Kind::Axis) return std::nullopt;
    if (static_cast<size_t>(atom.id) >= axes.size()) fail(ErrorKind::Internal, "axis {} is out of range", atom.id);
    return axes[atom.id];
  });
}

void for_each_atom(const Expr& expr, const std::function<void(const Atom&)>& visit) {
  for (const Expr::Term& term : expr.terms()) {
    for (const AtomPtr& factor : term.factors) {
      visit(*factor);
      if (factor->is_variable()) continue;
      for_each_atom(factor->a, visit);
      for_each_atom(factor->b, visit);
    }
  }
}

bool depends_on(const Expr& expr, Kind kind, std::optional<int> id) {
  bool found = false;
  for_each_atom(expr, [&](const Atom& atom) { found |= atom.kind == kind && (!id || atom.id == *id); });
  return found;
}

std::optional<Expr> stride_along(const Expr& expr, int axis) {
  Expr stride = 0, rest = expr;
  for (const auto& [atom, cofactor] : cofactors(expr)) {
    if (atom->kind != Kind::Axis || atom->id != axis) continue;
    stride = stride + cofactor;
    rest = rest - cofactor * Expr::of(atom);
  }
  return depends_on(rest, Kind::Axis, axis) ? std::nullopt : std::optional(stride);
}

int64_t evaluate(const Expr& expr, Sizes sizes, std::span<const int64_t> axes, std::span<const int64_t> values) {
  auto sum = static_cast<uint64_t>(expr.offset());
  for (const Expr::Term& term : expr.terms()) {
    auto product = static_cast<uint64_t>(term.coefficient);
    for (const AtomPtr& factor : term.factors)
      product *= static_cast<uint64_t>(evaluate_atom(*factor, sizes, axes, values));
    sum += product;
  }
  return static_cast<int64_t>(sum);
}

std::string to_string(const Expr& expr, const std::function<std::string(const Atom&)>& name) {
  std::string text;
  const auto append = [&](int64_t coefficient, const std::string& factors) {
    std::string number = std::to_string(coefficient);
    if (coefficient < 0) number.erase(0, 1);
    text += text.empty() ? (coefficient < 0 ? "-" : "") : (coefficient < 0 ? " - " : " + ");
    text += number == "1" && !factors.empty() ? factors.substr(1) : number + factors;
  };
  for (const Expr::Term& term : expr.terms()) {
    std::string factors;
    for (const AtomPtr& factor : term.factors) factors += "*" + atom_text(*factor, name);
    append(term.coefficient, factors);
  }
  if (expr.offset() != 0 || text.empty()) append(expr.offset(), "");
  return text;
}

Expr element_count(std::span<const Expr> shape) {
  Expr count = 1;
  for (const Expr& size : shape) count = count * size;
  return count;
}

std::vector<Expr> axes_of(std::span<const Expr> shape) {
  std::vector<Expr> axes;
  axes.reserve(shape.size());
  for (const Expr& size : shape) axes.push_back(Expr::axis(static_cast<int>(axes.size()), size));
  return axes;
}

std::vector<Expr> dense_strides(std::span<const Expr> shape) { return dense_strides(shape, {}); }

std::vector<Expr> dense_strides(std::span<const Expr> shape, std::span<const int> order) {
  std::vector<Expr> strides(shape.size());
  Expr stride = 1;
  for (size_t place = shape.size(); place-- > 0;) {
    const size_t axis = order.empty() ? place : static_cast<size_t>(order[place]);
    strides[axis] = stride;
    stride = stride * shape[axis];
  }
  return strides;
}

Expr dot(std::span<const Expr> a, std::span<const Expr> b) {
  Expr sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum = sum + a[i] * b[i];
  return recombine(sum);
}

std::vector<Expr> unflatten(const Expr& flat, std::span<const Expr> shape) {
  std::vector<Expr> position = dense_strides(shape);
  bool outermost = true;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) {
      position[axis] = 0;
      continue;
    }
    const Expr above = floor_div(flat, position[axis]);
    position[axis] = outermost ? above : mod(above, shape[axis]);
    outermost = false;
  }
  return position;
}

std::vector<int64_t> evaluate(std::span<const Expr> shape, Sizes sizes) {
  std::vector<int64_t> values;
  values.reserve(shape.size());
  for (const Expr& size : shape) values.push_back(evaluate(size, sizes));
  return values;
}

std::string to_string(std::span<const Expr> shape) {
  std::string text = "[";
  for (const Expr& size : shape) text += (text.size() > 1 ? ", " : "") + to_string(size);
  return text + "]";
}

}  // namespace cupola
