#include "backends/cuda/nvrtc.hpp"

#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <vector>

#include "backends/cuda/kernel_files.hpp"
#include "backends/cuda/memo.hpp"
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
  SharedLibrary library;
  CUPOLA_NVRTC_FUNCTIONS(CUPOLA_DECLARE_FUNCTION)
  LibraryInfo info;
  std::vector<int> archs;  // ascending
  std::pair<int, int> version;

  void check(nvrtcResult status, std::string_view what) const {
    if (status != NVRTC_SUCCESS) fail(ErrorKind::Device, "{} failed: {}", what, nvrtcGetErrorString(status));
  }

  // One of the three texts that a program gives, each through a pair of calls.
  std::string read(nvrtcProgram program, decltype(&::nvrtcGetPTXSize) get_size, decltype(&::nvrtcGetPTX) get,
                   std::string_view what) const {
    size_t size = 0;
    check(get_size(program, &size), what);
    std::string bytes(size, '\0');
    check(get(program, bytes.data()), what);
    return bytes;
  }
};

Nvrtc nvrtc_in(const SharedLibrary& library) {
  Nvrtc api{library};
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
  static const auto& opened = *new Opened<Nvrtc>([] { return nvrtc_in(open_library(nvrtc_spec(), search_folders())); });
  return opened.get();
}

// One thread's use of NVRTC. Its parser holds one lock for about a tenth of each compile, so when many threads compile,
// they are spread over copies of the library.
class Seat {
 public:
  Seat() {
    const std::scoped_lock lock(mutex_);
    // The first copy that has room, or else the least crowded.
    const auto crowding = [](int threads) { return std::max(threads + 1, kThreadsPerCopy); };
    copy_ = std::ranges::min_element(threads_, {}, crowding) - threads_.begin();
    ++threads_[copy_];
  }
  ~Seat() {
    const std::scoped_lock lock(mutex_);
    --threads_[copy_];
  }
  Seat(const Seat&) = delete;
  Seat& operator=(const Seat&) = delete;

  const Nvrtc& api() const {
    static auto& copies = *new Memo<size_t, Nvrtc>;
    if (copy_ == 0) return nvrtc();
    return *copies.get(copy_, [] { return nvrtc_in(nvrtc().library.separate_copy().value_or(nvrtc().library)); });
  }

 private:
  static constexpr int kThreadsPerCopy = 8, kMostCopies = 4;
  static inline std::mutex mutex_;
  static inline std::array<int, kMostCopies> threads_{};
  size_t copy_;
};

}  // namespace

const LibraryInfo& nvrtc_info() { return nvrtc().info; }

std::string run_nvrtc(const std::string& source, const std::string& entry, int arch) {
  const Seat seat;
  const Nvrtc& api = seat.api();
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
  // Its parser then has fewer built-in declarations to read.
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
  std::string messages = api.read(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog, "nvrtcGetProgramLog");
  std::erase(messages, '\0');
  if (status != NVRTC_SUCCESS) {
    fail(ErrorKind::Internal, "NVRTC {} could not compile {} for sm_{} ({}):\n{}", api.info.version, entry, arch,
         api.nvrtcGetErrorString(status), messages);
  }
  if (!messages.empty()) log(LogLevel::Debug, fmt::format("NVRTC, on {}:\n{}", entry, messages));
  return native ? api.read(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN, "nvrtcGetCUBIN")
                : api.read(program, api.nvrtcGetPTXSize, api.nvrtcGetPTX, "nvrtcGetPTX");
}

}  // namespace cupola::cuda
