#include "runtime/tensorrt_engine.hpp"

#include <algorithm>
#include <array>

#include "backends/tensorrt/graphs.hpp"
#include "backends/tensorrt/library.hpp"
#include "ir/error.hpp"
#include "onnx/export.hpp"
#include "onnx/limits.hpp"
#include "plan/evaluate.hpp"
#include "platform/cache.hpp"
#include "platform/log.hpp"

namespace cupola {
namespace {

constexpr std::string_view kPlanMagic = "ftrt";
// They are stored with a plan, so that it is built again in the same way for other weights or another GPU.
constexpr std::array kBuildSettings = {
    "allow_gpu_fallback",  "dla_core",        "dla_global_dram_size", "dla_local_dram_size", "dla_sram_size",
    "hardware_compatible", "max_aux_streams", "num_avg_timing_iters", "optimization_level",  "sparse_weights",
    "workspace_size"};

bool is_product(const Node& node) {
  return node.prim == Prim::MatMul || node.prim == Prim::Conv || node.prim == Prim::Attention;
}

bool is_unbounded(const Expr& size) { return size.range().max >= kUnbounded; }

std::optional<int> optional_count(const Settings& settings, std::string_view name) {
  if (settings.json(name) == "null") return std::nullopt;
  return static_cast<int>(std::min<int64_t>(settings.count(name), INT32_MAX));
}

std::string hash_of_weights(const Graph& graph) {
  std::string hashes;
  for (const Node& node : graph.nodes) {
    if (node.prim != Prim::Constant) continue;
    const Tensor& tensor = node.as<ConstantAttr>().tensor;
    hashes += hash_text({reinterpret_cast<const char*>(tensor.data.get()), tensor.bytes()});
  }
  return hash_text(hashes);
}

// All that a plan depends on, but for TensorRT and the GPU, which it checks itself. Settings that were not given stay.
Choices recipe_for(const Graph& graph, const Settings& settings, Choices recipe) {
  const Settings defaults;
  for (const char* name : kBuildSettings) {
    if (settings.json(name) != defaults.json(name)) recipe[name] = settings.json(name);
  }
  recipe["weights"] = hash_of_weights(graph);
  return recipe;
}

Settings settings_in(const Choices& recipe) {
  Settings settings;
  settings.set("backend", kTensorRt);
  for (const char* name : kBuildSettings) {
    if (recipe.contains(name)) settings.set(name, recipe.at(name));
  }
  return settings;
}

tensorrt::BuildOptions options_for(const Blueprint& blueprint, const Settings& settings) {
  const auto bytes = [&](const char* name) {
    return settings.json(name) == "null" ? 0 : static_cast<size_t>(settings.count(name));
  };
  // TensorRT has one switch, where PyTorch has one for convolutions and one for the rest.
  const auto allows_tf32 = [&](const Node& node) {
    if (!is_product(node) || node.dtype != DType::F32) return true;
    return node.prim == Prim::Conv ? blueprint.precision.tf32_conv : blueprint.precision.tf32_matmul;
  };
  tensorrt::BuildOptions options;
  options.tf32 = std::ranges::all_of(blueprint.graph.nodes, allows_tf32);
  options.sparse_weights = settings.flag("sparse_weights");
  options.hardware_compatible = settings.flag("hardware_compatible");
  options.optimization_level = static_cast<int>(settings.count("optimization_level"));
  options.timings = optional_count(settings, "num_avg_timing_iters").value_or(1);
  options.max_aux_streams = optional_count(settings, "max_aux_streams");
  options.workspace_bytes = bytes("workspace_size");
  options.dla_core = optional_count(settings, "dla_core");
  options.allow_gpu_fallback = settings.flag("allow_gpu_fallback");
  options.dla_sram_bytes = bytes("dla_sram_size");
  options.dla_local_dram_bytes = bytes("dla_local_dram_size");
  options.dla_global_dram_bytes = bytes("dla_global_dram_size");
  const auto is_wide = [](const Node& node) { return is_product(node) && node.dtype != DType::F16; };
  if (options.dla_core && std::ranges::any_of(blueprint.graph.nodes, is_wide)) {
    fail(ErrorKind::Unsupported, "a DLA computes in float16: convert the model and its inputs with .half()");
  }
  return options;
}

std::string build(const Blueprint& blueprint, const Settings& settings, Device device, const Progress& progress) {
  const Graph& graph = blueprint.graph;
  if (!graph.alternatives.empty()) {
    fail(ErrorKind::Unsupported,
         "the model takes different branches at different sizes, and a TensorRT plan has one "
         "range: narrow the range of its inputs");
  }
  require_weights_unchanged(graph);
  tensorrt::BuildOptions options = options_for(blueprint, settings);
  options.progress = progress;
  if (progress) progress("exporting to ONNX", 0, 1);
  const onnx::Model model = onnx::export_graph(tensorrt::with_index_flag(graph), make_evaluator(backend_for(kHost)));
  for (const onnx::Wire& input : model.main.inputs) {
    const std::string& name = model.names.at(input.id);
    if (std::ranges::any_of(input.shape, is_unbounded)) {
      fail(ErrorKind::InvalidArgument, "TensorRT needs the largest shape of input '{}': give it a range", name);
    }
    if (std::ranges::all_of(input.shape, &Expr::is_constant)) continue;
    tensorrt::SizeRange& range = options.ranges[name];
    range.opt = evaluate(input.shape, graph.size_hints());
    for (const Expr& size : input.shape) {
      range.min.push_back(std::max<int64_t>(size.range().min, 0));
      range.max.push_back(size.range().max);
    }
  }
  return tensorrt::build_plan(model, options, device.index);
}

// A file that was compiled for TensorRT uses it wherever it can, and elsewhere runs from its graph.
bool uses_tensorrt(const Blueprint& blueprint, const Settings& settings, Device device) {
  const Graph& graph = blueprint.graph;
  if (settings.text("backend") == kTensorRt) return !graph.outputs.empty() || !graph.updates.empty();
  if (!blueprint.plans.contains(std::string(kTensorRt))) return false;
  const bool is_free = settings.text("backend") == "auto" && device.type == CUPOLA_DEVICE_CUDA;
  if (tensorrt::is_outline(graph)) {
    if (is_free) return true;
    fail(ErrorKind::Unsupported, "the engine holds only a TensorRT plan, which needs a GPU and the tensorrt backend");
  }
  try {
    if (is_free) tensorrt::library();
    return is_free;
  } catch (const Error& error) {
    log(LogLevel::Warning, fmt::format("the engine was compiled for TensorRT, but runs without it. {}", error.what()));
    return false;
  }
}

}  // namespace

void check_tensorrt_settings(const Settings& settings) {
  if (settings.text("backend") == kTensorRt) {
    tensorrt::library();
  } else if (settings.json("dla_core") != "null") {
    fail(ErrorKind::Unsupported, "only TensorRT runs on a DLA: ask for the backend tensorrt too");
  }
}

std::string tensorrt_obstacle(const Graph& graph, NodeId first) {
  if (const auto refusal = onnx::find_refusal(graph, first)) return "TensorRT cannot express " + refusal->what;
  for (const Node& node : std::span(graph.nodes).subspan(first)) {
    if (std::ranges::any_of(node.shape, is_unbounded)) return "TensorRT needs the largest size, and it has none";
  }
  return "";
}

std::optional<Graph> tensorrt_graph(Blueprint& blueprint, const Settings& settings, Device device,
                                    const Progress& progress) {
  if (!uses_tensorrt(blueprint, settings, device)) return std::nullopt;
  const Graph& graph = blueprint.graph;
  TunedPlan& stored = blueprint.plans[std::string(kTensorRt)];
  const Choices recipe = recipe_for(graph, settings, stored.choices);
  const Settings chosen = settings_in(recipe);
  const auto load = [&] {
    if (stored.binaries.empty()) fail(ErrorKind::BadFile, "the engine's TensorRT plan is missing");
    auto executor = tensorrt::load_plan(stored.binaries[0].image, device.index, optional_count(chosen, "dla_core"));
    return tensorrt::graph_around(graph, std::move(executor), onnx::port_names(graph, {}));
  };
  if (tensorrt::is_outline(graph)) return load();
  try {
    if (recipe == stored.choices) return load();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::BadFile) throw;
    log(LogLevel::Info, fmt::format("the engine's TensorRT plan is being built again. {}", error.what()));
  }
  stored = {recipe, {}, {{"plan", build(blueprint, chosen, device, progress)}}};
  return load();
}

