// Text for a person at a terminal.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace cupola {

// A model's names may hold control characters, which a terminal would obey. Line ends are kept.
std::string printable(std::string_view text);
std::string bytes_text(uint64_t bytes);  // "44.6 MiB"
// A line for each row, whatever its cells hold. The first `numbers` columns are aligned to the right.
std::string table_text(const std::vector<std::vector<std::string>>& rows, size_t numbers = 0);

}  // namespace cupola
