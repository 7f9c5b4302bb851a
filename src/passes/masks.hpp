// What can be known of an attention mask before any call.
#pragma once

#include "passes/match.hpp"

namespace cupola {

// A score that is this far below the others gets a weight of exactly 0.
constexpr double kHidingScore = -1e4;

enum class MaskKind : uint8_t { Unknown, HidesNothing, Causal };

// `mask` is [B, H, Sq, Sk]: either Bool, where true attends, or added to the scores.
MaskKind classify_mask(NodeRef mask);

}  // namespace cupola
