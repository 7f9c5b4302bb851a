#include "runtime/backends.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <mutex>
#include <utility>

#include "backends/cpu/backend.hpp"
#include "ir/error.hpp"

namespace cupola {
namespace {

constexpr std::array<BackendEntry, 2> kBackends = {{
    {"cuda", CUPOLA_DEVICE_CUDA, cuda::has_usable_gpu, cuda::make_backend, cuda::export_binaries,
     cuda::preload_binaries},
    {"cpu", CUPOLA_DEVICE_CPU, [](int) { return true; },
     [](int) -> std::shared_ptr<Backend> { return cpu::make_backend(); }, nullptr, nullptr},
}};

Device parse_device(std::string_view text) {
  if (text == "cpu" || text == "cpu:0") return kHost;
  Device device = {CUPOLA_DEVICE_CUDA, 0};
  if (text == "cuda" || text == "gpu") return device;
  const std::string_view number =
      text.starts_with("cuda:") || text.starts_with("gpu:") ? text.substr(text.find(':') + 1) : text;
  const char* end = number.data() + number.size();
  const auto parsed = std::from_chars(number.data(), end, device.index);
  if (parsed.ec != std::errc() || parsed.ptr != end || device.index < 0) {
    fail(ErrorKind::InvalidArgument, "unknown device '{}': expected cpu, cuda or cuda:<number>", text);
  }
  return device;
}

}  // namespace

std::span<const BackendEntry> backend_table() { return kBackends; }

const BackendEntry& backend_entry(Device device) {
  const auto entry = std::ranges::find(kBackends, device.type, &BackendEntry::device_type);
  if (entry == kBackends.end()) fail(ErrorKind::InvalidArgument, "no backend runs on {}", device_name(device));
  return *entry;
}

Device choose_device(std::string_view backend, std::string_view device) {
  const bool automatic = backend == "auto";
  // TensorRT's plan runs as a part of an engine of the CUDA backend.
  const std::string_view asked = std::exchange(backend, backend == "tensorrt" ? "cuda" : backend);
  if (!automatic && std::ranges::count(kBackends, backend, &BackendEntry::name) == 0) {
    fail(ErrorKind::InvalidArgument, "unknown backend '{}': expected auto, cuda, cpu or tensorrt", backend);
  }
  if (!device.empty()) {
    const Device named = parse_device(device);
    if (automatic || backend_entry(named).name == backend) return named;
    fail(ErrorKind::InvalidArgument, "the {} backend cannot run on device {}", asked, device_name(named));
  }
  const auto chosen = std::ranges::find_if(
      kBackends, [&](const BackendEntry& entry) { return automatic ? entry.is_usable(0) : entry.name == backend; });
  return {chosen->device_type, 0};
}

Backend& backend_for(Device device) {
  struct Started {
    std::mutex mutex;
    std::map<std::pair<int32_t, int32_t>, std::shared_ptr<Backend>> backends;
  };
  // Never destroyed: at exit the driver may have shut down first.
  static auto* started = new Started;
  if (same_device(device, kHost)) device = kHost;
  const std::scoped_lock lock(started->mutex);
  std::shared_ptr<Backend>& backend = started->backends[{device.type, device.index}];
  if (!backend) backend = backend_entry(device).make(device.index);
  return *backend;
}

}  // namespace cupola
