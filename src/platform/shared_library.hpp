// Libraries that are opened at run time. None is ever unloaded: GPU libraries do not survive it.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace cupola {

class SharedLibrary {
 public:
  // `name` is a file name, such as "libcudnn.so.9", or a path. Nothing is loaded.
  static std::optional<SharedLibrary> already_loaded(const std::filesystem::path& name);
  // A copy that the process already holds, or else the system's search. `why_not` receives the loader's reason.
  static std::optional<SharedLibrary> open(const std::filesystem::path& name, std::string* why_not = nullptr);

  void* symbol(const char* name) const;  // null where it has none
  std::filesystem::path path() const;    // the file that was loaded
  // Where its own calls of another library's function go, which a preloaded library may have taken. Null on Windows.
  void* imported_symbol(const char* name) const;

 private:
  explicit SharedLibrary(void* handle) : handle_(handle) {}
  void* handle_;
};

// The file that holds Cupola's own code, from which neighbouring libraries can be found.
std::filesystem::path own_binary_path();

}  // namespace cupola
