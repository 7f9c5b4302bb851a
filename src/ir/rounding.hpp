// Rounding of plain counts. For sizes that may be symbolic, see ceil_div in expr.hpp.
#pragma once

#include <cstdint>

namespace cupola {

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

}  // namespace cupola
