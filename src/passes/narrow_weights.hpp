// Turns float weights into narrow ones. The results depend on constants alone, so folding computes them.
#pragma once

#include <optional>

#include "passes/match.hpp"

namespace cupola {

// As the operands of a narrow product (ir/graph.hpp). `scales` is F32 [columns], but for Int4, where it is the
// product's third operand.
struct NarrowWeights {
  Value values, scales;
};

// The mark on a MatMul or Conv that can be narrow: its weights are constant, and their shape suits the kernels.
std::optional<QuantiseAttr> narrow_mark(NodeRef product);
// Whether a product of this shape can have weights in this format.
bool suits_format(NodeRef product, WeightFormat format);
// Whether inputs with these marks can stand side by side in one narrow product.
bool can_join(const QuantiseAttr& a, const QuantiseAttr& b);

// `weight` is the second operand of a MatMul of one batch, or of a Conv. Int4's scales get the type `activations`.
NarrowWeights narrow_weights(Value weight, WeightFormat format, DType activations);
// The Int8 weights that a Constant already stands for, where each of its columns is whole multiples of one scale.
std::optional<NarrowWeights> exact_int8_weights(Value weight);

}  // namespace cupola