const std::string* tensorrt_plan_of(const Engine& engine) {
  for (const Step& step : engine.plan().schedule().steps) {
    const auto* core = std::get_if<PluginCore>(&step.group.core);
    if (core == nullptr || core->call->plugin->name != tensorrt::kPluginName) continue;
    return &engine.blueprint().plans.at(std::string(kTensorRt)).binaries.at(0).image;
  }
  return nullptr;
}

std::string backend_name_of(const Engine& engine) {
  return tensorrt_plan_of(engine) != nullptr ? std::string(kTensorRt) : engine.backend().name();
}

Blueprint read_engine_or_plan(const MappedFile& file, std::string_view name, const Settings& settings) {
  if (!file.text().starts_with(kPlanMagic)) return read_engine_file(file, name);
  try {
    tensorrt::library();
    const Device device = choose_device(kTensorRt, settings.text("device"));
    const auto executor = tensorrt::load_plan(file.text(), device.index, optional_count(settings, "dla_core"));
    Blueprint blueprint{tensorrt::outline_of(executor->tensors())};
    blueprint.plans[std::string(kTensorRt)] = {
        recipe_for(blueprint.graph, settings, {}), {}, {{"plan", std::string(file.text())}}};
    return blueprint;
  } catch (const Error& error) {
    fail(error.kind(), "cannot load {}, which is a TensorRT plan: {}", name, error.what());
  }
}

}  // namespace cupola
