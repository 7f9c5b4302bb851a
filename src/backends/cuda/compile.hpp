// Compiled kernels, as the launcher and the engine file see them. Tactics need only `compile`, in launch.hpp.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/cuda/backend.hpp"
#include "backends/cuda/launch.hpp"

namespace cupola::cuda {

// Its module stays loaded until the process ends, since graphs that the caller captured may still launch it.
class Function {
 public:
  std::string entry;
  std::shared_ptr<const Binary> binary;
  CUfunction handle = nullptr;  // null where there is no device
  size_t parameter_bytes = 0;   // 0 where the driver cannot tell
};

// Collects what `compile` returns on this thread while it lives.
class CompileRecorder {
 public:
  CompileRecorder();
  ~CompileRecorder();
  CompileRecorder(const CompileRecorder&) = delete;
  CompileRecorder& operator=(const CompileRecorder&) = delete;

  std::vector<std::shared_ptr<const Binary>> binaries;

 private:
  CompileRecorder* outer_;
};

// Changes whenever a file of kernels/ does.
const std::string& kernel_files_hash();
// It leaves out NVRTC's version, so that an engine file's binaries need no NVRTC to be opened.
std::string binary_key(int arch, const std::string& source);

}  // namespace cupola::cuda
