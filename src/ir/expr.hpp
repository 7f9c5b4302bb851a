// Integer expressions. One type serves for symbolic sizes and for the index arithmetic of views and loops.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace cupola {

struct Atom;
using AtomPtr = std::shared_ptr<const Atom>;

// Bounds saturate here, far enough from the limits of int64 that adding two cannot overflow.
constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max() / 4;

struct Range {
  int64_t min = 0, max = 0;
};

// A polynomial over atoms, in a canonical order, so that == is a sound (though incomplete) test of equality.
// A constant allocates nothing. Immutable and cheap to copy.
class Expr {
 public:
  struct Term {
    int64_t coefficient;
    std::vector<AtomPtr> factors;
  };

  Expr(int64_t constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor)
  // The run-time size `Graph::symbols[id]`.
  static Expr symbol(int id, int64_t min = 0, int64_t max = kUnbounded);
  // A position in [0, extent) along axis `id` of a tensor or a loop nest. An axis of extent 1 is the constant 0.
  static Expr axis(int id, const Expr& extent);
  // An index in [0, extent) that comes from data: an operand of a gather, or an instruction of a program.
  static Expr value(int id, const Expr& extent);
  static Expr of(AtomPtr atom);

  bool is_constant() const { return !terms_; }
  int64_t constant() const;  // throws Unsupported where the expression is symbolic
  int64_t offset() const { return constant_; }
  std::span<const Term> terms() const { return terms_ ? std::span<const Term>(*terms_) : std::span<const Term>(); }
  Range range() const;

  friend Expr operator+(const Expr& a, const Expr& b);
  friend Expr operator*(const Expr& a, const Expr& b);
  friend Expr operator-(const Expr& a) { return a * -1; }
  friend Expr operator-(const Expr& a, const Expr& b) { return a + -b; }
  // A structural order, for maps. To compare values use `provably_less_equal`.
  friend std::strong_ordering compare(const Expr& a, const Expr& b);
  friend bool operator==(const Expr& a, const Expr& b) { return std::is_eq(compare(a, b)); }

  static Expr from_terms(int64_t constant, std::vector<Term> terms);

 private:
  int64_t constant_;
  std::shared_ptr<const std::vector<Term>> terms_;
};

struct Atom {
  enum class Kind : uint8_t { Symbol, Axis, Value, FloorDiv, Mod, Min, Max };
  Kind kind;
  int id = 0;  // variables only
  Expr a, b;   // the operands; for Axis and Value, `a` is the extent
  Range range;
  bool is_size = true;  // no axis or value occurs in it
  bool is_variable() const { return kind <= Kind::Value; }
};

struct ExprLess {
  bool operator()(const Expr& a, const Expr& b) const { return std::is_lt(compare(a, b)); }
};

// Division rounds down and the remainder is never negative. The divisor must not be negative; by zero both give 0.
Expr floor_div(const Expr& a, const Expr& b);
Expr ceil_div(const Expr& a, const Expr& b);
Expr mod(const Expr& a, const Expr& b);
Expr min(const Expr& a, const Expr& b);
Expr max(const Expr& a, const Expr& b);
// a / b where b divides a for every value of the variables.
std::optional<Expr> exact_div(const Expr& a, const Expr& b);
// True only where a <= b for every value of the variables.
bool provably_less_equal(const Expr& a, const Expr& b);

// Replaces each variable for which `replacement` gives an expression, and simplifies.
Expr substitute(const Expr& expr, const std::function<std::optional<Expr>(const Atom&)>& replacement);
Expr substitute_axes(const Expr& expr, std::span<const Expr> axes);
// Calls `visit` on every atom, nested ones too, but not inside the extents of variables.
void for_each_atom(const Expr& expr, const std::function<void(const Atom&)>& visit);
bool depends_on(const Expr& expr, Atom::Kind kind, std::optional<int> id = std::nullopt);
// s where expr = s * axis + rest, and neither s nor rest depends on that axis. s holds only symbols.
std::optional<Expr> stride_along(const Expr& expr, int axis);

// The values of the symbols in one call, by id.
using Sizes = std::span<const int64_t>;
int64_t evaluate(const Expr& expr, Sizes sizes, std::span<const int64_t> axes = {},
                 std::span<const int64_t> values = {});

// Symbols print as s0, axes as i0 and values as v0, unless `name` is given.
std::string to_string(const Expr& expr, const std::function<std::string(const Atom&)>& name = {});

using Shape = std::vector<Expr>;

Expr element_count(std::span<const Expr> shape);
std::vector<Expr> axes_of(std::span<const Expr> shape);  // Expr::axis(i, shape[i]) for each i
std::vector<Expr> dense_strides(std::span<const Expr> shape);
// Strides of a dense tensor whose axes lie in memory in `order`, outermost first. An empty order is row-major.
std::vector<Expr> dense_strides(std::span<const Expr> shape, std::span<const int> order);
Expr dot(std::span<const Expr> a, std::span<const Expr> b);
// The row-major coordinates of position `flat` in `shape`.
std::vector<Expr> unflatten(const Expr& flat, std::span<const Expr> shape);
std::vector<int64_t> evaluate(std::span<const Expr> shape, Sizes sizes);
std::string to_string(std::span<const Expr> shape);

}  // namespace cupola
