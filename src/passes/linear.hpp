// What the passes on MatMul and Conv share.
#pragma once

#include <map>

#include "passes/match.hpp"
#include "passes/target.hpp"

namespace cupola {

// A float Conv, NormMatMul, or MatMul of one batch, whose weight is a Constant. The last axis of its result has its
// columns.
bool has_constant_weight(NodeRef x);

// How often each constant's bytes are read.
std::map<const std::byte*, int> constant_uses(const Graph& graph);

// Of a float tensor's elements. NaN counts as the largest.
double largest_magnitude(const Tensor& tensor);
// The same for each of the consecutive runs of this length. The last may be shorter.
std::vector<double> largest_magnitudes(const Tensor& tensor, int64_t run);

// Matrix units may use TF32 for F32, and convolutions and matmuls each have their own permission for that.
bool can_become_matmul(NodeRef conv, const Target& target);

// The same result as a view of a MatMul, where `x` is a Conv that only mixes channels. Otherwise Value{}.
Value conv_as_matmul(Value x, const Target& target);

}  // namespace cupola
