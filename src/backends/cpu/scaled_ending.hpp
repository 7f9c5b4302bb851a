// The ending of a quantised layer, in one pass over its sums.
#pragma once

#include <optional>

#include "backends/cpu/routines.hpp"

namespace cupola::cpu {

// result = clamp((sums * scale + bias) + shortcut * shortcut_scale, low, high) * factor, saturated if it is of bytes.
// Each operation rounds, as in the tile interpreter.
struct ScaledEnding {
  enum Term : uint8_t { kScale, kBias, kShortcutScale, kFactor, kTerms };

  Block result, shortcut;  // whole, with contiguous columns
  Block terms[kTerms];     // of F32: a row, or one number
  float low = 0, high = 0;
};

// `sums` starts at (row, column), and has whole vectors.
using FinishScaled = void (*)(const ScaledEnding& ending, const Block& sums, int64_t row, int64_t rows, int64_t column,
                              int64_t columns);
// The result is F32, I8 or U8, and a shortcut I8 or U8. Unless it `clamps`, it leaves out the clamp and the factor.
FinishScaled scaled_ending(DType result, std::optional<DType> shortcut, bool clamps);

}  // namespace cupola::cpu
