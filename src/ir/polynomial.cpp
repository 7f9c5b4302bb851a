#include "ir/polynomial.hpp"

#include <algorithm>
#include <iterator>

#include "ir/error.hpp"

namespace cupola {
namespace {

using Term = Expr::Term;
using Factors = std::vector<AtomPtr>;

// Sizes from a model can be as large as int64 allows ("to the end" of a slice), so arithmetic must not be undefined.
int64_t wrapping_add(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}
int64_t wrapping_mul(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}

int64_t saturate(int64_t x) { return std::clamp(x, -kUnbounded, kUnbounded); }

int64_t saturating_mul(int64_t a, int64_t b) {
  const double product = static_cast<double>(a) * static_cast<double>(b);
  if (std::abs(product) >= static_cast<double>(kUnbounded)) return product < 0 ? -kUnbounded : kUnbounded;
  return a * b;
}

Range operator*(Range a, Range b) {
  const auto [low, high] = std::minmax({saturating_mul(a.min, b.min), saturating_mul(a.min, b.max),
                                        saturating_mul(a.max, b.min), saturating_mul(a.max, b.max)});
  return {low, high};
}

Range operator+(Range a, Range b) {
  return {a.min == -kUnbounded || b.min == -kUnbounded ? -kUnbounded : saturate(a.min + b.min),
          a.max == kUnbounded || b.max == kUnbounded ? kUnbounded : saturate(a.max + b.max)};
}

std::strong_ordering compare_atoms(const AtomPtr& x, const AtomPtr& y) {
  if (x == y) return std::strong_ordering::equal;
  if (x->kind != y->kind) return x->kind <=> y->kind;
  if (x->id != y->id) return x->id <=> y->id;
  const auto first = compare(x->a, y->a);
  return std::is_neq(first) ? first : compare(x->b, y->b);
}

bool atom_less(const AtomPtr& x, const AtomPtr& y) { return std::is_lt(compare_atoms(x, y)); }

// Degree first, which makes this a monomial order, so that long division ends.
std::strong_ordering compare_factors(const Factors& x, const Factors& y) {
  if (x.size() != y.size()) return x.size() <=> y.size();
  return std::lexicographical_compare_three_way(x.begin(), x.end(), y.begin(), y.end(), compare_atoms);
}

std::optional<Term> divide_term(const Term& term, const Term& divisor) {
  if (term.coefficient % divisor.coefficient != 0) return std::nullopt;
  Term quotient{term.coefficient / divisor.coefficient, {}};
  std::set_difference(term.factors.begin(), term.factors.end(), divisor.factors.begin(), divisor.factors.end(),
                      std::back_inserter(quotient.factors), atom_less);
  if (quotient.factors.size() + divisor.factors.size() != term.factors.size()) return std::nullopt;
  return quotient;
}

}  // namespace

AtomPtr make_atom(Atom::Kind kind, int id, Expr a, Expr b, Range range) {
  const bool size = kind != Atom::Kind::Axis && kind != Atom::Kind::Value && is_size(a) && is_size(b);
  return std::make_shared<const Atom>(
      Atom{kind, id, std::move(a), std::move(b), {saturate(range.min), saturate(range.max)}, size});
}

const Atom* sole_atom(const Expr& expr) {
  if (expr.offset() != 0 || expr.terms().size() != 1) return nullptr;
  const Term& term = expr.terms()[0];
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors[0].get() : nullptr;
}

bool is_size(const Expr& expr) {
  for (const Term& term : expr.terms()) {
    for (const AtomPtr& factor : term.factors) {
      if (!factor->is_size) return false;
    }
  }
  return true;
}

int64_t floor_quotient(int64_t a, int64_t b) { return b <= 0 ? 0 : a / b - (a % b < 0 ? 1 : 0); }

Expr Expr::from_terms(int64_t constant, std::vector<Term> terms) {
  for (Term& term : terms) std::sort(term.factors.begin(), term.factors.end(), atom_less);
  std::sort(terms.begin(), terms.end(),
            [](const Term& x, const Term& y) { return std::is_lt(compare_factors(x.factors, y.factors)); });
  std::vector<Term> merged;
  for (Term& term : terms) {
    if (term.factors.empty()) {
      constant = wrapping_add(constant, term.coefficient);
    } else if (!merged.empty() && std::is_eq(compare_factors(merged.back().factors, term.factors))) {
      merged.back().coefficient = wrapping_add(merged.back().coefficient, term.coefficient);
    } else {
      merged.push_back(std::move(term));
    }
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  Expr result(constant);
  if (!merged.empty()) result.terms_ = std::make_shared<const std::vector<Term>>(std::move(merged));
  return result;
}

Expr Expr::of(AtomPtr atom) { return from_terms(0, {{1, {std::move(atom)}}}); }

Expr Expr::symbol(int id, int64_t min, int64_t max) { return of(make_atom(Atom::Kind::Symbol, id, 0, 0, {min, max})); }

static Expr position(Atom::Kind kind, int id, const Expr& extent) {
  const int64_t most = extent.range().max;
  return Expr::of(make_atom(kind, id, extent, 0, {0, most == kUnbounded ? most : std::max<int64_t>(most - 1, 0)}));
}

Expr Expr::axis(int id, const Expr& extent) { return extent == 1 ? Expr(0) : position(Atom::Kind::Axis, id, extent); }

Expr Expr::value(int id, const Expr& extent) { return position(Atom::Kind::Value, id, extent); }

int64_t Expr::constant() const {
  if (terms_) fail(ErrorKind::Unsupported, "a fixed size is needed here, but it is the dynamic {}", to_string(*this));
  return constant_;
}

Range Expr::range() const {
  Range sum{saturate(constant_), saturate(constant_)};
  for (const Term& term : terms()) {
    Range product{saturate(term.coefficient), saturate(term.coefficient)};
    for (const AtomPtr& factor : term.factors) product = product * factor->range;
    sum = sum + product;
  }
  return sum;
}

Expr operator+(const Expr& a, const Expr& b) {
  const int64_t constant = wrapping_add(a.constant_, b.constant_);
  if (!a.terms_ || !b.terms_) {
    Expr sum = a.terms_ ? a : b;
    sum.constant_ = constant;
    return sum;
  }
  std::vector<Term> terms = *a.terms_;
  terms.insert(terms.end(), b.terms_->begin(), b.terms_->end());
  return Expr::from_terms(constant, std::move(terms));
}

Expr operator*(const Expr& a, const Expr& b) {
  const int64_t constant = wrapping_mul(a.constant_, b.constant_);
  if (!a.terms_ && !b.terms_) return constant;
  if (a == 1) return b;
  if (b == 1) return a;
  std::vector<Term> terms;
  for (const Term& x : a.terms()) {
    if (b.constant_ != 0) terms.push_back({wrapping_mul(x.coefficient, b.constant_), x.factors});
    for (const Term& y : b.terms()) {
      Term& product = terms.emplace_back(Term{wrapping_mul(x.coefficient, y.coefficient), x.factors});
      product.factors.insert(product.factors.end(), y.factors.begin(), y.factors.end());
    }
  }
  if (a.constant_ != 0) {
    for (const Term& y : b.terms()) terms.push_back({wrapping_mul(y.coefficient, a.constant_), y.factors});
  }
  return Expr::from_terms(constant, std::move(terms));
}

std::strong_ordering compare(const Expr& a, const Expr& b) {
  if (a.constant_ != b.constant_ || a.terms_ == b.terms_) return a.constant_ <=> b.constant_;
  const auto x = a.terms(), y = b.terms();
  return std::lexicographical_compare_three_way(x.begin(), x.end(), y.begin(), y.end(), [](auto& s, auto& t) {
    return s.coefficient != t.coefficient ? s.coefficient <=> t.coefficient : compare_factors(s.factors, t.factors);
  });
}

Division divide(const Expr& a, const Expr& b) {
  if (b == 0) return {0, a};
  if (b.is_constant()) {
    const int64_t divisor = b.offset(), whole = floor_quotient(a.offset(), divisor);
    std::vector<Term> quotient, remainder;
    for (const Term& term : a.terms()) {
      if (term.coefficient % divisor == 0) {
        quotient.push_back({term.coefficient / divisor, term.factors});
      } else {
        remainder.push_back(term);
      }
    }
    return {Expr::from_terms(whole, std::move(quotient)),
            Expr::from_terms(a.offset() - whole * divisor, std::move(remainder))};
  }
  Division result{0, a};
  for (;;) {
    std::optional<Term> step;
    const auto terms = result.remainder.terms();
    for (auto term = terms.rbegin(); term != terms.rend() && !step; ++term) step = divide_term(*term, b.terms().back());
    if (!step) return result;
    const Expr part = Expr::from_terms(0, {*step});
    result = {result.quotient + part, result.remainder - part * b};
  }
}

std::vector<std::pair<AtomPtr, Expr>> cofactors(const Expr& expr) {
  std::vector<std::pair<AtomPtr, Expr>> found;
  for (const Term& term : expr.terms()) {
    Term sizes{term.coefficient, {}};
    Factors others;
    for (const AtomPtr& factor : term.factors) (factor->is_size ? sizes.factors : others).push_back(factor);
    if (others.size() != 1) continue;
    auto entry = std::find_if(found.begin(), found.end(),
                              [&](const auto& known) { return std::is_eq(compare_atoms(known.first, others[0])); });
    if (entry == found.end()) entry = found.emplace(found.end(), others[0], 0);
    entry->second = entry->second + Expr::from_terms(0, {std::move(sizes)});
  }
  return found;
}

}  // namespace cupola
