// Files, the same on every operating system. Failures throw an Error that names the path.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <memory>

namespace cupola {

// A whole file, read-only. Aliasing copies of `data` keep the mapping alive.
struct MappedFile {
  std::shared_ptr<std::byte> data;
  size_t size = 0;
};
MappedFile map_file(const std::filesystem::path& path);

// Writes beside `path` and renames, so a failure leaves the old file whole.
void write_atomically(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write);

}  // namespace cupola
