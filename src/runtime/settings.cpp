#include "runtime/settings.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <numeric>

#include "ir/dtype.hpp"
#include "ir/error.hpp"
#include "platform/log.hpp"
#include "platform/system.hpp"
#include "runtime/backends.hpp"

namespace cupola {
namespace {

using Json = nlohmann::json;

enum class Type : uint8_t { Flag, Count, Text, List, Number, Any };
constexpr std::array<std::string_view, 6> kTypeNames = {"bool", "int", "string", "list", "number", "any"};
constexpr std::array<std::string_view, 6> kTypeDemands = {"true or false",     "a whole number that is not negative",
                                                          "a string",          "a list of strings",
                                                          "a positive number", "anything"};

enum class Effect : uint8_t {
  Core,      // the compiler acts on it
  FrontEnd,  // the Python package acts on it
  None,      // it steers TensorRT, or asks for what is always so
  TensorRt,  // only that backend acts on it
  Missing,   // anything but its default asks for a feature that does not exist yet
};
constexpr std::array<std::string_view, 5> kEffectNames = {"core", "front_end", "none", "tensorrt", "not_available"};

struct Definition {
  std::string_view name;
  Effect effect;
  Type type = Type::Any;
  std::string_view fallback = "null";
  std::string_view help = "";
  void (*check)(Json& value) = nullptr;  // may also put the value in its usual spelling
};

void check_backend(Json& value) {
  if (value != "auto") choose_device(value.get<std::string>(), "");
}

void check_device(Json& value) {
  const std::string name = lower_case(value.get<std::string>());
  value = name == "dla" || name.starts_with("dla:") ? name : device_name(choose_device("auto", name));
}

void check_level(Json& value) {
  if (value > 5) fail(ErrorKind::InvalidArgument, "optimization_level is from 0 to 5, got {}", value.dump());
}

void check_timings(Json& value) {
  if (value >= 1 && value <= 1000) return;
  fail(ErrorKind::InvalidArgument, "num_avg_timing_iters is from 1 to 1000, got {}", value.dump());
}

void check_folder(Json& value) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path_from_utf8(value.get<std::string>()), ignored)) return;
  fail(ErrorKind::InvalidArgument, "a cache is a folder, but {} is a file: name a folder, or a new path", value.dump());
}

void check_precisions(Json& value) {
  for (Json& precision : value) {
    const auto dtype = dtype_spelled(precision.get<std::string>());
    if (!dtype) fail(ErrorKind::InvalidArgument, "enabled_precisions: unknown precision {}", precision.dump());
    precision = name_of(*dtype);
  }
}

void check_percentile(Json& value) {
  if (value >= 50 && value <= 100) return;
  fail(ErrorKind::InvalidArgument, "calibration_percentile is from 50 to 100, got {}", value.dump());
}

void check_half(Json& value) {
  const DType dtype = dtype_spelled(value.get<std::string>()).value_or(DType::F32);
  if (!is_half(dtype))
    fail(ErrorKind::InvalidArgument, "autocast_low_precision_type is float16 or bfloat16, got {}", value.dump());
  value = name_of(dtype);
}

void check_weights(Json& value) {
  const std::string name = lower_case(value.get<std::string>());
  const bool four_bits = name == "int4" || name == "i4" || name == "torch.int4";
  if (!four_bits && dtype_spelled(name) != DType::I8)
    fail(ErrorKind::InvalidArgument, "weight_precision is int8 or int4, got {}", value.dump());
  value = four_bits ? "int4" : "int8";
}

void check_algorithm(Json& value) {
  const std::string name = lower_case(value.get<std::string>());
  value = name == "minmax" || name == "min-max" ? "min_max" : name;
  if (value == "min_max" || value == "percentile" || value == "entropy") return;
  fail(ErrorKind::InvalidArgument, "calibration_algorithm is min_max, percentile or entropy, got '{}'", name);
}

