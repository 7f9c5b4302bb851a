#include "compile.hpp"

#include <c10/core/GradMode.h>
#include <cupola/precision.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/passes/freeze_module.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <cupola/onnx.hpp>
#include <numeric>
#include <ranges>

#include "assemble.hpp"
#include "block_export.hpp"
#include "check.hpp"
#include "evaluator.hpp"
#include "fused_attention.hpp"
#include "own_tensors.hpp"
#include "signature.hpp"

namespace cupola {
namespace bridge {
namespace {

// A scripted module reads the flag, and a traced one has it in the arguments of its operators.
bool depends_on_training(jit::Block* block) {
  return std::ranges::any_of(block->nodes().begin(), block->nodes().end(), [](jit::Node* node) {
    const auto takes = [schema = node->maybeSchema()](const char* name) {
      return schema && schema->argumentIndexWithName(name);
    };
    return (node->kind() == c10::prim::GetAttr && node->s(c10::attr::name) == "training") || takes("train") ||
           takes("training") || takes("use_input_stats") || std::ranges::any_of(node->blocks(), depends_on_training);
  });
}

bool calls(jit::Block* block, const std::string& method) {
  return std::ranges::any_of(block->nodes().begin(), block->nodes().end(), [&](jit::Node* node) {
    return (node->kind() == c10::prim::CallMethod && node->s(c10::attr::name) == method) ||
           std::ranges::any_of(node->blocks(), [&](jit::Block* inner) { return calls(inner, method); });
  });
}

bool writes_anything(jit::Block* block) {
  return std::ranges::any_of(block->nodes().begin(), block->nodes().end(), [](jit::Node* node) {
    return node->kind() == c10::prim::SetAttr || (node->maybeSchema() && node->schema().is_mutable()) ||
           std::ranges::any_of(node->blocks(), writes_anything);
  });
}

jit::Module frozen_copy(const jit::Module& module, const std::string& method) {
  require_registration();
  if (!module.find_method(method)) throw Error(CUPOLA_INVALID_ARGUMENT, "the module has no method '" + method + "'");
  if (module.hasattr("training") && module.is_training()) {
    const std::shared_ptr<jit::Graph> graph = module.get_method(method).graph()->copy();
    jit::Inline(*graph);
    if (depends_on_training(graph->block())) {
      throw Error(CUPOLA_INVALID_ARGUMENT,
                  "the module is in training mode; call eval() first, and before it is traced");
    }
    jit::Module in_eval_mode = module.clone(/*inplace=*/true);
    in_eval_mode.eval();
    return frozen_copy(in_eval_mode, method);
  }
  std::vector<std::string> kept;
  for (const jit::Method& each : module.get_methods()) {
    // A private helper, such as ResNet's _forward_impl, would keep a second copy of every weight.
    const bool is_helper =
        each.name().starts_with('_') && calls(module.get_method(method).graph()->block(), each.name());
    if (!is_helper) kept.push_back(each.name());
  }
  return jit::freeze_module(module, kept);
}

// The largest floating-point constant, which says where the module is and what it computes in.
void find_main_weight(jit::Block* block, at::Tensor& largest) {
  for (jit::Node* node : block->nodes()) {
    for (jit::Block* inner : node->blocks()) find_main_weight(inner, largest);
    if (node->kind() != c10::prim::Constant) continue;
    const TermRef held = constant(jit::toIValue(node->output()).value());
    for (const TermRef& term : held->items.value_or(Terms{held})) {
      if (!term->is_tensor() || term->axes.empty() || !term->tensor().is_floating_point()) continue;
      if (!largest.defined() || term->tensor().numel() > largest.numel()) largest = term->tensor();
    }
  }
}

at::TensorOptions usual_options(const jit::Module& module, jit::Graph& graph, const Device& asked) {
  at::Tensor weight;
  for (const at::Tensor& unfrozen : module.parameters()) {
    if (!weight.defined() && unfrozen.is_floating_point()) weight = unfrozen;
  }
  find_main_weight(graph.block(), weight);
  if (!weight.defined()) return at::device(choose_device(asked)).dtype(at::kFloat);
  return at::device(choose_device(asked, weight.device())).dtype(weight.dtype());
}

// One method of a frozen copy of a module, specialised to a spec's inputs.
struct Frozen {
  Frozen(const jit::Module& original, const std::string& name, const Job& job, bool converts)
      : module(frozen_copy(original, name)),
        source(module.get_method(name).graph()),
        usual(usual_options(module, *source, job.device)),
        signature(module.get_method(name).function().getSchema(), job.inputs, usual, converts, method) {
    const c10::NoGradGuard no_grad;
    const KeptGenerators generators(usual.device());
    const std::shared_ptr<jit::Graph> plain = without_fused_attention(*source);
    const auto may_change_it = [&](const jit::Method& other) {
      return other.name() != name && (!other.name().starts_with('_') || writes_anything(other.graph()->block()));
    };
    const c10::IValue self =
        std::ranges::any_of(module.get_methods(), may_change_it) ? c10::IValue() : c10::IValue(module._ivalue());
    for (const TermRef& result : Evaluator(plain, self, method).run(plain->block(), signature.arguments())) {
      method.graph->registerOutput(method.value_of(*result));
    }
    jit::EliminateDeadCode(method.graph);
    if (logging::get_reportable_log_level() >= logging::kGRAPH) logging::log(logging::kGRAPH, method.graph->toString());
  }

