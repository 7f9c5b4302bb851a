// Division, remainder, minimum and maximum of expressions, simplified by what is known of their bounds.
#include <algorithm>
#include <numeric>

#include "ir/polynomial.hpp"

namespace cupola {
namespace {

using Kind = Atom::Kind;

Expr bound(const Expr& expr, bool upper);

// A size that bounds the atom wherever its variables are in range.
Expr bound(const AtomPtr& atom, bool upper) {
  if (atom->is_size) return Expr::of(atom);
  switch (atom->kind) {
    case Kind::FloorDiv:
      if (is_size(atom->b)) return floor_div(bound(atom->a, upper), atom->b);
      return upper ? atom->range.max : atom->range.min;
    case Kind::Mod: return upper ? bound(atom->b, true) - 1 : 0;
    case Kind::Min: return min(bound(atom->a, upper), bound(atom->b, upper));
    case Kind::Max: return max(bound(atom->a, upper), bound(atom->b, upper));
    default: return upper ? atom->a - 1 : 0;
  }
}

Expr bound(const Expr& expr, bool upper) {
  Expr sum = expr.offset();
  for (const Expr::Term& term : expr.terms()) {
    const auto& factors = term.factors;
    const bool monotonic = factors.size() == 1 || std::all_of(factors.begin(), factors.end(),
                                                              [](const AtomPtr& atom) { return atom->range.min >= 0; });
    const Expr whole = Expr::from_terms(0, {term});
    if (monotonic) {
      Expr product = term.coefficient;
      for (const AtomPtr& factor : factors) product = product * bound(factor, upper == (term.coefficient > 0));
      sum = sum + product;
    } else if (is_size(whole)) {
      sum = sum + whole;
    } else {
      sum = sum + (upper ? whole.range().max : whole.range().min);
    }
  }
  return sum;
}

// Intervals alone cannot see that s0 * s1 - s0 >= 0 where s1 >= 1. Counting each atom from its least value can.
bool size_is_never_negative(const Expr& size) {
  Expr shifted = size.offset();
  for (const Expr::Term& term : size.terms()) {
    Expr product = term.coefficient;
    for (const AtomPtr& atom : term.factors) {
      const auto [least, most] = atom->range;
      if (least == -kUnbounded) return false;
      const Range rest{0, most == kUnbounded ? most : most - least};
      product = product * (Expr::of(make_atom(atom->kind, atom->id, atom->a, atom->b, rest)) + least);
    }
    shifted = shifted + product;
  }
  if (shifted.range().min >= 0) return true;
  // A minimum or maximum is one of its operands, and either one bounds it on one side.
  for (const Expr::Term& term : size.terms()) {
    const Atom& atom = *term.factors[0];
    if (term.factors.size() != 1 || (atom.kind != Kind::Min && atom.kind != Kind::Max)) continue;
    const Expr rest = size - Expr::from_terms(0, {term});
    const auto holds = [&](const Expr& operand) { return size_is_never_negative(rest + operand * term.coefficient); };
    const bool either_suffices = (atom.kind == Kind::Max) == (term.coefficient > 0);
    return either_suffices ? holds(atom.a) || holds(atom.b) : holds(atom.a) && holds(atom.b);
  }
  return false;
}

bool is_below(const Expr& a, const Expr& limit) {
  return provably_less_equal(0, a) && provably_less_equal(a + 1, limit);
}

// a = unit * high + low and b = unit * divisor, with low in [0, unit): the low digit cannot carry into a / b.
struct Digits {
  Expr unit, high, low, divisor;
};

std::optional<Digits> split_low_digit(const Expr& a, const Expr& b) {
  std::vector<Expr> units;
  for (const auto& [atom, cofactor] : cofactors(a)) units.push_back(cofactor);
  const int64_t content = b.terms().empty() ? b.offset() : std::gcd(b.offset(), b.terms()[0].coefficient);
  for (const Expr::Term& term : a.terms()) units.emplace_back(std::gcd(term.coefficient, content));
  for (const Expr& unit : units) {
    if (unit == 1 || unit == b || unit.range().min < 0) continue;
    const auto divisor = exact_div(b, unit);
    if (!divisor) continue;
    const auto [high, low] = divide(a, unit);
    if (high != 0 && is_below(low, unit)) return Digits{unit, high, low, *divisor};
  }
  return std::nullopt;
}

Range quotient_range(Range a, Range b) {
  const int64_t least = std::max<int64_t>(b.min, 1), most = std::max<int64_t>(b.max, 1);
  Range result{a.min == -kUnbounded ? a.min : floor_quotient(a.min, a.min < 0 ? least : most),
               a.max == kUnbounded ? a.max : floor_quotient(a.max, a.max < 0 ? most : least)};
  if (b.max == kUnbounded) result.min = std::min<int64_t>(result.min, 0);
  return result;
}

int count_divisions(const Expr& expr) {
  int count = 0;
  for_each_atom(expr, [&](const Atom& atom) { count += atom.is_variable() || atom.is_size ? 0 : 1; });
  return count;
}

std::optional<Expr> recombine_once(const Expr& expr) {
  const auto parts = cofactors(expr);
  if (parts.size() < 2) return std::nullopt;
  for (const auto& [low, scale] : parts) {
    if (low->kind != Kind::Mod) continue;
    const Expr above = floor_div(low->a, low->b), rest = expr - scale * Expr::of(low);
    const Expr expanded = rest + scale * (low->a - low->b * above);
    if (count_divisions(expanded) < count_divisions(expr)) return expanded;
    for (const auto& [high, high_scale] : parts) {
      if (high->kind != Kind::Mod || high->a != above || high_scale != scale * low->b) continue;
      const Expr joined = rest - high_scale * Expr::of(high) + scale * mod(low->a, low->b * high->b);
      if (count_divisions(joined) < count_divisions(expr)) return joined;
    }
  }
  return std::nullopt;
}

Expr extreme(Kind kind, const Expr& a, const Expr& b) {
  const bool least = kind == Kind::Min;
  if (provably_less_equal(a, b)) return least ? a : b;
  if (provably_less_equal(b, a)) return least ? b : a;
  const auto pick = [&](int64_t x, int64_t y) { return least ? std::min(x, y) : std::max(x, y); };
  const Range range{pick(a.range().min, b.range().min), pick(a.range().max, b.range().max)};
  return Expr::of(std::is_lt(compare(a, b)) ? make_atom(kind, 0, a, b, range) : make_atom(kind, 0, b, a, range));
}

}  // namespace

bool provably_less_equal(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return a.offset() <= b.offset();
  // No real size or position comes near these.
  if ((b.is_constant() && b.offset() >= kUnbounded) || (a.is_constant() && a.offset() <= -kUnbounded)) return true;
  if ((a.is_constant() && a.offset() >= kUnbounded) || (b.is_constant() && b.offset() <= -kUnbounded)) return false;
  const Expr slack = b - a;
  if (slack.range().min >= 0) return true;
  if (!depends_on(slack, Kind::Symbol) && is_size(slack)) return false;
  const Expr least = bound(slack, false);
  return least.is_constant() ? least.offset() >= 0 : size_is_never_negative(least);
}

std::optional<Expr> exact_div(const Expr& a, const Expr& b) {
  if (b.is_constant() && b.offset() < 0) return exact_div(-a, -b);
  const auto [quotient, remainder] = divide(a, b);
  return b != 0 && remainder == 0 ? std::optional(quotient) : std::nullopt;
}

Expr floor_div(const Expr& a, const Expr& b) {
  if (b == 1) return a;
  if (b.is_constant() && (a.is_constant() || b.offset() <= 0)) return floor_quotient(a.offset(), b.offset());
  const auto [whole, rest] = divide(a, b);
  if (rest == 0 || is_below(rest, b)) return whole;
  if (rest == -1) return whole - 1;
  const Range range = quotient_range(rest.range(), b.range());
  if (range.min == range.max) return whole + range.min;
  if (const auto digits = split_low_digit(rest, b)) return whole + floor_div(digits->high, digits->divisor);
  const Expr variable_part = rest - rest.offset();
  if (const Atom* inner = sole_atom(variable_part)) {
    if (inner->kind == Kind::FloorDiv) return whole + floor_div(inner->a + inner->b * rest.offset(), inner->b * b);
    const auto count = inner->kind == Kind::Mod && rest.offset() == 0 ? exact_div(inner->b, b) : std::nullopt;
    if (count) return whole + mod(floor_div(inner->a, b), *count);
  }
  return whole + Expr::of(make_atom(Kind::FloorDiv, 0, rest, b, range));
}

Expr ceil_div(const Expr& a, const Expr& b) { return floor_div(a + b - 1, b); }

Expr mod(const Expr& a, const Expr& b) {
  if (b.is_constant() && b.offset() <= 1) return 0;
  const Expr rest = divide(a, b).remainder;
  if (rest == 0 || is_below(rest, b)) return rest;
  const Range quotient = quotient_range(rest.range(), b.range());
  if (quotient.min == quotient.max) return rest - b * quotient.min;
  if (const auto digits = split_low_digit(rest, b))
    return digits->unit * mod(digits->high, digits->divisor) + digits->low;
  const Atom* inner = sole_atom(rest);
  if (inner && inner->kind == Kind::Mod && exact_div(inner->b, b)) return mod(inner->a, b);
  const int64_t most = b.range().max;
  return Expr::of(make_atom(Kind::Mod, 0, rest, b, {0, most == kUnbounded ? most : std::max<int64_t>(most - 1, 0)}));
}

Expr min(const Expr& a, const Expr& b) { return extreme(Kind::Min, a, b); }
Expr max(const Expr& a, const Expr& b) { return extreme(Kind::Max, a, b); }

Expr recombine(Expr expr) {
  while (auto simpler = recombine_once(expr)) expr = std::move(*simpler);
  return expr;
}

}  // namespace cupola
