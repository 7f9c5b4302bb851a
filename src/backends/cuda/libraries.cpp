#include "backends/cuda/libraries.hpp"

#include <array>
#include <sstream>

#include "backends/cuda/driver.hpp"
#include "platform/system.hpp"

namespace cupola::cuda {
namespace {

namespace fs = std::filesystem;

constexpr bool kWindows = fs::path::preferred_separator == '\\';
constexpr std::array kCudaMajors = {13, 12};

// "libcudnn.so.9" or "cudnn64_9.dll".
std::string file_name(std::string_view stem, std::string_view unix_version, std::string_view windows_version) {
  return kWindows ? fmt::format("{}64_{}.dll", stem, windows_version) : fmt::format("lib{}.so.{}", stem, unix_version);
}

bool driver_runs(int cuda_major) {
  const Driver* api = find_driver();
  return api == nullptr || api->version / 1000 >= cuda_major;
}

void add_library_folders(const fs::path& root, Folders& folders) {
  for (const char* pattern : {"lib64", "lib", "targets/*/lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu", "bin",
                              "bin/x64", "lib/x64", "Library/bin", "Library/bin/x64"}) {
    add_matches(root, pattern, folders);
  }
  // On Windows cuDNN has a folder for each CUDA, and its files have the same names in all of them.
  for (const int major : kCudaMajors) {
    if (!driver_runs(major)) continue;
    for (const char* below : {"", "/x64"}) add_matches(root, fmt::format("bin/{}.*{}", major, below), folders);
  }
  Folders sites;
  for (const char* pattern : {"", "lib/python*/site-packages", "lib/python*/dist-packages", "Lib/site-packages"}) {
    add_matches(root, pattern, sites);
  }
  for (const fs::path& site : sites) {
    for (const char* pattern : {"nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64", "torch/lib", "tensorrt_libs"}) {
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

LibrarySpec toolkit_spec(std::string title, std::string_view stem, std::string_view windows_suffix,
                         std::string_view package, std::optional<int> only_major = {}) {
  const auto file = [&](int major) {
    return file_name(stem, std::to_string(major), fmt::format("{}{}", major, windows_suffix));
  };
  LibrarySpec spec{
      std::move(title),
      {},
      fmt::format("Run `pip install {0}` (for CUDA 12, {0}-cu12), or set CUDA_ROOT to a toolkit.", package)};
  for (const int major : kCudaMajors) {
    if (only_major.value_or(major) != major) {
      spec.unsuitable.emplace_back(file(major), fmt::format("it is for CUDA {}, not {}", major, *only_major));
    } else if (driver_runs(major)) {
      spec.files.push_back(file(major));
    } else {
      spec.unsuitable.emplace_back(
          file(major), fmt::format("it is for CUDA {}, and the driver for CUDA {}. Install driver 580 or newer", major,
                                   cuda_version_text(driver().version)));
    }
  }
  // NVRTC 11 kept the name that it had in 11.2.
  for (std::string old : {file(11), file_name(stem, "11.2", "112_0")}) {
    spec.unsuitable.emplace_back(std::move(old), "it is for CUDA 11, and Cupola needs 12 or 13");
  }
  return spec;
}

}  // namespace

LibrarySpec driver_spec() {
  return {"The NVIDIA driver",
          {kWindows ? "nvcuda.dll" : "libcuda.so.1"},
          "Install the driver, version 525 or newer. A container must be started with access to the GPU."};
}

LibrarySpec nvrtc_spec(std::optional<int> cuda_major) {
  return toolkit_spec("NVRTC", "nvrtc", "0_0", "nvidia-cuda-nvrtc", cuda_major);
}

LibrarySpec cublaslt_spec(std::optional<int> cuda_major) {
  return toolkit_spec("cuBLASLt", "cublasLt", "", "nvidia-cublas", cuda_major);
}

LibrarySpec cudnn_spec() {
  return {"cuDNN",
          {file_name("cudnn", "9", "9")},
          "Run `pip install nvidia-cudnn-cu13` (for CUDA 12, nvidia-cudnn-cu12), or set CUDNN_ROOT to cuDNN 9.",
          {{file_name("cudnn", "8", "8"), "it is cuDNN 8, and Cupola needs 9"}}};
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

Folders system_folders(const fs::path& top) {
  Folders roots, folders;
  for (const char* pattern :
       {"NVIDIA GPU Computing Toolkit/CUDA/v*", "NVIDIA/CUDNN/v*", "usr/local/cuda", "usr/local/cuda-*", "opt/cuda",
        "usr/local/TensorRT-*", "opt/TensorRT-*", "TensorRT-*", "usr/local", "usr"}) {
    add_matches(top, pattern, roots);
  }
  for (const fs::path& root : roots) add_library_folders(root, folders);
  return folders;
}

Folders search_folders() {
  Folders folders;
  add_roots_named_by({"TENSORRT_ROOT", "CUDNN_ROOT", "CUDA_ROOT"}, folders);
  // The CUDA runtime that PyTorch loaded shows where its other libraries are.
  if (const auto runtime = locate_library(toolkit_spec("", "cudart", "", ""), {})) add_neighbours(*runtime, folders);
  add_neighbours(own_binary_path(), folders);
  std::istringstream system_path(environment_variable(kWindows ? "PATH" : "LD_LIBRARY_PATH").value_or(""));
  for (std::string folder; std::getline(system_path, folder, kWindows ? ';' : ':');) {
    add_matches(path_from_utf8(folder), "", folders);
  }
  add_roots_named_by({"VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"}, folders);
  const std::string top = kWindows ? environment_variable("ProgramFiles").value_or("C:/Program Files") : "/";
  for (const fs::path& folder : system_folders(path_from_utf8(top))) add_matches(folder, "", folders);
  return folders;
}

SharedLibrary open_companion(const SharedLibrary& library, const LibrarySpec& spec) {
  Folders folders = search_folders();
  folders.insert(folders.begin(), library.path().parent_path());
  return open_library(spec, folders);
}

}  // namespace cupola::cuda
