// Files, the same on every operating system. Failures throw an Error that names the path.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <memory>
#include <string_view>

#include "platform/system.hpp"

namespace cupola {

// A whole file, read-only. Aliasing copies of `data` keep the mapping alive.
struct MappedFile {
  std::shared_ptr<std::byte> data;
  size_t size = 0;

  std::string_view text() const { return {reinterpret_cast<const char*>(data.get()), size}; }
};
MappedFile map_file(const std::filesystem::path& path);
// A file that is overwritten in place changes under its mapping. Throws where that has happened to `data`.
void require_unchanged(const std::shared_ptr<std::byte>& data);

// Whether a new file must reach the disk before it takes the old one's place, and so survive a power cut.
enum class Durability { Flushed, Unflushed };

// Writes beside `path` and renames, so a failure leaves the old file whole.
void write_atomically(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write,
                      Durability durability = Durability::Flushed);

}  // namespace cupola