  jit::Module module;
  std::shared_ptr<jit::Graph> source;
  at::TensorOptions usual;
  Specialised method;
  Signature signature;
};

// A float32 module may be given float16 inputs. Where it cannot take them as they are, they are converted on entry.
std::unique_ptr<Frozen> freeze(const jit::Module& module, const std::string& method, const Job& job) {
  try {
    return std::make_unique<Frozen>(module, method, job, false);
  } catch (const Error& as_they_are) {
    if (as_they_are.status() != CUPOLA_INVALID_ARGUMENT) throw;
    try {
      return std::make_unique<Frozen>(module, method, job, true);
    } catch (const Error&) {
      throw as_they_are;
    }
  }
}

// What the core looks for overflow on, where it has no calibration data.
void add_example(const Settings& settings, const Signature& signature) {
  std::vector<at::Tensor> tensors;
  signature.example_call(&Input::opt_shape, 0,
                         [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor.cpu()); });
  add_batch(settings, CUPOLA_BATCH_EXAMPLE, tensors);
}

// A node names the functions that it was inlined from by raw pointers, and freezing destroys some of those. The
// interpreter would follow them to report an error.
void forget_callers(jit::Block* block, jit::Function& survivor) {
  for (jit::Node* node : block->nodes()) {
    if (node->callstack())
      node->setCallStack(c10::make_intrusive<jit::InlinedCallStack>(&survivor, node->sourceRange()));
    for (jit::Block* inner : node->blocks()) forget_callers(inner, survivor);
  }
}

jit::Function& define_forward(const jit::Module& module, const std::shared_ptr<jit::Graph>& graph) {
  const c10::QualifiedName name(*module.type()->name(), "forward");
  const auto unit = module._ivalue()->compilation_unit();
  if (module.find_method("forward")) {
    module.type()->unsafeRemoveMethod("forward");
    unit->unsafeRemoveMethod(name);
  }
  jit::Function* function = unit->create_function(name, graph);
  module.type()->addMethod(function);
  return *function;
}

// The index of the port of each name.
std::vector<size_t> port_order(const std::vector<cupola_port>& ports, const std::vector<std::string>& names) {
  const auto known = c10::fmap(ports, [](const cupola_port& port) { return std::string(port.name); });
  std::vector<size_t> order(ports.size());
  std::iota(order.begin(), order.end(), 0);
  if (names.empty()) return order;
  if (!std::ranges::is_permutation(names, known)) {
    throw Error(CUPOLA_INVALID_ARGUMENT, c10::str("the names (", c10::Join(", ", names), ") are not the engine's: (",
                                                  c10::Join(", ", known), ")"));
  }
  return c10::fmap(names,
                   [&](const std::string& name) -> size_t { return std::ranges::find(known, name) - known.begin(); });
}

}  // namespace

jit::Module module_of(Engine engine, const std::vector<std::string>& input_names,
                      const std::vector<std::string>& output_names) {
  require_registration();
  const std::vector<size_t> input_order = port_order(engine.inputs(), input_names);
  const std::vector<size_t> output_order = port_order(engine.outputs(), output_names);
  jit::Module module("__torch__.CupolaModule");
  module.register_attribute("training", c10::BoolType::get(), false);
  const auto graph = std::make_shared<jit::Graph>();
  graph->addInput("self")->setType(module.type());
  std::vector<jit::Value*> inputs(input_order.size());
  for (const size_t index : input_order) inputs[index] = graph->addInput(c10::str("input_", index));
  const auto results = insert_engine(module, *graph, std::move(engine), inputs);
  const auto outputs = c10::fmap(output_order, [&](size_t index) { return results[index]; });
  graph->registerOutput(outputs.size() == 1 ? outputs[0] : graph->insertNode(graph->createTuple(outputs))->output());
  define_forward(module, graph);
  return module;
}

jit::Module compile_method(const jit::Module& module, const std::string& method, const Job& job) {
  const c10::NoGradGuard no_grad;
  // The caller's autocast does not apply to engines, so it must not to the runs that they are made from.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const std::unique_ptr<Frozen> frozen = freeze(module, method, job);
  const c10::Device device = frozen->usual.device();
  const Settings settings = job.settings(device);
  if (lowered_precision(settings)) add_example(settings, frozen->signature);
  insert_engines(frozen->method, frozen->module, job, settings, device);
  c10::FunctionSchema schema = frozen->signature.restore_nesting();
  jit::Function& forward = define_forward(frozen->module, frozen->method.graph).setSchema(std::move(schema));
  forget_callers(frozen->source->block(), forward);
  for (const jit::Method& kept : frozen->module.get_methods()) forget_callers(kept.graph()->block(), forward);
  if (!frozen->module.hasattr("training")) frozen->module.register_attribute("training", c10::BoolType::get(), false);
  copy_tensors(frozen->module);
  if (is_set(settings, "check")) {
    if (job.progress && job.progress(job.user, "checking against libtorch", 0, 1) != 0) {
      throw Error(CUPOLA_CANCELLED, "a callback cancelled the call");
    }
    check_accuracy(frozen->module, frozen->source, frozen->signature, settings, job.tolerance, device);
  }
  return frozen->module;
}

std::string convert_method(const jit::Module& module, const std::string& method, const Job& job) {
  Job whole = job;
  whole.settings = [&](c10::Device device) {
    Settings settings = job.settings(device);
    settings.set("require_full_compilation", "true");
    return settings;
  };
  const jit::Module compiled = compile_method(module, method, whole);
  for (const c10::IValue& attribute : compiled._ivalue()->slots() | std::views::reverse) {
    if (attribute.isCustomClass()) return serialize_native(attribute.toCustomClass<ScriptEngine>()->engine());
  }
  throw Error(CUPOLA_INTERNAL_ERROR, "the compiled method has no engine");
}

std::string inspect_method(const jit::Module& module, const std::string& method, const Job& job) {
  const std::unique_ptr<Frozen> frozen = freeze(module, method, job);
  return export_block(frozen->method, frozen->method.graph->block())
      .program.inspect({job.settings(frozen->usual.device())});
}

}  // namespace bridge