void check_capability(Json& value) {
  const std::string name = lower_case(value.get<std::string>());
  value = "standard";
  if (name.ends_with("standard") || name.ends_with("default")) return;
  fail(ErrorKind::Unsupported,
       "engine_capability '{}': Cupola builds only standard engines. For others, give an "
       "ONNX export to TensorRT's trtexec",
       name);
}

constexpr std::string_view kNeverNarrowed = "64-bit types run as they are.";

using enum Effect;
using enum Type;

constexpr Definition kDefinitions[] = {
    // NOLINT(modernize-avoid-c-arrays): its length is that of the list
    {"backend", Core, Text, R"("auto")",
     "auto, cuda, cpu or tensorrt. auto follows the device, or takes a GPU if there is one.", check_backend},
    {"device", Core, Text, "null", "cpu, cuda, cuda:<number>, or for TensorRT dla:<number>.", check_device},
    {"enabled_precisions", Core, List, R"(["float32"])",
     "Types that the model may be lowered to: float16, bfloat16, int8 or float8_e4m3fn.", check_precisions},
    {"disable_tf32", Core, Flag, "false", "Never use TF32 for float32 work."},
    {"allow_tf32_conv", Core, Flag, "true", "As torch.backends.cudnn.allow_tf32."},
    {"allow_tf32_matmul", Core, Flag, "false", "As torch.backends.cuda.matmul.allow_tf32."},
    {"optimization_level", Core, Count, "3",
     "0 times nothing; 1 and 2 time each kernel alone; 3 to 5 also time the best in the whole engine.", check_level},
    {"num_avg_timing_iters", Core, Count, "1", "How often each tactic is timed. The mean decides.", check_timings},
    {"workspace_size", Core, Count, "0", "The most scratch bytes that a kernel may need at the tuned sizes; 0 is any."},
    {"cache_built_engines", Core, Flag, "true", "Write compiled kernels and tuning results to the cache."},
    {"reuse_cached_engines", Core, Flag, "true", "Read compiled kernels and tuning results from the cache."},
    {"engine_cache_dir", Core, Text, "null", "The cache's folder, in place of CUPOLA_CACHE_DIR.", check_folder},
    {"engine_cache_size", Core, Count, "null", "The cache's limit in bytes, in place of CUPOLA_CACHE_SIZE."},
    {"timing_cache_path", Core, Text, "null", "A folder of their own for the tuning results.", check_folder},
    {"require_full_compilation", Core, Flag, "false", "Refuse a model of which PyTorch would run any part."},
    {"min_block_size", Core, Count, "5", "In a partly compiled model, the fewest operators that get an engine."},
    {"torch_executed_ops", Core, List, "[]", "Operators to leave to PyTorch, such as aten.add or aten.add.Tensor."},
    {"torch_executed_modules", Core, List, "[]", "Modules to leave to PyTorch, by path or by class."},
    {"debug", Core, Flag, "false", "Log at the debug level while compiling."},

    {"accuracy_budget", Core, Number, "null",
     "The relative error that lower precision may cost; 0.1 for 8 bits or fewer."},
    {"weight_precision", Core, Text, "null", "int8 or int4: narrows the weights of matmuls alone.", check_weights},
    {"calibration_algorithm", Core, Text, R"("min_max")", "min_max, percentile or entropy.", check_algorithm},
    {"calibration_percentile", Core, Number, "99.99", "The share of values that percentile keeps.", check_percentile},
    {"calibration_cache_file", Core, Text, "null", "Keeps what calibration finds, for a compile that has no data."},
    {"use_calibration_cache", Core, Flag, "false",
     "Take the ranges from that file, if it exists, even where there is data."},
    {"enable_autocast", Core, Flag, "false", "Run a float32 model in 16 bits wherever that is safe."},
    {"autocast_low_precision_type", Core, Text, "null", "float16 or bfloat16, for enable_autocast.", check_half},
    {"autocast_excluded_nodes", Core, List, "[]", "Modules, or patterns of module and node names, to keep in float32."},
    {"autocast_excluded_ops", Core, List, "[]", "Operators to keep in float32."},
    {"autocast_max_output_threshold", Core, Number, "512", "A value that is seen above this stays in float32."},

    {"calibrator", FrontEnd, Any, "null", "An iterable of inputs, or a calibrator from cupola.ptq."},
    {"autocast_calibration_dataloader", FrontEnd, Any, "null", "The same as calibrator."},
    {"check", FrontEnd, Flag, "true", "Compare the engine with PyTorch on the example inputs."},
    {"dryrun", FrontEnd, Flag, "false", "Report what would be compiled, and build nothing."},
    {"input_signature", FrontEnd, Any, "null", "Nested inputs, in place of inputs."},
    {"immutable_weights", FrontEnd, Flag, "true",
     "For torch.compile. Every other engine can be refitted, whatever it is."},
    {"refit", FrontEnd, Flag, "false", "Never needed: every engine can be refitted."},

    {"custom_engine_cache", Missing, Any, "null", "The cache is a folder: set engine_cache_dir."},
    {"strip_engine_weights", Missing, Flag, "false", "An engine file always holds its weights."},
    {"enable_weight_streaming", Missing, Flag, "false", "All weights stay on the device."},

    {"dla_core", TensorRt, Count, "null", "The DLA core to run on, in place of the GPU."},
    {"allow_gpu_fallback", TensorRt, Flag, "false", "Layers that a DLA lacks run on the GPU."},
    {"dla_sram_size", TensorRt, Count, "null", "Bytes of a DLA's own memory; a power of two."},
    {"dla_local_dram_size", TensorRt, Count, "null", "Bytes for a DLA's activations; a power of two."},
    {"dla_global_dram_size", TensorRt, Count, "null", "Bytes for a DLA's weights; a power of two."},
    {"sparse_weights", TensorRt, Flag, "false", "Use sparse kernels for weights that have 2:4 sparsity."},
    {"hardware_compatible", TensorRt, Flag, "false", "Build a plan for every GPU from Ampere on."},
    {"max_aux_streams", TensorRt, Count, "null", "The most streams to use beside the caller's."},

    {"use_fp32_acc", None, Flag, "false", "Sums always accumulate in float32."},
    {"truncate_double", None, Flag, "false", kNeverNarrowed},
    {"truncate_long_and_double", None, Flag, "false", kNeverNarrowed},
    {"engine_capability", None, Text, R"("standard")", "Only standard is accepted.", check_capability},
    {"allow_shape_tensors", None},
    {"assume_dynamic_shape_support", None},
    {"attn_bias_is_causal", None},
    {"autocast_max_depth_of_reduction", None},
    {"cpu_memory_budget", None},
    {"decompose_attention", None},
    {"disabled_constant_fold_exclusions", None},
    {"dynamically_allocate_resources", None},
    {"enable_experimental_decompositions", None},
    {"enable_resource_partitioning", None},
    {"fallback_data_dependent_ops", None},
    {"l2_limit_for_tiling", None},
    {"lazy_engine_init", None},
    {"offload_module_to_cpu", None},
    {"pass_through_build_failures", None},
    {"refit_identical_engine_weights", None},
    {"tiling_optimization_level", None},
    {"use_complex_decomposition", None},
    {"use_distributed_mode_trace", None},
    {"use_explicit_typing", None},
    {"use_fast_partitioner", None},
    {"use_python_runtime", None},
    {"version_compatible", None},
};

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

