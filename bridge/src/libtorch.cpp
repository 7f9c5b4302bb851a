// Every test of TORCH_VERSION_MINOR belongs in this file.
#include "libtorch.hpp"

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/version.h>

static_assert(TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 11, "Cupola needs libtorch 2.11 or newer");

namespace cupola::bridge {

std::string libtorch_version() { return TORCH_VERSION; }

std::string libtorch_mismatch() {
  // It is part of the stable C interface, so any version can answer.
  const uint64_t running = aoti_torch_abi_version();
  const uint64_t major = running >> 56, minor = running >> 48 & 0xff;
  if (major == TORCH_VERSION_MAJOR && minor == TORCH_VERSION_MINOR) return "";
  return "Cupola's bridge was built for libtorch " TORCH_VERSION ", but this process has libtorch " +
         std::to_string(major) + "." + std::to_string(minor) +
         ". Build it again with -DCUPOLA_BUILD_TORCH=ON and CUPOLA_TORCH_ROOT set to that libtorch";
}

bool libtorch_allows_tf32_conv() { return at::globalContext().allowTF32CuDNN(at::Float32Op::CONV); }

bool libtorch_allows_tf32_matmul() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

void* current_stream(c10::Device device) {
  return device.is_cpu() ? nullptr : c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
}

}  // namespace cupola::bridge
