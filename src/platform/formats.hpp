// What the readers of files share: their limits, and naming a file that is of the wrong kind.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace cupola {

constexpr size_t kMostTensorAxes = 64;

// Whether a file may state this shape: no size is negative, and neither the count of elements nor any stride is
// above 2^50, so that arithmetic on them cannot overflow.
bool is_sane_shape(std::span<const int64_t> shape);

// What a file seems to be from its first bytes, such as "a Git LFS pointer...". Empty where they say nothing.
std::string_view kind_of_file(std::string_view bytes);

}  // namespace cupola
