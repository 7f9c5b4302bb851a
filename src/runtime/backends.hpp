// The table of backends, and the choice among them.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/backend.hpp"
#include "runtime/boundary.hpp"

namespace cupola {

using KernelBinary = cuda::Binary;

struct BackendEntry {
  std::string_view name;
  int32_t device_type;
  bool (*is_usable)(int index);
  std::shared_ptr<Backend> (*make)(int index);
  // Null for a backend that compiles nothing.
  std::vector<KernelBinary> (*export_binaries)(std::span<const Kernel* const> kernels);
  void (*preload_binaries)(std::vector<KernelBinary> binaries);
};

// In order of preference.
std::span<const BackendEntry> backend_table();
const BackendEntry& backend_entry(Device device);

// `backend` is "auto" or a name in the table. `device` is empty, "cpu", "cuda", "cuda:1" or "1".
Device choose_device(std::string_view backend, std::string_view device);
// Made on first use and kept for the life of the process, since starting one can take seconds.
Backend& backend_for(Device device);

}  // namespace cupola
