// Cupola for libtorch, under Torch-TensorRT's names. See docs/torchscript.md.
#pragma once

#include <cupola/torch_export.h>
#include <torch/csrc/jit/api/module.h>

#include <cupola/cupola.hpp>
#include <functional>
#include <iosfwd>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace cupola {

// Makes the class cupola.Engine and the operator cupola::execute_engine known to libtorch. Linking Cupola::torch calls
// it before main. Any thread may call it again. Where the bridge was built for another libtorch, it logs an error
// instead.
CUPOLA_TORCH_API void register_with_torch();

// A compiled module's results are not the original's.
class AccuracyError : public Error {
 public:
  explicit AccuracyError(const std::string& message) : Error(CUPOLA_INTERNAL_ERROR, message) {}
};

class CUPOLA_TORCH_API DataType {
 public:
  enum Value : int8_t {
    kLong,
    kDouble,
    kFloat,
    kHalf,
    kChar,
    kInt,
    kBool,
    kBFloat16,
    kByte,
    kShort,
    kFloat8,
    kUnknown
  };

  constexpr DataType(Value value = kUnknown) : value_(value) {}
  DataType(c10::ScalarType type);
  constexpr operator Value() const { return value_; }
  c10::ScalarType scalar_type() const;

 private:
  Value value_;
};

class CUPOLA_TORCH_API TensorFormat {
 public:
  enum Value : int8_t { kContiguous, kChannelsLast };

  constexpr TensorFormat(Value value = kContiguous) : value_(value) {}
  TensorFormat(c10::MemoryFormat format);
  constexpr operator Value() const { return value_; }

 private:
  Value value_;
};

struct Device {
  // kAuto is where the module's weights are. Without weights it is the current GPU, or else the CPU.
  enum class DeviceType : int8_t { kAuto, kGPU, kDLA, kCPU };

  DeviceType device_type = DeviceType::kAuto;
  int64_t gpu_id = 0;
  int64_t dla_core = 0;
  bool allow_gpu_fallback = false;
};

enum class EngineCapability : int8_t { kSTANDARD, kSAFETY, kDLA_STANDALONE };

// One tensor that the module takes. Without a dtype it has that of the module's floating-point weights.
struct CUPOLA_TORCH_API Input : torch::CustomClassHolder {
  // Takes a braced list, a std::vector or a tensor's sizes().
  struct Shape : std::vector<int64_t> {
    Shape() = default;
    Shape(std::initializer_list<int64_t> sizes) : vector(sizes) {}
    Shape(std::vector<int64_t> sizes) : vector(std::move(sizes)) {}
    Shape(c10::IntArrayRef sizes) : vector(sizes.vec()) {}
  };
  // A DataType, one of its values, or a type of libtorch's.
  struct Type : DataType {
    using DataType::DataType;
    Type(DataType type) : DataType(type) {}
  };
  using Domain = std::vector<double>;

  Input(const at::Tensor& example);
  Input(const Shape& shape, TensorFormat format = {}) : Input(shape, shape, shape, format) {}
  Input(const Shape& shape, Type dtype, TensorFormat format = {}) : Input(shape, shape, shape, dtype, format) {}
  Input(const Shape& shape, Domain domain, TensorFormat format = {})
      : Input(shape, shape, shape, DataType(), std::move(domain), format) {}
  Input(const Shape& shape, Type dtype, Domain domain, TensorFormat format = {})
      : Input(shape, shape, shape, dtype, std::move(domain), format) {}
  Input(const Shape& min, const Shape& opt, const Shape& max, TensorFormat format = {})
      : Input(min, opt, max, DataType(), format) {}
  Input(const Shape& min, const Shape& opt, const Shape& max, Type dtype, TensorFormat format = {})
      : Input(min, opt, max, dtype, {0, 2}, format) {}
  Input(const Shape& min, const Shape& opt, const Shape& max, Domain domain, TensorFormat format = {})
      : Input(min, opt, max, DataType(), std::move(domain), format) {}
  Input(const Shape& min, const Shape& opt, const Shape& max, Type dtype, Domain domain, TensorFormat format = {});

  std::vector<int64_t> min_shape, opt_shape, max_shape;
  DataType dtype;
  TensorFormat format;
  Domain tensor_domain;                        // [low, high) of the random example on which the compiler runs the model
  at::Tensor example;                          // if set, it serves instead wherever its shape does
  std::vector<std::vector<int64_t>> profiles;  // more shapes to tune for, beside opt_shape
  std::string name;                            // of the engine's input, where it is not to be the argument's
};

CUPOLA_TORCH_API std::ostream& operator<<(std::ostream& out, const DataType& type);
CUPOLA_TORCH_API std::ostream& operator<<(std::ostream& out, const TensorFormat& format);
CUPOLA_TORCH_API std::ostream& operator<<(std::ostream& out, const Input& input);

