// Where a float becomes infinite.
#pragma once

#include <limits>

#include "ir/dtype.hpp"

namespace cupola {

// The least magnitude that rounds to infinity. A kernel holds a 16-bit value in F32 until it stores it, so a test for
// infinity must compare with this.
constexpr double least_overflow(DType dtype) {
  return dtype == DType::F16 ? 65520 : dtype == DType::BF16 ? 0x1.ffp127 : std::numeric_limits<double>::infinity();
}

}  // namespace cupola
