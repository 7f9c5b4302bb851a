// The parts of the C interface that need no model: errors, types, memory, settings and logging.
#include <mutex>
#include <new>
#include <unordered_map>

#include "api/reports.hpp"
#include "api/support.hpp"
#include "platform/log.hpp"
#include "platform/per_thread.hpp"

namespace cupola::api {
namespace {

thread_local PerThread<std::string> last_error;

cupola_status status_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::InvalidArgument: return CUPOLA_INVALID_ARGUMENT;
    case ErrorKind::Unsupported: return CUPOLA_UNSUPPORTED;
    case ErrorKind::BadFile: return CUPOLA_BAD_FILE;
    case ErrorKind::Unavailable: return CUPOLA_UNAVAILABLE;
    case ErrorKind::OutOfMemory: return CUPOLA_OUT_OF_MEMORY;
    case ErrorKind::IndexOutOfRange: return CUPOLA_INDEX_OUT_OF_RANGE;
    case ErrorKind::Device: return CUPOLA_DEVICE_ERROR;
    case ErrorKind::Internal: break;
  }
  return CUPOLA_INTERNAL_ERROR;
}

cupola_status record(cupola_status status, const char* message) noexcept {
  try {
    last_error.get() = message;
  } catch (const std::bad_alloc&) {
    last_error.get().clear();
  }
  return status;
}

struct Allocations {
  std::mutex mutex;
  std::unordered_map<void*, Memory> live;
};

// Never destroyed: at exit the driver may have shut down first.
Allocations& allocations() {
  static auto* instance = new Allocations;
  return *instance;
}

LogLevel level_of(cupola_log_level level) {
  return static_cast<LogLevel>(std::clamp<int>(level, CUPOLA_LOG_INTERNAL_ERROR, CUPOLA_LOG_GRAPH));
}

}  // namespace

cupola_status report_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(status_of(error.kind()), error.what());
  } catch (const Cancelled& error) {
    return record(CUPOLA_CANCELLED, error.what());
  } catch (const std::bad_alloc&) {
    return record(CUPOLA_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return record(CUPOLA_INTERNAL_ERROR, error.what());
  } catch (...) {
    return record(CUPOLA_INTERNAL_ERROR, "an unknown exception was thrown");
  }
}

const Settings& settings_or_defaults(const cupola_settings* settings) {
  static const Settings kDefaults;
  return settings != nullptr ? settings->values : kDefaults;
}

void deliver(std::string_view bytes, cupola_write_fn write, void* user) {
  if (required(write, "write")(user, bytes.data(), bytes.size()) != 0) throw Cancelled();
}

}  // namespace cupola::api

using namespace cupola;       // NOLINT(google-build-using-namespace)
using namespace cupola::api;  // NOLINT(google-build-using-namespace)

const char* cupola_last_error() { return last_error.get().c_str(); }

const char* cupola_version() { return CUPOLA_VERSION; }

const char* cupola_dtype_name(cupola_dtype dtype) {
  const auto known = internal_dtype(dtype);
  return known ? name_of(*known).data() : nullptr;  // a view of a literal
}

cupola_status cupola_dtype_from_name(const char* name, cupola_dtype* dtype) {
  return guarded([&] {
    const auto known = dtype_spelled(required(name, "name"));
    if (!known) fail(ErrorKind::InvalidArgument, "unknown dtype '{}'", name);
    *required(dtype, "dtype") = external_dtype(*known);
  });
}

cupola_status cupola_convert(void* to, cupola_dtype to_type, const void* from, cupola_dtype from_type, size_t count) {
  return guarded([&] {
    const DType target = require_dtype(to_type), source = require_dtype(from_type);
    auto* out = required(static_cast<std::byte*>(to), count, "to").data();
    const auto* in = required(static_cast<const std::byte*>(from), count, "from").data();
    for (size_t i = 0; i < count; ++i) {
      store_scalar(target, load_scalar(source, in + i * size_of(source)), out + i * size_of(target));
    }
  });
}

cupola_status cupola_allocate(cupola_device device, size_t bytes, void** data) {
  return guarded([&] {
    *required(data, "data") = nullptr;
    const Memory memory = backend_for(device).allocate(std::max<size_t>(bytes, 1));
    const std::scoped_lock lock(allocations().mutex);
    *data = allocations().live.emplace(memory.get(), memory).first->first;
  });
}

void cupola_free(void* data) {
  guarded([&] {
    // Freeing may wait for the device, so it happens after the lock is released.
    std::unique_lock lock(allocations().mutex);
    const auto entry = allocations().live.extract(data);
    lock.unlock();
  });
}

cupola_status cupola_copy_to_device(cupola_device device, void* to, const void* from, size_t bytes) {
  return guarded([&] {
    if (bytes > 0) backend_for(device).upload(required(to, "to"), required(from, "from"), bytes);
  });
}

cupola_status cupola_copy_to_host(cupola_device device, void* to, const void* from, size_t bytes) {
  return guarded([&] {
    if (bytes > 0) backend_for(device).download(required(to, "to"), required(from, "from"), bytes);
  });
}

cupola_status cupola_settings_create(cupola_settings** settings) {
  return guarded([&] { *required(settings, "settings") = std::make_unique<cupola_settings>().release(); });
}

void cupola_settings_destroy(cupola_settings* settings) { delete settings; }

cupola_status cupola_settings_set(cupola_settings* settings, const char* name, const char* value) {
  return guarded([&] { required(settings, "settings")->values.set(required(name, "name"), required(value, "value")); });
}

cupola_status cupola_settings_get(const cupola_settings* settings, const char* name, cupola_write_fn write,
                                  void* user) {
  return guarded([&] { deliver(settings_or_defaults(settings).json(required(name, "name")), write, user); });
}

cupola_status cupola_settings_describe(cupola_write_fn write, void* user) {
  return guarded([&] { deliver(describe_settings(), write, user); });
}

cupola_status cupola_doctor(cupola_write_fn write, void* user) {
  return guarded([&] { deliver(doctor_report(), write, user); });
}

void cupola_set_log_level(cupola_log_level level) { set_log_level(level_of(level)); }

cupola_log_level cupola_get_log_level() { return static_cast<cupola_log_level>(log_level()); }

void cupola_set_log_sink(cupola_log_fn sink, void* user) {
  guarded([&] {
    if (sink == nullptr) return set_log_sink(nullptr);
    set_log_sink([sink, user](LogLevel level, std::string_view message) {
      sink(user, static_cast<cupola_log_level>(level), std::string(message).c_str());
    });
  });
}

void cupola_log(cupola_log_level level, const char* message) {
  guarded([&] { log(level_of(level), required(message, "message")); });
}