const Definition& definition_of(std::string_view name) {
  const auto* found = std::ranges::find(kDefinitions, name, &Definition::name);
  if (found != std::end(kDefinitions)) return *found;
  // A name that holds the whole of what was typed, as "workspace_size" does "workspace", is the likelier one.
  const auto* nearest = std::ranges::min_element(kDefinitions, {}, [&](const Definition& definition) {
    return std::pair(definition.name.find(name) == std::string_view::npos, edit_distance(name, definition.name));
  });
  fail(ErrorKind::InvalidArgument, "unknown setting '{}'; did you mean '{}'?", name, nearest->name);
}

Json parse_value(const Definition& definition, std::string_view text) {
  Json value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (value.is_null()) return value;
  if (value.is_discarded() || (definition.type == Text && value.is_number())) value = text;
  if (definition.type == List && value.is_string()) value = Json::array({value});
  const auto is_string = [](const Json& element) { return element.is_string(); };
  const std::array<bool, 6> fits = {value.is_boolean(),
                                    value.is_number_unsigned() && value.get<int64_t>() >= 0,
                                    value.is_string(),
                                    value.is_array() && std::all_of(value.begin(), value.end(), is_string),
                                    value.is_number() && value > 0,
                                    true};
  const auto type = static_cast<size_t>(definition.type);
  if (!fits.at(type)) {
    fail(ErrorKind::InvalidArgument, "setting '{}': expected {}, got {}", definition.name, kTypeDemands.at(type), text);
  }
  if (definition.check != nullptr) definition.check(value);
  return value;
}

