#include <c10/core/GradMode.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/passes/freeze_module.h>

#include <numeric>

#include "assemble.hpp"
#include "block_export.hpp"
#include "evaluator.hpp"
#include "signature.hpp"
#include "spec.hpp"

namespace cupola {
namespace bridge {
namespace {

jit::Module frozen_copy(const jit::Module& module, const std::string& method) {
  register_with_torch();
  if (!module.find_method(method)) throw Error(CUPOLA_INVALID_ARGUMENT, "the module has no method '" + method + "'");
  if (module.hasattr("training") && module.is_training()) {
    throw Error(CUPOLA_INVALID_ARGUMENT, "the module is in training mode; call eval() on it first");
  }
  return jit::freeze_module(module,
                            c10::fmap(module.get_methods(), [](const jit::Method& kept) { return kept.name(); }));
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

at::TensorOptions usual_options(jit::Graph& graph, const Device& asked) {
  at::Tensor weight;
  find_main_weight(graph.block(), weight);
  if (!weight.defined()) return at::device(choose_device(asked)).dtype(at::kFloat);
  return at::device(choose_device(asked, weight.device())).dtype(weight.dtype());
}

// One method of a frozen copy of a module, specialised to a spec's inputs.
struct Frozen {
  Frozen(const jit::Module& original, const std::string& name, const ts::CompileSpec& spec)
      : module(frozen_copy(original, name)),
        source(module.get_method(name).graph()),
        usual(usual_options(*source, spec.device)),
        signature(module.get_method(name).function().getSchema(), spec.graph_inputs, usual, method) {
    const c10::NoGradGuard no_grad;
    for (const TermRef& result : Evaluator(source, method).run(source->block(), signature.arguments())) {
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

jit::Module module_of(Engine engine, const std::vector<std::string>& input_names,
                      const std::vector<std::string>& output_names) {
  register_with_torch();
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

}  // namespace
}  // namespace bridge

namespace torchscript {

torch::jit::Module compile(const torch::jit::Module& module, const CompileSpec& spec) {
  bridge::Frozen frozen(module, "forward", spec);
  bridge::insert_engines(frozen.method, frozen.module, spec, frozen.usual.device());
  c10::FunctionSchema schema = frozen.signature.restore_nesting();
  bridge::define_forward(frozen.module, frozen.method.graph).setSchema(std::move(schema));
  if (!frozen.module.hasattr("training")) frozen.module.register_attribute("training", c10::BoolType::get(), false);
  return frozen.module;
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
  bridge::Frozen frozen(module, method, spec);
  const bridge::BlockExport exported = bridge::export_block(frozen.method, frozen.method.graph->block());
  return exported.program.compile({bridge::settings_of(spec, frozen.usual.device())}).serialize();
}

torch::jit::Module embed_engine_in_new_module(const std::string& engine, Device device,
                                              const std::vector<std::string>& input_names,
                                              const std::vector<std::string>& output_names) {
  return bridge::module_of(Engine::deserialize(engine, bridge::settings_on(bridge::choose_device(device))), input_names,
                           output_names);
}

}  // namespace torchscript
}  // namespace cupola
