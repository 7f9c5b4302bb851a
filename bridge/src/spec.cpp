#include "spec.hpp"

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <cupola/partition.h>
#include <cupola/precision.h>

#include <filesystem>
#include <iostream>
#include <nlohmann/json.hpp>

#include "libtorch.hpp"

namespace cupola {
namespace {

// In the order of DataType::Value.
constexpr c10::ScalarType kScalarTypes[] = {at::kLong, at::kDouble, at::kFloat,        at::kHalf,
                                            at::kChar, at::kInt,    at::kBool,         at::kBFloat16,
                                            at::kByte, at::kShort,  at::kFloat8_e4m3fn};

// The count of devices is not enough: where there is none, torch.export leaves a stand-in that counts one.
c10::Device gpu(int64_t index) {
  if (!at::hasCUDA() || index < 0 || index >= c10::impl::VirtualGuardImpl(at::kCUDA).deviceCount()) {
    throw Error(CUPOLA_UNAVAILABLE, c10::str("libtorch has no GPU ", index, "; link its CUDA build, or ask for kCPU"));
  }
  return {at::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

}  // namespace

DataType::DataType(c10::ScalarType type)
    : value_(static_cast<Value>(std::ranges::find(kScalarTypes, type) - kScalarTypes)) {
  if (value_ == kUnknown) throw Error(CUPOLA_UNSUPPORTED, c10::str("DataType has no value for ", type));
}

c10::ScalarType DataType::scalar_type() const {
  if (value_ == kUnknown) throw Error(CUPOLA_INVALID_ARGUMENT, "DataType::kUnknown is not a type");
  return kScalarTypes[value_];
}

TensorFormat::TensorFormat(c10::MemoryFormat format)
    : value_(format == c10::MemoryFormat::ChannelsLast || format == c10::MemoryFormat::ChannelsLast3d ? kChannelsLast
                                                                                                      : kContiguous) {}

Input::Input(const at::Tensor& example)
    : Input(example.sizes(), example.scalar_type(), example.suggest_memory_format()) {}

Input::Input(const Shape& min, const Shape& opt, const Shape& max, Type dtype, Domain domain, TensorFormat format)
    : min_shape(min), opt_shape(opt), max_shape(max), dtype(dtype), format(format), tensor_domain(std::move(domain)) {
  bridge::check_input(*this);
}

std::ostream& operator<<(std::ostream& out, const DataType& type) {
  return out << (type == DataType::kUnknown ? "unknown" : cupola_dtype_name(bridge::to_cupola(type.scalar_type())));
}

std::ostream& operator<<(std::ostream& out, const TensorFormat& format) {
  return out << (format == TensorFormat::kChannelsLast ? "channels_last" : "contiguous");
}

std::ostream& operator<<(std::ostream& out, const Input& input) {
  out << "Input(" << c10::IntArrayRef(input.min_shape);
  if (input.min_shape != input.max_shape) {
    out << ", " << c10::IntArrayRef(input.opt_shape) << ", " << c10::IntArrayRef(input.max_shape);
  }
  return out << ", " << input.dtype << ", " << input.format << ")";
}

void set_device(int gpu_id) {
  const c10::Device device = gpu(gpu_id);
  c10::impl::VirtualGuardImpl(at::kCUDA).setDevice(device);
}

std::string get_build_info() {
  return c10::str("Cupola ", cupola_version(), ", built for libtorch ", bridge::libtorch_version());
}

void dump_build_info() { std::cout << get_build_info() << '\n'; }

namespace bridge {

Job job_of(const ts::CompileSpec& spec) {
  return {spec.graph_inputs,
          spec.device,
          [&spec](c10::Device device) { return settings_of(spec, device); },
          {spec.atol, spec.rtol}};
}

Settings copy_of(const cupola_settings* settings) {
  Settings copy;
  check(cupola_settings_assign(const_cast<cupola_settings*>(copy.handle()), settings));
  return copy;
}

bool is_set(const Settings& settings, const char* flag) { return settings.get(flag) == "true"; }

std::optional<c10::ScalarType> lowered_precision(const Settings& settings) {
  auto names = nlohmann::json::parse(settings.get("enabled_precisions")).get<std::set<std::string>>();
  if (is_set(settings, "enable_autocast")) {
    const bool is_brain = settings.get("autocast_low_precision_type").find('b') != std::string::npos;
    names.insert(is_brain ? "bfloat16" : "float16");
  }
  if (settings.get("weight_precision") != "null" || names.contains("int8") || names.contains("float8_e4m3fn"))
    return at::kChar;
  if (names.contains("bfloat16")) return at::kBFloat16;
  return names.contains("float16") ? std::optional(at::kHalf) : std::nullopt;
}

void check_input(const Input& input) {
  const auto require = [&](bool holds, const char* need) {
    if (holds) return;
    throw Error(CUPOLA_INVALID_ARGUMENT,
                c10::str("the Input of shapes ", c10::IntArrayRef(input.min_shape), ", ",
                         c10::IntArrayRef(input.opt_shape), ", ", c10::IntArrayRef(input.max_shape), " needs ", need));
  };
  const size_t rank = input.opt_shape.size();
  require(input.min_shape.size() == rank && input.max_shape.size() == rank, "one rank for min, opt and max");
  for (size_t axis = 0; axis < rank; ++axis) {
    const int64_t min = input.min_shape[axis], opt = input.opt_shape[axis];
    require(0 <= min && min <= opt && opt <= input.max_shape[axis], "0 <= min <= opt <= max on each axis");
  }
  require(input.format == TensorFormat::kContiguous || rank == 4 || rank == 5, "four or five axes to be channels-last");
  require(input.name.empty() || input.name.find_first_not_of("0123456789") != std::string::npos,
          "a name that is not a number");
  require(input.tensor_domain.size() == 2 && input.tensor_domain[0] < input.tensor_domain[1],
          "a tensor_domain of {low, high}");
}

c10::Device choose_device(const Device& asked, std::optional<c10::Device> weights) {
  using Type = Device::DeviceType;
  if (asked.device_type == Type::kDLA && !at::hasCUDA()) {
    throw Error(CUPOLA_UNSUPPORTED, "a DLA takes its tensors from a GPU, and there is none");
  }
  if (asked.device_type == Type::kAuto && asked.gpu_id == 0) {
    return weights ? *weights : at::hasCUDA() ? c10::impl::VirtualGuardImpl(at::kCUDA).getDevice() : at::kCPU;
  }
  const c10::Device device = asked.device_type == Type::kCPU ? at::kCPU : gpu(asked.gpu_id);
  if (weights && *weights != device) {
    throw Error(CUPOLA_INVALID_ARGUMENT, c10::str("the spec asks for ", device, ", but the module is on ", *weights,
                                                  "; move it with to() first"));
  }
  return device;
}

void add_batch(const Settings& settings, cupola_batch_use use, const std::vector<at::Tensor>& inputs) {
  const auto on_host = c10::fmap(inputs, [](const at::Tensor& input) { return input.cpu().resolve_neg(); });
  const std::vector<cupola_tensor> views = c10::fmap(on_host, view_of);
  check(cupola_settings_add_batch(const_cast<cupola_settings*>(settings.handle()), use, views.data(), views.size()));
}

static void apply_calibrator(const ptq::Calibrator& calibrator, Settings& settings) {
  if (!lowered_precision(settings)) {
    throw Error(CUPOLA_INVALID_ARGUMENT, "a calibrator has no use unless enabled_precisions has a lower precision");
  }
  settings.set("calibration_algorithm", calibrator.algorithm);
  const std::string& path = calibrator.cache_path;
  if (!path.empty()) settings.set("calibration_cache_file", nlohmann::json(path).dump());
  std::error_code ignored;
  const bool is_cached =
      calibrator.use_cache && std::filesystem::exists(std::u8string(path.begin(), path.end()), ignored);
  if (is_cached || !calibrator.read) return;
  bool is_empty = true;
  calibrator.read([&](const std::vector<at::Tensor>& inputs) {
    add_batch(settings, CUPOLA_BATCH_CALIBRATION, inputs);
    is_empty = false;
  });
  if (is_empty) throw Error(CUPOLA_INVALID_ARGUMENT, "the calibration data is empty: its loader gave no batch");
}

Settings settings_of(const ts::CompileSpec& spec, c10::Device device) {
  Settings settings = settings_on(device);
  const auto set = [&](const char* name, const nlohmann::json& value) { settings.set(name, value.dump()); };
  // The core warns of, or refuses, any value of these, so only a changed one goes to it.
  const auto set_if_changed = [&]<class T>(const char* name, T ts::CompileSpec::*field) {
    if (spec.*field != ts::CompileSpec().*field) set(name, spec.*field);
  };
  // The backend decides which of the others have an effect.
  for (const auto& [name, value] : spec.settings) {
    if (name == "backend") settings.set(name, value);
  }
  if (spec.device.device_type == Device::DeviceType::kDLA) {
    set("dla_core", spec.device.dla_core);
    set("allow_gpu_fallback", spec.device.allow_gpu_fallback);
  }
  std::vector<std::string> precisions, operators;
  for (const DataType type : spec.enabled_precisions)
    precisions.emplace_back(cupola_dtype_name(to_cupola(type.scalar_type())));
  for (std::string name : spec.torch_executed_ops) {
    if (const size_t colons = name.find("::"); colons != name.npos) name.replace(colons, 2, ".");
    operators.push_back(std::move(name));
  }
  set("enabled_precisions", precisions);
  set("torch_executed_ops", operators);
  set("torch_executed_modules", spec.torch_executed_modules);
  set("disable_tf32", spec.disable_tf32);
  set("allow_tf32_conv", libtorch_allows_tf32_conv());
  set("allow_tf32_matmul", libtorch_allows_tf32_matmul());
  set("debug", spec.debug);
  set("check", spec.check);
  set("workspace_size", spec.workspace_size);
  set("require_full_compilation", spec.require_full_compilation);
  set("min_block_size", spec.min_block_size);
  if (spec.capability != EngineCapability::kSTANDARD) {
    set("engine_capability", spec.capability == EngineCapability::kSAFETY ? "safety" : "dla_standalone");
  }
  set_if_changed("sparse_weights", &ts::CompileSpec::sparse_weights);
  set_if_changed("refit", &ts::CompileSpec::refit);
  set_if_changed("truncate_long_and_double", &ts::CompileSpec::truncate_long_and_double);
  set_if_changed("allow_shape_tensors", &ts::CompileSpec::allow_shape_tensors);
  set_if_changed("num_avg_timing_iters", &ts::CompileSpec::num_avg_timing_iters);
  set_if_changed("dla_sram_size", &ts::CompileSpec::dla_sram_size);
  set_if_changed("dla_local_dram_size", &ts::CompileSpec::dla_local_dram_size);
  set_if_changed("dla_global_dram_size", &ts::CompileSpec::dla_global_dram_size);
  if (spec.ptq_calibrator) apply_calibrator(*spec.ptq_calibrator, settings);
  for (const auto& [name, value] : spec.settings) settings.set(name, value);
  return settings;
}

}  // namespace bridge
}  // namespace cupola
