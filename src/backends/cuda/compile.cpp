#include "backends/cuda/compile.hpp"

#include <filesystem>
#include <map>
#include <mutex>
#include <ostream>
#include <tuple>

#include "backends/cuda/driver.hpp"
#include "backends/cuda/kernel_files.hpp"
#include "backends/cuda/memo.hpp"
#include "backends/cuda/nvrtc.hpp"
#include "ir/error.hpp"
#include "platform/cache.hpp"
#include "platform/files.hpp"
#include "platform/system.hpp"

namespace cupola::cuda {
namespace {

constexpr std::string_view kCacheSection = "kernels";
// Raise it when an option in run_nvrtc changes the code.
constexpr int kOptionsVersion = 1;

thread_local CompileRecorder* recorder = nullptr;

Memo<std::string, Binary>& binaries() {
  static auto& memo = *new Memo<std::string, Binary>;
  return memo;
}

// For people who work on kernels: CUPOLA_DUMP_KERNELS names a folder for each source and its binary.
void dump(const std::string& name, std::string_view bytes) {
  const std::optional<std::string> folder = environment_variable("CUPOLA_DUMP_KERNELS");
  if (!folder) return;
  std::filesystem::create_directories(path_from_utf8(*folder));
  write_atomically(path_from_utf8(*folder) / name, [&](std::ostream& out) { out << bytes; });
}

std::shared_ptr<const Binary> binary_for(int arch, const std::string& source, const std::string& entry) {
  const std::string key = binary_key(arch, source);
  return binaries().get(key, [&] {
    const std::string stem = fmt::format("{}_sm{}_{:.8}", entry, arch, key);
    dump(stem + ".cu", source);
    const std::string cache_key = fmt::format("{} nvrtc {}", key, nvrtc_info().version);
    std::optional<std::string> image = read_cache(kCacheSection, cache_key);
    if (!image) {
      image = run_nvrtc(source, entry, arch);
      write_cache(kCacheSection, cache_key, *image);
    }
    dump(stem + ".cubin", *image);
    return Binary{key, std::move(*image)};
  });
}

void load(Function& function, int ordinal, int shared_bytes) {
  const Driver& api = driver();
  const SetupScope scope(primary_context(ordinal));
  const auto check_call = [&](CUresult status, std::string_view call) {
    check(status, fmt::format("{} on kernel {} with {} bytes of shared memory", call, function.entry, shared_bytes));
  };
  CUmodule module = nullptr;
  check_call(api.cuModuleLoadData(&module, function.binary->image.c_str()), "cuModuleLoadData");
  check_call(api.cuModuleGetFunction(&function.handle, module, function.entry.c_str()), "cuModuleGetFunction");
  if (shared_bytes > 0) {
    check_call(api.cuFuncSetAttribute(function.handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes),
               "cuFuncSetAttribute");
  }
  // Two kernels can share a multiprocessor only if they split its memory between L1 and shared in the same way.
  check_call(api.cuFuncSetAttribute(function.handle, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                    CU_SHAREDMEM_CARVEOUT_MAX_SHARED),
             "cuFuncSetAttribute");
  if (api.parameter_info != nullptr) {
    size_t offset = 0;
    check_call(api.parameter_info(function.handle, 0, &offset, &function.parameter_bytes), "cuFuncGetParamInfo");
  }
}

}  // namespace

CompileRecorder::CompileRecorder() : outer_(recorder) { recorder = this; }
CompileRecorder::~CompileRecorder() { recorder = outer_; }

const std::string& kernel_files_hash() {
  static const std::string hash = [] {
    std::string all;
    for (const KernelFile& file : kernel_files()) all += fmt::format("{}\n{}\n", file.name, file.text);
    return hash_text(all);
  }();
  return hash;
}

std::string binary_key(int arch, const std::string& source) {
  return hash_text(fmt::format("{} {} {}\n{}", kOptionsVersion, arch, kernel_files_hash(), source));
}

std::shared_ptr<const Function> compile(const Gpu& gpu, const std::string& source, const std::string& entry,
                                        int shared_bytes) {
  static auto& functions = *new Memo<std::tuple<std::string, std::string, int, int>, Function>;
  const std::shared_ptr<const Binary> binary = binary_for(gpu.arch, source, entry);
  if (recorder != nullptr) recorder->binaries.push_back(binary);
  return functions.get({binary->key, entry, gpu.ordinal, shared_bytes}, [&] {
    Function function{entry, binary};
    if (gpu.ordinal >= 0) load(function, gpu.ordinal, shared_bytes);
    return function;
  });
}

bool spills(const Gpu& gpu, const Function& function) {
  if (gpu.ordinal < 0) return false;
  const SetupScope scope(primary_context(gpu.ordinal));
  int bytes = 0;
  CUPOLA_CU(cuFuncGetAttribute, &bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function.handle);
  return bytes > 0;
}

bool cluster_fits(const Gpu& gpu, const Function& function, const Grid& grid) {
  if (gpu.ordinal < 0) return true;
  const SetupScope scope(primary_context(gpu.ordinal));
  CUPOLA_CU(cuFuncSetAttribute, function.handle, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  attribute.value.clusterDim = {grid.cluster, 1, 1};
  const CUlaunchConfig config{grid.cluster, 1, 1, grid.threads, 1, 1, grid.shared_bytes, nullptr, &attribute, 1};
  int clusters = 0;
  return driver().cuOccupancyMaxActiveClusters(&clusters, function.handle, &config) == CUDA_SUCCESS && clusters > 0;
}

void preload_binaries(std::vector<Binary> loaded) {
  for (Binary& binary : loaded) {
    const std::string key = binary.key;
    binaries().get(key, [&] { return std::move(binary); });
  }
}

}  // namespace cupola::cuda
