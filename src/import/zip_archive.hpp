// The members of a ZIP file, read in place.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "import/aten_graph.hpp"
#include "platform/files.hpp"

namespace cupola::aten {

using Members = std::map<std::string, MappedFile>;

// The most bytes that the contents of a file may grow to, by being inflated or by being made dense.
constexpr uint64_t expansion_limit(uint64_t file_bytes) { return (uint64_t{256} << 20) + 64 * file_bytes; }

// Every member, by its path, with its checksum verified. Stored members alias the mapped file. `name` is for messages.
Members read_zip(const MappedFile& file, std::string_view name);

// The program in the members of a .pt2 file.
Program read_pt2(const Members& members, std::string_view name);

}  // namespace cupola::aten
