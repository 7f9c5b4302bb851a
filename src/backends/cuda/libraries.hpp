// Finds and opens NVIDIA's libraries, wherever they were installed.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "platform/libraries.hpp"

namespace cupola::cuda {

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

// Opens a part of `library`, from beside it if it is there.
SharedLibrary open_companion(const SharedLibrary& library, const LibrarySpec& spec);

// "9.14.1", from 91401.
inline std::string dotted_version(size_t version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

// "12.4", from 12040.
inline std::string cuda_version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

}  // namespace cupola::cuda