void mention_once(const Definition& definition) {
  static std::array<std::atomic_flag, std::size(kDefinitions)> mentioned;
  if (!logs(LogLevel::Warning) || mentioned.at(&definition - kDefinitions).test_and_set()) return;
  std::string_view why = definition.help.empty() ? "It steers only Torch-TensorRT." : definition.help;
  if (definition.effect == TensorRt) why = "It steers only the backend tensorrt.";
  log(LogLevel::Warning, fmt::format("setting '{}' has no effect. {}", definition.name, why));
}

}  // namespace

void Settings::set(std::string_view name, std::string_view value) {
  const Definition& definition = definition_of(name);
  const Json fallback = Json::parse(definition.fallback);
  Json parsed = parse_value(definition, value);
  if (parsed.is_null()) parsed = fallback;
  if (definition.effect == Missing && parsed != fallback) {
    fail(ErrorKind::Unsupported, "setting '{}' is not available yet. {}", name, definition.help);
  }
  // A DLA is never passed over: without TensorRT it is an error, when the engine is built.
  const bool is_idle = definition.effect == TensorRt && name != "dla_core" && text("backend") != "tensorrt";
  if ((definition.effect == None || is_idle) && parsed != fallback) mention_once(definition);
  if (name == "device" && parsed.is_string() && parsed.get<std::string>().starts_with("dla")) {
    const std::string core = parsed.get<std::string>().substr(3);
    if (!core.empty() || json("dla_core") == "null") set("dla_core", core.empty() ? "0" : core.substr(1));
    parsed = "cuda:0";
  }
  values_[std::string(name)] = parsed.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string Settings::json(std::string_view name) const {
  const auto value = values_.find(name);
  return value != values_.end() ? value->second : std::string(definition_of(name).fallback);
}

bool Settings::flag(std::string_view name) const { return Json::parse(json(name)).get<bool>(); }

int64_t Settings::count(std::string_view name) const { return Json::parse(json(name)).get<int64_t>(); }

std::string Settings::text(std::string_view name) const {
  const Json value = Json::parse(json(name));
  return value.is_null() ? "" : value.get<std::string>();
}

std::vector<std::string> Settings::list(std::string_view name) const {
  return Json::parse(json(name)).get<std::vector<std::string>>();
}

std::string describe_settings() {
  Json table = Json::array();
  for (const Definition& definition : kDefinitions) {
    Json& row = table.emplace_back();
    row["name"] = definition.name;
    row["type"] = kTypeNames.at(static_cast<size_t>(definition.type));
    row["default"] = Json::parse(definition.fallback);
    row["effect"] = kEffectNames.at(static_cast<size_t>(definition.effect));
    row["help"] = definition.help;
  }
  return table.dump();
}

}  // namespace cupola
