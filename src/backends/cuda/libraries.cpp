#include "backends/cuda/libraries.hpp"

#include <algorithm>
#include <sstream>

#include "backends/cuda/driver.hpp"
#include "platform/system.hpp"

namespace cupola::cuda {
namespace {

namespace fs = std::filesystem;

constexpr bool kWindows = fs::path::preferred_separator == '\\';

// "libcudnn.so.9" or "cudnn64_9.dll".
std::string file_name(std::string_view stem, std::string_view unix_version, std::string_view windows_version) {
  return kWindows ? fmt::format("{}64_{}.dll", stem, windows_version) : fmt::format("lib{}.so.{}", stem, unix_version);
}

std::vector<std::string> cuda_majors() {
  const Driver* api = find_driver();
  if (api != nullptr && api->version < 13000) return {"12"};
  return {"13", "12"};
}

// Adds the folders below `base` that fit `pattern`, in which a part that ends in * matches any name that starts so.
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
  std::ranges::sort(matches, std::greater());  // names hold versions, so this puts the newest first
  for (const fs::path& match : matches) add_matches(match, rest, folders);
}

void add_library_folders(const fs::path& root, Folders& folders) {
  for (const char* pattern : {"lib64", "lib", "targets/*/lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu", "bin",
                              "bin/x64", "bin/1*", "bin/1*/x64", "lib/x64", "Library/bin", "Library/bin/x64"}) {
    add_matches(root, pattern, folders);
  }
  Folders sites;
  for (const char* pattern : {"", "lib/python*/site-packages", "lib/python*/dist-packages", "Lib/site-packages"}) {
    add_matches(root, pattern, sites);
  }
  for (const fs::path& site : sites) {
    for (const char* pattern : {"nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64", "torch/lib"}) {
      add_matches(site, pattern, folders);
    }
  }
}

void add_roots_named_by(std::initializer_list<const char*> variables, Folders& folders) {
  for (const char* variable : variables) {
    if (const auto root = environment_variable(variable)) {
      add_matches(path_from_utf8(*root), "", folders);
      add_library_folders(path_from_utf8(*root), folders);
    }
  }
}

// A library that pip installed has the others in folders beside its own.
void add_neighbours(const fs::path& library, Folders& folders) {
  add_matches(library.parent_path(), "", folders);
  for (fs::path above = library.parent_path(); above.has_relative_path(); above = above.parent_path()) {
    if (above.filename() == "site-packages" || above.filename() == "dist-packages") add_library_folders(above, folders);
  }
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

LibrarySpec toolkit_spec(std::string title, std::string_view stem, std::string_view windows_suffix,
                         std::string_view package) {
  LibrarySpec spec{
      std::move(title),
      {},
      fmt::format("Run `pip install {0}` (for CUDA 12, {0}-cu12), or set CUDA_ROOT to a toolkit.", package)};
  for (const std::string& major : cuda_majors()) {
    spec.files.push_back(file_name(stem, major, major + std::string(windows_suffix)));
  }
  return spec;
}

}  // namespace

LibrarySpec driver_spec() {
  return {"The NVIDIA driver",
          {kWindows ? "nvcuda.dll" : "libcuda.so.1"},
          "Install the driver, version 525 or newer. A container must be started with access to the GPU."};
}

LibrarySpec nvrtc_spec() { return toolkit_spec("NVRTC", "nvrtc", "0_0", "nvidia-cuda-nvrtc"); }

LibrarySpec cublaslt_spec() { return toolkit_spec("cuBLASLt", "cublasLt", "", "nvidia-cublas"); }

LibrarySpec cudnn_spec() {
  return {"cuDNN",
          {file_name("cudnn", "9", "9")},
          "Run `pip install nvidia-cudnn-cu13` (for CUDA 12, nvidia-cudnn-cu12), or set CUDNN_ROOT to cuDNN 9."};
}

LibrarySpec nvrtc_builtins_spec(int major, int minor) {
  return {"NVRTC's builtins library",
          {file_name("nvrtc-builtins", fmt::format("{}.{}", major, minor), fmt::format("{}{}", major, minor))},
          nvrtc_spec().remedy};
}

LibrarySpec cudnn_graph_spec() {
  return {"cuDNN's graph library", {file_name("cudnn_graph", "9", "9")}, cudnn_spec().remedy};
}

Folders library_folders(const fs::path& root) {
  Folders folders;
  add_library_folders(root, folders);
  return folders;
}

Folders search_folders() {
  Folders folders;
  add_roots_named_by({"CUDNN_ROOT", "CUDA_ROOT"}, folders);
  // The CUDA runtime that PyTorch loaded shows where its other libraries are.
  if (const auto runtime = find_loaded(toolkit_spec("", "cudart", "", ""))) add_neighbours(runtime->path(), folders);
  add_neighbours(own_binary_path(), folders);
  std::istringstream system_path(environment_variable(kWindows ? "PATH" : "LD_LIBRARY_PATH").value_or(""));
  for (std::string folder; std::getline(system_path, folder, kWindows ? ';' : ':');) {
    add_matches(path_from_utf8(folder), "", folders);
  }
  add_roots_named_by({"VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"}, folders);

  Folders roots;
  if (kWindows) {
    const fs::path programs = path_from_utf8(environment_variable("ProgramFiles").value_or("C:/Program Files"));
    add_matches(programs, "NVIDIA GPU Computing Toolkit/CUDA/v*", roots);
    add_matches(programs, "NVIDIA/CUDNN/v*", roots);
  } else {
    for (const char* pattern : {"usr/local/cuda", "usr/local/cuda-*", "opt/cuda", "usr/local", "usr"}) {
      add_matches("/", pattern, roots);
    }
  }
  for (const fs::path& root : roots) add_library_folders(root, folders);
  return folders;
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
  for (const fs::path& candidate : candidates) {
    std::string reason;
    if (const auto library = SharedLibrary::open(candidate, &reason)) return *library;
    attempts += fmt::format("\n  Tried {}: {}", to_utf8(candidate), reason);
  }
  for (const fs::path& folder : folders) attempts += "\n  Looked in " + to_utf8(folder);
  fail(ErrorKind::Unavailable, "{} could not be opened. {}{}", spec.title, spec.remedy, attempts);
}

void open_companion(const SharedLibrary& library, const LibrarySpec& spec) {
  Folders folders = search_folders();
  folders.insert(folders.begin(), library.path().parent_path());
  open_library(spec, folders);
}

void* require_function(const SharedLibrary& library, const char* name) {
  void* address = library.symbol(name);
  if (address == nullptr) {
    fail(ErrorKind::Unavailable, "{} has no function {}. Install a newer version.", to_utf8(library.path()), name);
  }
  return address;
}

}  // namespace cupola::cuda
