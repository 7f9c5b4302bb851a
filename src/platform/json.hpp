// JSON that comes from a file or a caller.
#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace cupola {

// Copying, comparing and printing a value all recurse, so deeper nesting could overflow the stack.
constexpr int kDeepestJson = 1000;
constexpr size_t kLargestJson = size_t{1} << 30;

// Throws the library's exception where the text is malformed or is past these limits.
nlohmann::json parse_json(std::string_view text);

}  // namespace cupola
