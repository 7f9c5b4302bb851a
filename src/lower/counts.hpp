// Sizes that depend on the contents of a tensor. The engine stops to read each one back, and then goes on.
#pragma once

#include <vector>

#include "ir/builder.hpp"

namespace cupola::lowering {

// The sum of an integer or Bool tensor, as a size. A negative element is an error at run time.
Expr total_of(Value x);
// For each axis of `mask`, the I64 positions of its elements that are not zero, in row-major order.
std::vector<Value> true_positions(Value mask);

}  // namespace cupola::lowering
