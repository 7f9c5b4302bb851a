// Polynomial algebra under Expr, shared by its simplifier and its bounds.
#pragma once

#include <utility>
#include <vector>

#include "ir/expr.hpp"

namespace cupola {

AtomPtr make_atom(Atom::Kind kind, int id, Expr a, Expr b, Range range);
// The atom where `expr` is exactly one.
const Atom* sole_atom(const Expr& expr);
bool is_size(const Expr& expr);

// a = quotient * b + remainder, with as many terms as possible in the quotient.
struct Division {
  Expr quotient, remainder;
};
Division divide(const Expr& a, const Expr& b);

// Each atom that is not a size, with the size that multiplies it. Products of two such atoms are left out.
std::vector<std::pair<AtomPtr, Expr>> cofactors(const Expr& expr);

// Joins digits of one number, as in x % 4 + 4 * (x / 4), which a reshape and its inverse leave behind.
Expr recombine(Expr expr);

int64_t floor_quotient(int64_t a, int64_t b);

}  // namespace cupola
