// What can be known of an attention mask before any call.
#pragma once

#include "passes/match.hpp"

namespace cupola {

// Whether a score this low gets a weight of 0 beside any other that a model can mean. Scores do reach -1e4.
inline bool is_hiding(double score, DType dtype) { return score <= (dtype == DType::F16 ? -65504 : -5e8); }

enum class MaskKind : uint8_t { Unknown, HidesNothing, Causal };

// `mask` is [B, H, Sq, Sk]: either Bool, where true attends, or added to the scores.
MaskKind classify_mask(NodeRef mask);

}  // namespace cupola
