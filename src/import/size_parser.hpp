// Reads the two notations for sizes in an export: sympy's, in shapes, and Python source, in guards.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/expr.hpp"

namespace cupola::aten {

struct SizeNames {
  // Symbol('s0', ...)
  std::function<Expr(const std::string& name)> symbol;
  // L['x']['mask'].size()[1] has the path {"x", "mask"} and the axis 1. An int input, L['n'], has the axis -1.
  std::function<Expr(const std::vector<std::string>& path, int axis)> input;
};

// A condition gives 1 or 0. Throws Unsupported for text that it cannot turn into an exact integer expression.
Expr parse_size(std::string_view text, const SizeNames& names);

}  // namespace cupola::aten
