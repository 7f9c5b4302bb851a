// Python's numbers in a graph: constants, sizes, and what item() takes out of a tensor.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "import/size_math.hpp"
#include "ir/builder.hpp"

namespace cupola::lowering {

// A Python bool, int or float. At least one of its three forms is set.
struct Number {
  DType dtype;  // Bool, I64 or F64
  std::optional<Scalar> constant;
  std::optional<aten::Ratio> exact;  // in terms of sizes
  Value computed;                    // 0-d

  static Number of(const Expr& value, DType dtype = DType::I64);
  static Number of(double value);

  // As a 0-d tensor. A constant float keeps its compute type's precision.
  Value to_value(Builder& builder, DType target) const;
  Expr to_size() const;
};

// Applies a Python operator, named as for aten::apply_size_operator. A result that is neither constant nor exact is
// computed in the graph, so without a builder it throws Unsupported.
Number combine(std::string_view name, const std::vector<Number>& operands, Builder* builder = nullptr);

}  // namespace cupola::lowering
