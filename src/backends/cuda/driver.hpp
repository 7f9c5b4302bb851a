// The CUDA driver, opened at run time, and the devices that it shows.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <memory>
#include <string>
#include <string_view>

#include "backends/cuda/launch.hpp"

namespace cupola::cuda {

// Each function, with the CUDA version of the form that we call, so that every header and driver agree on it.
#define CUPOLA_DRIVER_FUNCTIONS(X)            \
  X(cuInit, 2000)                             \
  X(cuDriverGetVersion, 2020)                 \
  X(cuGetErrorName, 6000)                     \
  X(cuGetErrorString, 6000)                   \
  X(cuDeviceGet, 2000)                        \
  X(cuDeviceGetCount, 2000)                   \
  X(cuDeviceGetName, 2000)                    \
  X(cuDeviceGetAttribute, 2000)               \
  X(cuDeviceTotalMem, 3020)                   \
  X(cuDevicePrimaryCtxRetain, 7000)           \
  X(cuCtxGetCurrent, 4000)                    \
  X(cuCtxPushCurrent, 4000)                   \
  X(cuCtxPopCurrent, 4000)                    \
  X(cuModuleLoadData, 2000)                   \
  X(cuModuleGetFunction, 2000)                \
  X(cuFuncGetAttribute, 2020)                 \
  X(cuFuncSetAttribute, 9000)                 \
  X(cuMemAlloc, 3020)                         \
  X(cuMemFree, 3020)                          \
  X(cuMemHostAlloc, 2020)                     \
  X(cuMemHostGetDevicePointer, 3020)          \
  X(cuMemFreeHost, 2000)                      \
  X(cuMemcpyHtoDAsync, 3020)                  \
  X(cuMemsetD8Async, 3020)                    \
  X(cuMemcpyDtoHAsync, 3020)                  \
  X(cuStreamCreate, 2000)                     \
  X(cuStreamDestroy, 4000)                    \
  X(cuStreamGetId, 12000)                     \
  X(cuStreamSynchronize, 2000)                \
  X(cuStreamWaitEvent, 3020)                  \
  X(cuStreamIsCapturing, 10000)               \
  X(cuStreamBeginCapture, 10010)              \
  X(cuStreamEndCapture, 10000)                \
  X(cuStreamGetCaptureInfo, 11030)            \
  X(cuStreamUpdateCaptureDependencies, 11030) \
  X(cuThreadExchangeStreamCaptureMode, 10010) \
  X(cuEventCreate, 2000)                      \
  X(cuEventDestroy, 4000)                     \
  X(cuEventRecord, 2000)                      \
  X(cuEventSynchronize, 2000)                 \
  X(cuEventElapsedTime, 2000)                 \
  X(cuOccupancyMaxActiveClusters, 11070)      \
  X(cuLaunchKernelEx, 11060)                  \
  X(cuGraphInstantiateWithFlags, 11040)       \
  X(cuGraphExecKernelNodeSetParams, 12000)    \
  X(cuGraphLaunch, 10000)                     \
  X(cuGraphExecDestroy, 10000)                \
  X(cuGraphDestroy, 10000)                    \
  X(cuTensorMapEncodeTiled, 12000)            \
  X(cuTensorMapEncodeIm2col, 12000)

struct Driver {
#define CUPOLA_DECLARE(name, version) PFN_##name##_v##version name = nullptr;
  CUPOLA_DRIVER_FUNCTIONS(CUPOLA_DECLARE)
#undef CUPOLA_DECLARE
  // These two are null in drivers older than their number.
  PFN_cuStreamGetCaptureInfo_v12030 capture_info_with_edges = nullptr;
  PFN_cuFuncGetParamInfo_v12040 parameter_info = nullptr;

  int version = 0;  // of CUDA: 1000 * major + 10 * minor
  std::string path;
};

// Initialised on first use. Throws Unavailable where there is no driver or no GPU.
const Driver& driver();
// The same, but null in place of the error.
const Driver* find_driver();

[[noreturn]] void throw_driver_error(CUresult status, std::string_view what);
// `what` names the call.
inline void check(CUresult status, std::string_view what) {
  if (status != CUDA_SUCCESS) throw_driver_error(status, what);
}

// Calls a driver function, and throws an error that names it.
#define CUPOLA_CU(name, ...) ::cupola::cuda::check(::cupola::cuda::driver().name(__VA_ARGS__), #name)

inline CUdeviceptr to_address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
inline void* to_pointer(CUdeviceptr address) {
  return reinterpret_cast<void*>(static_cast<uintptr_t>(address));  // NOLINT(performance-no-int-to-ptr)
}

constexpr int kOldestArch = 75;

struct DeviceInfo {
  Gpu gpu;
  std::string name;
  size_t memory_bytes = 0;
};
// Makes no context.
DeviceInfo describe_device(int ordinal);

// The context that the CUDA runtime, and so PyTorch, uses too. It is kept until the process ends.
CUcontext primary_context(int ordinal);

// Makes a context current, and gives the thread its own back afterwards.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  bool pushed_ = false;
};

// As ContextScope, for work that allocates, loads or waits. CUDA refuses that, and spoils the capture, while this or
// another thread captures a graph, unless the thread says that the work is no part of it.
class SetupScope {
 public:
  explicit SetupScope(CUcontext context);
  ~SetupScope();
  SetupScope(const SetupScope&) = delete;
  SetupScope& operator=(const SetupScope&) = delete;

 private:
  ContextScope context_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Owns a driver object. Destruction ignores errors: the driver may be shutting down with the process.
template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

template <class Object>
std::shared_ptr<Object> own(CUcontext context, Object* object,
                            std::function<void(std::type_identity_t<Object>*)> destroy) {
  return std::shared_ptr<Object>(object, [context, destroy = std::move(destroy)](Object* dying) {
    try {
      const SetupScope scope(context);
      destroy(dying);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
  });
}

// It does not wait for the default stream.
Owned<CUstream> make_stream(CUcontext context);
Owned<CUevent> make_event(CUcontext context, unsigned flags);

// Host memory that kernels can read and write.
struct MappedMemory {
  std::shared_ptr<void> host;
  void* device = nullptr;
};
MappedMemory map_memory(CUcontext context, size_t bytes);

}  // namespace cupola::cuda
