// What the two files that call TensorRT share.
#pragma once

#include <NvInfer.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "backends/tensorrt/adapter.hpp"
#include "backends/tensorrt/library.hpp"
#include "platform/log.hpp"

namespace cupola::tensorrt {

// TensorRT keeps the first logger that it is given for the life of the process, and calls it from any thread. Its
// functions report failure by their result, and say why here.
class Logger final : public nvinfer1::ILogger {
 public:
  static Logger& instance() {
    static auto* logger = new Logger;
    return *logger;
  }

  void log(Severity severity, const char* message) noexcept override {
    try {
      if (severity <= Severity::kERROR) {
        const std::scoped_lock lock(mutex_);
        if (errors_.size() < kMostKept) errors_.append("\n  ").append(message);
      }
      const LogLevel level = severity == Severity::kWARNING   ? LogLevel::Warning
                             : severity == Severity::kVERBOSE ? LogLevel::Graph
                                                              : LogLevel::Debug;
      if (logs(level)) cupola::log(level, std::string("TensorRT: ") + message);
    } catch (...) {  // NOLINT(bugprone-empty-catch): nothing may be thrown into TensorRT
    }
  }

  std::string take_errors() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(errors_, {});
  }

 private:
  static constexpr size_t kMostKept = 4096;

  std::mutex mutex_;
  std::string errors_;
};

inline void require(bool succeeded, std::string_view what, ErrorKind kind = ErrorKind::Device) {
  if (!succeeded) fail(kind, "TensorRT could not {}{}", what, Logger::instance().take_errors());
}

// For the objects that the caller must delete.
template <class T>
std::unique_ptr<T> owned(T* object, std::string_view what, ErrorKind kind = ErrorKind::Device) {
  require(object != nullptr, what, kind);
  return std::unique_ptr<T>(object);
}

// The headers' inline createInferBuilder and the like would link the library. These are the functions that they call.
#define CUPOLA_TENSORRT_FUNCTION(from, name) reinterpret_cast<decltype(&::name)>(require_function(from, #name))

// The parser makes some operators, such as a scatter that adds, from TensorRT's own plugins. Others need none.
inline void register_standard_plugins() {
  static std::once_flag once;
  std::call_once(once, [] {
    try {
      using Initialise = bool (*)(void* logger, const char* name_space);
      void* function = require_function(companion("nvinfer_plugin"), "initLibNvInferPlugins");
      require(reinterpret_cast<Initialise>(function)(static_cast<nvinfer1::ILogger*>(&Logger::instance()), ""),
              "register its plugins");
    } catch (const Error& error) {
      log(LogLevel::Info, error.what());
    }
  });
}

inline nvinfer1::Dims to_dims(const Dimensions& sizes) {
  if (sizes.size() > nvinfer1::Dims::MAX_DIMS) fail(ErrorKind::Unsupported, "TensorRT takes at most 8 axes");
  nvinfer1::Dims dims{};
  dims.nbDims = static_cast<int32_t>(sizes.size());
  std::ranges::copy(sizes, dims.d);
  return dims;
}

inline void require_dla_core(int core, int count) {
  if (core >= count) fail(ErrorKind::Unavailable, "there is no DLA core {}: TensorRT finds {} here", core, count);
}

}  // namespace cupola::tensorrt
