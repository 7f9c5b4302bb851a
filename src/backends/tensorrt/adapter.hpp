// All that Cupola asks of TensorRT. Only builder.cpp and executor.cpp, behind this, include its headers.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/plugin.hpp"
#include "onnx/model.hpp"

namespace cupola::tensorrt {

using Dimensions = std::vector<int64_t>;

struct SizeRange {
  Dimensions min, opt, max;
};

struct BuildOptions {
  std::map<std::string, SizeRange> ranges;  // of the inputs that have dynamic sizes
  bool tf32 = false, sparse_weights = false, hardware_compatible = false;
  int optimization_level = 3, timings = 1;
  std::optional<int> max_aux_streams;
  size_t workspace_bytes = 0;  // 0 leaves this and the DLA's sizes at TensorRT's defaults
  std::optional<int> dla_core;
  bool allow_gpu_fallback = false;
  size_t dla_sram_bytes = 0, dla_local_dram_bytes = 0, dla_global_dram_bytes = 0;
  // One thread calls it at a time. An exception from it stops the build.
  std::function<void(std::string_view phase, int done, int total)> progress;
};

std::string build_plan(const onnx::Model& model, const BuildOptions& options, int gpu);

struct PlanTensor {
  std::string name;
  bool is_input;
  DType dtype;
  Dimensions shape;      // -1 where a size is dynamic
  SizeRange range = {};  // of an input
};

// A plan on one GPU. Threads may share it.
class Executor {
 public:
  virtual ~Executor() = default;
  virtual std::span<const PlanTensor> tensors() const = 0;
  // Both take one entry for each of tensors(). This fills in the shapes of the outputs, and reads no data.
  virtual void infer_shapes(std::span<PluginTensor> tensors) const = 0;
  // The addresses are multiples of 256, and not null.
  virtual void enqueue(std::span<const PluginTensor> tensors, void* stream) const = 0;
};

// Throws BadFile where TensorRT refuses the plan: it is damaged, or for another version or GPU.
std::shared_ptr<const Executor> load_plan(std::string_view plan, int gpu, std::optional<int> dla_core);

}  // namespace cupola::tensorrt
