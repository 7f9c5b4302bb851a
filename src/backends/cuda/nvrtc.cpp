#include "backends/cuda/nvrtc.hpp"

#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "backends/cuda/kernel_files.hpp"
#include "ir/error.hpp"
#include "platform/log.hpp"
#include "platform/system.hpp"

namespace cupola::cuda {
namespace {

#define CUPOLA_NVRTC_FUNCTIONS(X) \
  X(nvrtcVersion)                 \
  X(nvrtcGetErrorString)          \
  X(nvrtcGetNumSupportedArchs)    \
  X(nvrtcGetSupportedArchs)       \
  X(nvrtcCreateProgram)           \
  X(nvrtcDestroyProgram)          \
  X(nvrtcCompileProgram)          \
  X(nvrtcGetProgramLogSize)       \
  X(nvrtcGetProgramLog)           \
  X(nvrtcGetCUBINSize)            \
  X(nvrtcGetCUBIN)                \
  X(nvrtcGetPTXSize)              \
  X(nvrtcGetPTX)

struct Nvrtc {
  CUPOLA_NVRTC_FUNCTIONS(CUPOLA_DECLARE_FUNCTION)
  LibraryInfo info;
  std::vector<int> archs;  // ascending
  std::pair<int, int> version;

  void check(nvrtcResult status, std::string_view what) const {
    if (status != NVRTC_SUCCESS) fail(ErrorKind::Device, "{} failed: {}", what, nvrtcGetErrorString(status));
  }
};

Nvrtc open_nvrtc() {
  const SharedLibrary library = open_library(nvrtc_spec(), search_folders());
  Nvrtc api;
  CUPOLA_NVRTC_FUNCTIONS(CUPOLA_FIND_FUNCTION)
  int major = 0;
  int minor = 0;
  api.check(api.nvrtcVersion(&major, &minor), "nvrtcVersion");
  api.info = {fmt::format("{}.{}", major, minor), to_utf8(library.path())};
  api.version = {major, minor};
  // NVRTC asks the system for this by name, which fails outside the system's folders unless it is loaded already.
  open_companion(library, nvrtc_builtins_spec(major, minor));

  int count = 0;
  api.check(api.nvrtcGetNumSupportedArchs(&count), "nvrtcGetNumSupportedArchs");
  api.archs.resize(count);
  api.check(api.nvrtcGetSupportedArchs(api.archs.data()), "nvrtcGetSupportedArchs");
  return api;
}

const Nvrtc& nvrtc() {
  static const auto& opened = *new Opened<Nvrtc>(open_nvrtc);
  return opened.get();
}

// One of the three texts that a program gives, each through a pair of calls.
std::string read(nvrtcProgram program, decltype(&nvrtcGetPTXSize) get_size, decltype(&nvrtcGetPTX) get,
                 std::string_view what) {
  size_t size = 0;
  nvrtc().check(get_size(program, &size), what);
  std::string bytes(size, '\0');
  nvrtc().check(get(program, bytes.data()), what);
  return bytes;
}

}  // namespace

const LibraryInfo& nvrtc_info() { return nvrtc().info; }

std::string run_nvrtc(const std::string& source, const std::string& entry, int arch) {
  const Nvrtc& api = nvrtc();
  const auto newer = std::ranges::upper_bound(api.archs, arch);
  if (newer == api.archs.begin()) {
    fail(ErrorKind::Unavailable, "NVRTC {} cannot compile for a GPU as old as sm_{}.", api.info.version, arch);
  }
  const int nearest = *std::prev(newer);
  const bool native = nearest == arch;
  const std::string target = native ? fmt::format("--gpu-architecture=sm_{}{}", arch, arch == 90 ? "a" : "")
                                    : fmt::format("--gpu-architecture=compute_{}", nearest);
  std::vector<const char*> options = {target.c_str(), "--std=c++20", "--device-as-default-execution-space",
                                      "--diag-suppress=177"};
  // Its own cache would only repeat ours.
  if (api.version >= std::pair(12, 9)) options.push_back("--no-cache");
  // Threads take turns at its parser, which then has fewer built-in declarations to read.
  if (api.version >= std::pair(12, 4)) options.push_back("--minimal");

  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const KernelFile& file : kernel_files()) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  nvrtcProgram program = nullptr;
  api.check(api.nvrtcCreateProgram(&program, source.c_str(), (entry + ".cu").c_str(), static_cast<int>(names.size()),
                                   texts.data(), names.data()),
            "nvrtcCreateProgram");
  const std::unique_ptr<nvrtcProgram, decltype(api.nvrtcDestroyProgram)> owner(&program, api.nvrtcDestroyProgram);

  const nvrtcResult status = api.nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
  std::string messages = read(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog, "nvrtcGetProgramLog");
  std::erase(messages, '\0');
  if (status != NVRTC_SUCCESS) {
    fail(ErrorKind::Internal, "NVRTC {} could not compile {} for sm_{} ({}):\n{}", api.info.version, entry, arch,
         api.nvrtcGetErrorString(status), messages);
  }
  if (!messages.empty()) log(LogLevel::Debug, fmt::format("NVRTC, on {}:\n{}", entry, messages));
  return native ? read(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN, "nvrtcGetCUBIN")
                : read(program, api.nvrtcGetPTXSize, api.nvrtcGetPTX, "nvrtcGetPTX");
}

}  // namespace cupola::cuda
