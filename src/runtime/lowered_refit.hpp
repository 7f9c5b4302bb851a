// What a refit does to all that was measured, with the old weights, to lower an engine's precision.
#pragma once

#include <span>

#include "runtime/engine_file.hpp"

namespace cupola {

// `after` is `before` with new weights. Throws where those would move an activation that has a calibrated range.
// Otherwise it withdraws the error that the reports state, with a warning.
void review_lowered_refit(std::span<const Blueprint> before, std::span<Blueprint> after);

}  // namespace cupola
