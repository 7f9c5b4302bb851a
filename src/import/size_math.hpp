// Python's arithmetic on sizes. Guards and the graph's own size operators both come down to it.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "ir/graph.hpp"

namespace cupola::aten {

// A condition is an Expr that is 1 where it holds and 0 elsewhere.
Expr is_at_most(const Expr& a, const Expr& b);
Expr is_equal(const Expr& a, const Expr& b);

// Drops a condition that always holds or is there already. Throws InvalidArgument for one that never does.
void add_guard(std::vector<Guard>& guards, const Expr& condition, const std::string& text);

// An int, bool or float that follows from sizes, held exactly.
struct Ratio {
  Expr numerator;
  Expr denominator = 1;  // positive
  // Python holds a rounded quotient here. Its floor and its order are still exact, but further arithmetic is not.
  bool rounded = false;
};

// Only for floats with a short binary fraction, whose products with sizes Python computes exactly.
std::optional<Ratio> ratio_of(double value);

// `name` is as in Python's operator and math modules: "floordiv", "le", "ceil"; also "min", "max", "not" and "ite".
// Gives nothing where the result cannot be held exactly.
std::optional<Ratio> apply_size_operator(std::string_view name, std::span<const Ratio> operands);

}  // namespace cupola::aten
