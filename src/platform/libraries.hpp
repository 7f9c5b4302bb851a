// Finds and opens other makers' libraries, and says why one is missing.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ir/error.hpp"
#include "platform/shared_library.hpp"

namespace cupola {

using Folders = std::vector<std::filesystem::path>;

struct LibrarySpec {
  std::string title;
  std::vector<std::string> files;  // the best first
  std::string remedy;
  // The files of other releases, each with why it is passed over. A miss names those that are there.
  std::vector<std::pair<std::string, std::string>> unsuitable;
};

// Adds the folders below `base` that fit `pattern`, in which a part that ends in * matches any name that starts so,
// the newest version first.
void add_matches(const std::filesystem::path& base, std::string_view pattern, Folders& folders);

// The file that open_library would try first, unless only the system's search finds one. Nothing is loaded.
std::optional<std::filesystem::path> locate_library(const LibrarySpec& spec, const Folders& folders);
// A copy that the process has loaded, then one in `folders`, then the system's. Throws Unavailable, with where it
// looked.
SharedLibrary open_library(const LibrarySpec& spec, const Folders& folders);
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

// One line of `cupola doctor`: a library or a device.
struct Finding {
  std::string name;
  bool usable = false;
  bool required = false;  // the backend cannot work without it
  std::string version;    // of a device, its architecture and memory
  std::string path;
  std::string problem;  // why it is not usable, and how to mend that
};
// `examine` fills in what it can, and throws where the thing is not usable.
Finding make_finding(std::string name, bool required, const std::function<void(Finding&)>& examine);
Finding library_finding(std::string name, bool required, const std::function<LibraryInfo()>& open);

}  // namespace cupola