struct GraphInputs {
  c10::IValue input_signature;  // a tuple of the arguments: Inputs or example tensors, nested in tuples and lists
  std::vector<Input> inputs;    // used where there is no signature
};

CUPOLA_TORCH_API void set_device(int gpu_id);
CUPOLA_TORCH_API std::string get_build_info();
CUPOLA_TORCH_API void dump_build_info();

namespace logging {

enum Level { kINTERNAL_ERROR, kERROR, kWARNING, kINFO, kDEBUG, kGRAPH };

CUPOLA_TORCH_API void log(Level level, const std::string& message);
CUPOLA_TORCH_API Level get_reportable_log_level();
CUPOLA_TORCH_API void set_reportable_log_level(Level level);
CUPOLA_TORCH_API std::string get_logging_prefix();
CUPOLA_TORCH_API void set_logging_prefix(std::string prefix);
CUPOLA_TORCH_API bool get_is_colored_output_on();
CUPOLA_TORCH_API void set_is_colored_output_on(bool colored);

}  // namespace logging

namespace ptq {

// cupola/ptq.hpp makes these.
struct Calibrator {
  using Take = std::function<void(const std::vector<at::Tensor>& inputs)>;
  std::function<void(const Take&)> read;  // gives each batch in turn; empty where there is only a cache
  std::string cache_path;
  bool use_cache = false;
  std::string algorithm = "min_max";
};

}  // namespace ptq

namespace torchscript {

// docs/settings.md gives the fields' meanings.
struct CompileSpec {
  CompileSpec() = default;
  CompileSpec(std::vector<Input> inputs) : graph_inputs{{}, std::move(inputs)} {}
  CompileSpec(std::initializer_list<Input> inputs) : graph_inputs{{}, inputs} {}
  CompileSpec(const std::vector<std::vector<int64_t>>& shapes) { add_shapes(shapes); }
  CompileSpec(const std::vector<c10::IntArrayRef>& shapes) { add_shapes(shapes); }
  CompileSpec(c10::IValue input_signature) : graph_inputs{std::move(input_signature), {}} {}

  GraphInputs graph_inputs;
  std::set<DataType> enabled_precisions = {DataType::kFloat};
  bool disable_tf32 = false;
  bool sparse_weights = false;
  bool refit = false;
  bool debug = false;
  bool truncate_long_and_double = false;
  bool allow_shape_tensors = false;
  Device device;
  EngineCapability capability = EngineCapability::kSTANDARD;
  uint64_t num_avg_timing_iters = 1;
  uint64_t workspace_size = 0;
  uint64_t dla_sram_size = 0;
  uint64_t dla_local_dram_size = 0;
  uint64_t dla_global_dram_size = 0;
  bool require_full_compilation = false;
  uint64_t min_block_size = 5;
  std::vector<std::string> torch_executed_ops;
  std::vector<std::string> torch_executed_modules;
  std::shared_ptr<const ptq::Calibrator> ptq_calibrator;

  // These are Cupola's own.
  bool check = true;                 // compare the result with the original, on inputs of the spec
  std::optional<double> atol, rtol;  // if either is set, no element may differ by more than atol + rtol * the largest
  std::map<std::string, std::string> settings;  // any setting by its name, as JSON; it overrides a field

 private:
  template <class Shapes>
  void add_shapes(const Shapes& shapes) {
    for (const auto& shape : shapes) graph_inputs.inputs.emplace_back(Input::Shape(shape));
  }
};

// A frozen copy of `module`, whose forward runs engines. Failures throw cupola::Error.
CUPOLA_TORCH_API torch::jit::Module compile(const torch::jit::Module& module, const CompileSpec& spec);
// A module that runs a file from torch.export. It takes and returns the flattened tensors.
CUPOLA_TORCH_API torch::jit::Module compile(const std::string& pt2_path, const CompileSpec& spec = {});

// Whether Cupola knows each operator on tensors in the method. It logs those it does not.
CUPOLA_TORCH_API bool check_method_operator_support(const torch::jit::Module& module, const std::string& method);

// The bytes of a .cupola file. The method must compile whole.
CUPOLA_TORCH_API std::string convert_method_to_trt_engine(const torch::jit::Module& module, const std::string& method,
                                                          const CompileSpec& spec);

// The names, where given, are those of all the engine's inputs or outputs, in the order that forward should have.
CUPOLA_TORCH_API torch::jit::Module embed_engine_in_new_module(const std::string& engine, Device device = {},
                                                               const std::vector<std::string>& input_names = {},
                                                               const std::vector<std::string>& output_names = {});

}  // namespace torchscript

namespace ts = torchscript;

}  // namespace cupola
