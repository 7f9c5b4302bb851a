// A user's own kernel, and one use of it in a graph.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ir/dtype.hpp"
#include "ir/expr.hpp"
#include "ir/extension.hpp"

namespace cupola {

struct PluginCall;

// Dense and row-major.
struct PluginTensor {
  DType dtype;
  std::vector<int64_t> shape;
  void* data = nullptr;
};

struct PluginLaunch {
  const PluginCall& call;
  std::vector<PluginTensor> tensors;  // the operands, then the results
  Sizes sizes;
  int gpu = -1;  // -1 is the CPU
  void* stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

// Its methods may be called from several threads at once, and throw ExtensionError.
struct Plugin : virtual Extension {
  virtual size_t workspace_bytes(const PluginLaunch& launch) const = 0;  // reads no data
  virtual void run(const PluginLaunch& launch) const = 0;

  int version = 0;
  bool runs_on_cpu = false, runs_on_cuda = false;
  bool capturable = false;  // a CUDA graph may record its launches, and replay them without it
};

struct PluginArgument {
  // The tensors are the node's operands, in order.
  enum class Kind : uint8_t { Absent, None, Tensor, Bool, Integer, Float, Text, Type, List };
  Kind kind = Kind::Absent;
  Expr integer;  // for Bool too
  double real = 0;
  std::string text;
  DType dtype = DType::F32;
  std::vector<PluginArgument> items;
};

struct PluginResult {
  DType dtype;
  Shape shape;
};

struct PluginCall {
  std::shared_ptr<const Plugin> plugin;
  std::vector<PluginArgument> arguments;  // one for each of its parameters
  std::vector<PluginResult> results;
};

size_t count_tensors(std::span<const PluginArgument> arguments);
// Visits the integers among the arguments, and the sizes of the results.
void for_each_size(const PluginCall& call, const std::function<void(const Expr&)>& visit);
std::string to_string(const PluginCall& call);

}  // namespace cupola
