// The members of a ZIP file, read in place.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "platform/files.hpp"

namespace cupola::aten {

// Every member, by its path, with its checksum verified. Stored members alias the mapped file.
std::map<std::string, MappedFile> read_zip(const std::filesystem::path& path);

}  // namespace cupola::aten
