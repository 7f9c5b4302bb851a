// What the passes on MatMul and Conv share.
#pragma once

#include "passes/match.hpp"
#include "passes/target.hpp"

namespace cupola {

// A float Conv, or MatMul of one batch, whose weight is a Constant. The last axis of its result has its columns.
bool has_constant_weight(NodeRef x);

// The same result as a view of a MatMul, where `x` is a Conv that only mixes channels. Otherwise Value{}.
Value conv_as_matmul(Value x, const Target& target);

}  // namespace cupola
