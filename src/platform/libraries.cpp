#include "platform/libraries.hpp"

#include <algorithm>

#include "platform/system.hpp"

namespace cupola {
namespace {

namespace fs = std::filesystem;

// Pads each number in a name, so that "v9.10" sorts after "v9.9".
std::string version_key(const fs::path& path) {
  constexpr size_t kWidth = 8;
  std::string key;
  size_t digits = 0;
  for (const char c : to_utf8(path.filename()) + '/') {
    const bool is_digit = c >= '0' && c <= '9';
    if (!is_digit && digits > 0 && digits < kWidth) key.insert(key.size() - digits, kWidth - digits, '0');
    digits = is_digit ? digits + 1 : 0;
    key += c;
  }
  return key;
}

std::optional<SharedLibrary> find_loaded(const LibrarySpec& spec) {
  for (const std::string& file : spec.files) {
    if (auto library = SharedLibrary::already_loaded(file)) return library;
  }
  return std::nullopt;
}

Folders files_in(const LibrarySpec& spec, const Folders& folders) {
  Folders files;
  for (const fs::path& folder : folders) {
    for (const std::string& file : spec.files) {
      std::error_code error;
      if (fs::is_regular_file(folder / file, error)) files.push_back(fs::absolute(folder / file, error));
    }
  }
  return files;
}

}  // namespace

void add_matches(const fs::path& base, std::string_view pattern, Folders& folders) {
  std::error_code error;
  if (!fs::is_directory(base, error)) return;
  if (pattern.empty()) {
    if (std::ranges::find(folders, base) == folders.end()) folders.push_back(base);
    return;
  }
  std::string_view part = pattern.substr(0, pattern.find('/'));
  const std::string_view rest = pattern.substr(std::min(pattern.size(), part.size() + 1));
  if (!part.ends_with('*')) return add_matches(base / part, rest, folders);
  part.remove_suffix(1);
  Folders matches;
  for (fs::directory_iterator it(base, error), end; !error && it != end; it.increment(error)) {
    if (to_utf8(it->path().filename()).starts_with(part)) matches.push_back(it->path());
  }
  std::ranges::sort(matches, std::greater(), version_key);
  for (const fs::path& match : matches) add_matches(match, rest, folders);
}

std::optional<fs::path> locate_library(const LibrarySpec& spec, const Folders& folders) {
  if (const auto loaded = find_loaded(spec)) return loaded->path();
  const Folders files = files_in(spec, folders);
  return files.empty() ? std::nullopt : std::optional(files.front());
}

SharedLibrary open_library(const LibrarySpec& spec, const Folders& folders) {
  if (const auto loaded = find_loaded(spec)) return *loaded;
  Folders candidates = files_in(spec, folders);
  candidates.insert(candidates.end(), spec.files.begin(), spec.files.end());
  std::string attempts;
  for (const auto& [file, why] : spec.unsuitable) {
    for (const fs::path& found : files_in({.files = {file}}, folders)) {
      attempts += fmt::format("\n  Passed over {}: {}.", to_utf8(found), why);
    }
  }
  for (const fs::path& candidate : candidates) {
    std::string reason;
    if (const auto library = SharedLibrary::open(candidate, &reason)) return *library;
    attempts += fmt::format("\n  Tried {}: {}", to_utf8(candidate), reason);
  }
  for (const fs::path& folder : folders) attempts += "\n  Looked in " + to_utf8(folder);
  fail(ErrorKind::Unavailable, "{} could not be opened. {}{}", spec.title, spec.remedy, attempts);
}

void* require_function(const SharedLibrary& library, const char* name) {
  void* address = library.symbol(name);
  if (address == nullptr) {
    fail(ErrorKind::Unavailable, "{} has no function {}. Install a newer version.", to_utf8(library.path()), name);
  }
  return address;
}

Finding make_finding(std::string name, bool required, const std::function<void(Finding&)>& examine) {
  Finding finding{.name = std::move(name), .required = required};
  try {
    examine(finding);
    finding.usable = true;
  } catch (const std::exception& error) {
    finding.problem = error.what();
  }
  return finding;
}

Finding library_finding(std::string name, bool required, const std::function<LibraryInfo()>& open) {
  return make_finding(std::move(name), required, [&](Finding& finding) {
    const LibraryInfo info = open();
    finding.version = info.version;
    finding.path = info.path;
  });
}

}  // namespace cupola
