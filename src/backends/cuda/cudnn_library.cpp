#include "backends/cuda/cudnn_library.hpp"

#include <array>
#include <map>
#include <mutex>

#include "backends/cuda/driver.hpp"
#include "platform/log.hpp"
#include "platform/system.hpp"

namespace cupola::cuda {
namespace {

Cudnn open_cudnn() {
  const Folders folders = search_folders();
  const SharedLibrary library = open_library(cudnn_spec(), folders);
  // cuDNN loads its parts by name, and ends the process where its graph library is missing.
  open_companion(library, cudnn_graph_spec());
  Cudnn api;
  CUPOLA_CUDNN_FUNCTIONS(CUPOLA_FIND_FUNCTION)
  api.version = api.cudnnGetVersion();
  api.info = {dotted_version(api.version), to_utf8(library.path())};
  const auto cuda_major = static_cast<int>(api.cudnnGetCudartVersion() / 1000);
  const std::string release = fmt::format("cuDNN {} at {} is for CUDA {}", api.info.version, api.info.path, cuda_major);
  if (const Driver* installed = find_driver(); installed != nullptr && cuda_major > installed->version / 1000) {
    fail(ErrorKind::Unavailable, "{}, and the driver for CUDA {}. {}", release, cuda_version_text(installed->version),
         cudnn_spec().remedy);
  }
  // Some of its engines load these by name, and find them only if the system would, or if they are loaded already.
  // It ends the process where cuBLASLt is missing.
  try {
    open_library(cublaslt_spec(cuda_major), folders);
  } catch (const Error& error) {
    fail(ErrorKind::Unavailable, "{}, and needs the cuBLASLt of that version. {}", release, error.what());
  }
  try {
    open_library(nvrtc_spec(cuda_major), folders);
  } catch (const Error& error) {
    log(LogLevel::Debug, error.what());
  }
  return api;
}

}  // namespace

const Opened<Cudnn>& opened_cudnn() {
  static const auto& opened = *new Opened<Cudnn>(open_cudnn);
  return opened;
}

void check(cudnnStatus_t status, std::string_view what) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 1024> reason{};
  cudnn().cudnnGetLastErrorString(reason.data(), reason.size() - 1);
  const bool declined = CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED;
  fail(declined ? ErrorKind::Unsupported : ErrorKind::Device, "{} failed: {} {}", what,
       cudnn().cudnnGetErrorString(status), reason.data());
}

std::shared_ptr<cudnnContext> borrow_cudnn_handle(int ordinal) {
  struct Pool {
    std::mutex mutex;
    std::map<int, std::vector<cudnnHandle_t>> idle;
  };
  static auto& pool = *new Pool;
  cudnnHandle_t handle = nullptr;
  {
    const std::lock_guard lock(pool.mutex);
    std::vector<cudnnHandle_t>& idle = pool.idle[ordinal];
    if (idle.empty()) {
      const SetupScope scope(primary_context(ordinal));
      CUPOLA_CUDNN(cudnnCreate, &handle);
    } else {
      handle = idle.back();
      idle.pop_back();
    }
  }
  return {handle, [ordinal](cudnnHandle_t returned) {
            const std::lock_guard lock(pool.mutex);
            pool.idle[ordinal].push_back(returned);
          }};
}

}  // namespace cupola::cuda