namespace torchscript {

torch::jit::Module compile(const torch::jit::Module& module, const CompileSpec& spec) {
  return bridge::compile_method(module, "forward", bridge::job_of(spec));
}

torch::jit::Module compile(const std::string& pt2_path, const CompileSpec& spec) {
  if (!spec.graph_inputs.input_signature.isNone()) {
    throw Error(CUPOLA_INVALID_ARGUMENT, "a .pt2 takes a flat list of Inputs, not an input_signature");
  }
  CompileOptions options{bridge::settings_of(spec, bridge::choose_device(spec.device))};
  for (const Input& input : spec.graph_inputs.inputs) {
    const cupola_dtype type =
        input.dtype == DataType::kUnknown ? cupola_dtype{} : bridge::to_cupola(input.dtype.scalar_type());
    options.inputs.push_back(
        {"", input.min_shape, input.opt_shape, input.max_shape, type, input.format == TensorFormat::kChannelsLast});
  }
  return bridge::module_of(Program::load(pt2_path).compile(options), {}, {});
}

bool check_method_operator_support(const torch::jit::Module& module, const std::string& method) {
  const auto unknown =
      bridge::unknown_operators(bridge::frozen_copy(module, method).get_method(method).graph()->block());
  if (!unknown.empty()) logging::log(logging::kWARNING, "Cupola has no lowering for " + c10::Join(", ", unknown));
  return unknown.empty();
}

std::string convert_method_to_trt_engine(const torch::jit::Module& module, const std::string& method,
                                         const CompileSpec& spec) {
  return bridge::convert_method(module, method, bridge::job_of(spec));
}

torch::jit::Module embed_engine_in_new_module(const std::string& engine, Device device,
                                              const std::vector<std::string>& input_names,
                                              const std::vector<std::string>& output_names) {
  Settings settings = bridge::settings_on(bridge::choose_device(device));
  if (device.device_type == Device::DeviceType::kDLA) {
    settings.set("backend", "tensorrt").set("dla_core", std::to_string(device.dla_core));
  }
  return bridge::module_of(Engine::deserialize(engine, settings), input_names, output_names);
}

}  // namespace torchscript
}  // namespace cupola
