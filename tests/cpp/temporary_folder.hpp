// A folder for one test, and whole files in it.
#pragma once

#include <filesystem>
#include <fstream>
#include <random>
#include <string>

#include "platform/files.hpp"

namespace cupola::test {

// Its name has a space and letters outside ASCII, so every test that uses it checks such paths too.
class TemporaryFolder {
 public:
  TemporaryFolder()
      : path_(std::filesystem::temp_directory_path() /
              path_from_utf8("cupola t\xC3\xA9st \xE6\xA8\xA1 " + std::to_string(std::random_device()()))) {
    std::filesystem::create_directories(path_);
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

inline std::string read_text(const std::filesystem::path& path) { return std::string(map_file(path).text()); }

inline void overwrite(const std::filesystem::path& path, std::string_view text) {
  std::ofstream(path, std::ios::binary) << text;
}

}  // namespace cupola::test
