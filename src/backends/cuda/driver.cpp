#include "backends/cuda/driver.hpp"

#include <array>
#include <map>
#include <mutex>

#include "backends/cuda/libraries.hpp"
#include "ir/error.hpp"
#include "platform/system.hpp"

namespace cupola::cuda {
namespace {

std::string explain(const Driver& api, CUresult status) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (api.cuGetErrorName(status, &name) != CUDA_SUCCESS || api.cuGetErrorString(status, &meaning) != CUDA_SUCCESS) {
    return fmt::format("error {}", static_cast<int>(status));
  }
  return fmt::format("{} ({})", meaning, name);
}

Driver open_driver() {
  const SharedLibrary library = open_library(driver_spec(), {});
  Driver api;
  api.path = to_utf8(library.path());
  const auto get_address = reinterpret_cast<PFN_cuGetProcAddress_v12000>(library.symbol("cuGetProcAddress_v2"));
  if (get_address == nullptr) {
    reinterpret_cast<PFN_cuDriverGetVersion_v2020>(require_function(library, "cuDriverGetVersion"))(&api.version);
    fail(ErrorKind::Unavailable,
         "The NVIDIA driver at {} is for CUDA {}, and Cupola needs CUDA 12. Install version 525 or newer.", api.path,
         cuda_version_text(api.version));
  }
  const auto find = [&](const char* name, int version) {
    void* address = nullptr;
    const CUresult status = get_address(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    if (status == CUDA_ERROR_STUB_LIBRARY) {
      fail(ErrorKind::Unavailable, "{} is the toolkit's stub, not a driver. Take its folder off the library path.",
           api.path);
    }
    if (status != CUDA_SUCCESS || address == nullptr) {
      fail(ErrorKind::Unavailable, "The NVIDIA driver at {} has no {} (error {}). Reinstall the driver.", api.path,
           name, static_cast<int>(status));
    }
    return address;
  };
#define CUPOLA_FIND(name, version) api.name = reinterpret_cast<decltype(api.name)>(find(#name, version));
  CUPOLA_DRIVER_FUNCTIONS(CUPOLA_FIND)
#undef CUPOLA_FIND

  CUresult status = api.cuInit(0);
  if (status == CUDA_SUCCESS) status = api.cuDriverGetVersion(&api.version);
  if (status != CUDA_SUCCESS) {
    fail(ErrorKind::Unavailable, "The NVIDIA driver did not start: {}. Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
         explain(api, status));
  }
  if (api.version >= 12030) {
    api.capture_info_with_edges =
        reinterpret_cast<PFN_cuStreamGetCaptureInfo_v12030>(find("cuStreamGetCaptureInfo", 12030));
  }
  if (api.version >= 12040) {
    api.parameter_info = reinterpret_cast<PFN_cuFuncGetParamInfo_v12040>(find("cuFuncGetParamInfo", 12040));
  }
  return api;
}

const Opened<Driver>& opened_driver() {
  static const auto& opened = *new Opened<Driver>(open_driver);
  return opened;
}

CUdevice device_at(int ordinal) {
  int count = 0;
  CUPOLA_CU(cuDeviceGetCount, &count);
  if (ordinal < 0 || ordinal >= count) {
    fail(ErrorKind::Unavailable, "There is no GPU {}: the driver shows {}.", ordinal, count);
  }
  CUdevice device = 0;
  CUPOLA_CU(cuDeviceGet, &device, ordinal);
  return device;
}

}  // namespace

const Driver& driver() { return opened_driver().get(); }
const Driver* find_driver() { return opened_driver().find(); }

void throw_driver_error(CUresult status, std::string_view what) {
  fail(status == CUDA_ERROR_OUT_OF_MEMORY ? ErrorKind::OutOfMemory : ErrorKind::Device, "{} failed: {}", what,
       explain(driver(), status));
}

DeviceInfo describe_device(int ordinal) {
  const CUdevice device = device_at(ordinal);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    CUPOLA_CU(cuDeviceGetAttribute, &value, which, device);
    return value;
  };
  DeviceInfo info;
  info.gpu.arch = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                  attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  info.gpu.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  info.gpu.max_shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  info.gpu.ordinal = ordinal;
  std::array<char, 256> name{};
  CUPOLA_CU(cuDeviceGetName, name.data(), static_cast<int>(name.size()) - 1, device);
  info.name = name.data();
  CUPOLA_CU(cuDeviceTotalMem, &info.memory_bytes, device);
  return info;
}

CUcontext primary_context(int ordinal) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<int, CUcontext>;
  const std::lock_guard lock(mutex);
  if (!contexts.contains(ordinal)) {
    CUcontext context = nullptr;
    CUPOLA_CU(cuDevicePrimaryCtxRetain, &context, device_at(ordinal));
    contexts[ordinal] = context;
  }
  return contexts[ordinal];
}

ContextScope::ContextScope(CUcontext context) {
  CUcontext current = nullptr;
  CUPOLA_CU(cuCtxGetCurrent, &current);
  if (current == context) return;
  CUPOLA_CU(cuCtxPushCurrent, context);
  pushed_ = true;
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) find_driver()->cuCtxPopCurrent(&popped);
}

SetupScope::SetupScope(CUcontext context) : context_(context) { CUPOLA_CU(cuThreadExchangeStreamCaptureMode, &mode_); }

SetupScope::~SetupScope() { find_driver()->cuThreadExchangeStreamCaptureMode(&mode_); }

Owned<CUstream> make_stream(CUcontext context) {
  const SetupScope scope(context);
  CUstream stream = nullptr;
  CUPOLA_CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return own(context, stream, driver().cuStreamDestroy);
}

Owned<CUevent> make_event(CUcontext context, unsigned flags) {
  const SetupScope scope(context);
  CUevent event = nullptr;
  CUPOLA_CU(cuEventCreate, &event, flags);
  return own(context, event, driver().cuEventDestroy);
}

MappedMemory map_memory(CUcontext context, size_t bytes) {
  const SetupScope scope(context);
  void* host = nullptr;
  CUPOLA_CU(cuMemHostAlloc, &host, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
  std::shared_ptr<void> owner = own(context, host, driver().cuMemFreeHost);
  CUdeviceptr address = 0;
  CUPOLA_CU(cuMemHostGetDevicePointer, &address, host, 0);
  return {std::move(owner), to_pointer(address)};
}

}  // namespace cupola::cuda
