// Finds and opens NVIDIA's libraries, wherever they were installed.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ir/error.hpp"
#include "platform/shared_library.hpp"

namespace cupola::cuda {

using Folders = std::vector<std::filesystem::path>;

struct LibrarySpec {
  std::string title;
  std::vector<std::string> files;  // the best first
  std::string remedy;
  // The files of other releases, each with why it is passed over. A miss names those that are there.
  std::vector<std::pair<std::string, std::string>> unsuitable;
};

LibrarySpec driver_spec();
// Of that major version of CUDA, or else of any that the driver can run.
LibrarySpec nvrtc_spec(std::optional<int> cuda_major = {});
LibrarySpec cublaslt_spec(std::optional<int> cuda_major = {});
LibrarySpec cudnn_spec();
// Parts that a library loads by name when it first needs them.
LibrarySpec nvrtc_builtins_spec(int major, int minor);
LibrarySpec cudnn_graph_spec();

// The folders that exist below `root` and may hold libraries. It may be a toolkit, an unpacked archive, a system or
// conda prefix, a Python environment or its site-packages.
Folders library_folders(const std::filesystem::path& root);
// Where installers put them below `top`: the root of the file system, or Program Files.
Folders system_folders(const std::filesystem::path& top);
// Where to look on this machine, the user's own choices first.
Folders search_folders();

// The file that open_library would try first, unless only the system's search finds one. Nothing is loaded.
std::optional<std::filesystem::path> locate_library(const LibrarySpec& spec, const Folders& folders);
// A copy that the process has loaded, then one in `folders`, then the system's. Throws Unavailable, with where it
// looked.
SharedLibrary open_library(const LibrarySpec& spec, const Folders& folders);
// Opens a part of `library`, from beside it if it is there.
void open_companion(const SharedLibrary& library, const LibrarySpec& spec);
// Throws Unavailable where the library has no such function.
void* require_function(const SharedLibrary& library, const char* name);

// For lists of a library's functions: the first declares the members of a struct, the second fills `api` from
// `library`.
#define CUPOLA_DECLARE_FUNCTION(name) decltype(&::name) name = nullptr;
#define CUPOLA_FIND_FUNCTION(name) api.name = reinterpret_cast<decltype(api.name)>(require_function(library, #name));

struct LibraryInfo {
  std::string version;
  std::string path;
};

// "9.14.1", from 91401.
inline std::string dotted_version(size_t version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

// "12.4", from 12040.
inline std::string cuda_version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

// A library's functions, or why it did not open. It is tried once.
template <class Api>
class Opened {
 public:
  explicit Opened(Api (*open)()) {
    try {
      api_ = open();
    } catch (const Error& error) {
      problem_ = error.what();
    }
  }
  const Api* find() const { return api_ ? &*api_ : nullptr; }
  const Api& get() const {
    if (!api_) throw Error(ErrorKind::Unavailable, problem_);
    return *api_;
  }

 private:
  std::optional<Api> api_;
  std::string problem_;
};

}  // namespace cupola::cuda
