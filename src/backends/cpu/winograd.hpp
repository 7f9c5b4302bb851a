// 3 x 3 convolutions by Winograd's method, which needs 16 or 36 products where the direct one needs 36 or 144.
#pragma once

#include <optional>

#include "plan/backend.hpp"

namespace cupola::cpu {

// With the size of square that promises most, if any promises a clear gain.
std::optional<Tactic> winograd_tactic(const Group& group, Sizes hints);

}  // namespace cupola::cpu
