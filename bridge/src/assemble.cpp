#include "assemble.hpp"

#include <cupola/partition.h>
#include <cupola/precision.h>

#include <nlohmann/json.hpp>

#include "block_export.hpp"

namespace cupola::bridge {
namespace {

struct Assembly {
  Specialised& method;
  jit::Module& module;
  const Job& job;
  c10::Device device;
};

// The batches are of the method's inputs, which one of its parts does not take.
Settings for_part(const Settings& settings) {
  Settings part = copy_of(settings.handle());
  check(cupola_settings_clear_batches(const_cast<cupola_settings*>(part.handle())));
  return part;
}

// Appends to a block the steps of its partition, and then removes the nodes that it had.
class BlockRewriter {
 public:
  BlockRewriter(const Assembly& assembly, jit::Block* block)
      : method_(assembly.method),
        graph_(*method_.graph),
        module_(assembly.module),
        job_(assembly.job),
        device_(assembly.device),
        block_(block),
        exported_(export_block(method_, block)) {}

  void run(const Settings& settings) {
    cupola_compile_options options{
        .struct_size = sizeof(options), .settings = settings.handle(), .progress = job_.progress, .user = job_.user};
    cupola_partition* made = nullptr;
    check(cupola_partition_create(exported_.program.handle(), &options, block_->owningNode() ? 1 : 0, &made));
    const detail::Owner<cupola_partition, cupola_partition_destroy> partition(made);
    const auto plan = nlohmann::json::parse(detail::collect(cupola_partition_describe, made));
    const nlohmann::json& steps = plan.at("steps");
    if ((block_->owningNode() || !steps.empty()) && lowered_precision(settings) == at::kChar) {
      throw Error(CUPOLA_UNSUPPORTED, "a TorchScript module can be quantised only where it compiles whole. " +
                                          plan.at("summary").get<std::string>());
    }
    for (const auto& [result, value] : plan.at("aliases").items()) aliases_[value_named(result)] = value_named(value);

    const std::vector<jit::Node*> old(block_->nodes().rbegin(), block_->nodes().rend());
    const jit::WithInsertPoint at_end(block_);
    cupola_engine* engine = nullptr;
    if (steps.empty()) {
      check(cupola_compile(exported_.program.handle(), &options, &engine));
      const auto results = call(Engine(engine), exported_.inputs);
      for (size_t i = 0; i < results.size(); ++i) replace(exported_.outputs[i], results[i]);
    }
    const Settings part = for_part(settings);
    options.settings = part.handle();
    for (size_t i = 0; i < steps.size(); ++i) {
      if (steps[i].at("kind") == "pytorch") {
        for (const auto& name : steps[i].at("nodes")) keep(name);
        continue;
      }
      check(cupola_partition_compile(made, i, &options, &engine));
      if (steps[i].at("kind") == "check") {
        call(Engine(engine), exported_.inputs);
      } else {
        call_step(Engine(engine), steps[i]);
      }
    }
    for (size_t i = 0; i < block_->outputs().size(); ++i) block_->replaceOutput(i, current(block_->outputs()[i]));
    for (jit::Node* node : old) node->destroy();
  }

 private:
  jit::Value* value_named(const std::string& name) const { return exported_.values.at(name); }

  // A module on a GPU may keep a tensor on the CPU, but an engine has one device.
  bool is_left_on_cpu(const jit::Value* old) const {
    const TensorFacts* facts = method_.facts(old);
    return device_.is_cuda() && facts && !facts->on_gpu;
  }

  void replace(jit::Value* old, jit::Value* result) {
    replacements_[old] = is_left_on_cpu(old) ? graph_.insert(c10::Symbol::aten("cpu"), {result}) : result;
  }

  // What now holds the value that `old` held.
  jit::Value* current(jit::Value* old) {
    if (const auto found = replacements_.find(old); found != replacements_.end()) return found->second;
    if (const auto found = aliases_.find(old); found != aliases_.end()) return current(found->second);
    if (method_.is_literal(old->node())) return clone(old->node())->output();
    if (old->node()->owningBlock() != block_ || old->node() == block_->param_node()) return old;
    throw Error(CUPOLA_INTERNAL_ERROR, c10::str("no step computes ", *old->node()));
  }

  jit::Node* clone(jit::Node* node) {
    return graph_.insertNode(graph_.createClone(node, [this](jit::Value* input) { return current(input); }));
  }

  void keep(const std::string& name) {
    const auto found = exported_.nodes.find(name);
    if (found == exported_.nodes.end()) return;  // it stands for the block's parameters or results
    for (jit::Node* node : {found->second, unpacker_of(found->second)}) {
      if (!node) continue;
      jit::Node* copy = clone(node);
      for (size_t i = 0; i < node->outputs().size(); ++i) {
        replacements_[node->output(i)] = copy->output(i);
        if (method_.shared.contains(node->output(i)->unique())) method_.shared.insert(copy->output(i)->unique());
      }
    }
  }

  std::vector<jit::Value*> call(Engine engine, const std::vector<jit::Value*>& inputs) {
    const auto on_device = [this](jit::Value* old) {
      if (!is_left_on_cpu(old)) return current(old);
      return graph_.insert(c10::aten::to, {current(old), c10::IValue(device_), c10::IValue(method_.facts(old)->dtype)});
    };
    return insert_engine(module_, graph_, std::move(engine), c10::fmap(inputs, on_device));
  }

  void call_step(Engine engine, const nlohmann::json& step) {
    std::vector<jit::Value*> inputs;
    for (const auto& name : step.at("inputs")) inputs.push_back(value_named(name));
    const auto results = call(std::move(engine), inputs);
    for (size_t i = 0; i < results.size(); ++i) {
      const nlohmann::json& output = step.at("outputs").at(i);
      const auto order = output.at("order").get<std::vector<int64_t>>();
      std::vector<int64_t> inverse(order.size());
      for (size_t axis = 0; axis < order.size(); ++axis) inverse[order[axis]] = static_cast<int64_t>(axis);
      replace(value_named(output.at("name")),
              std::ranges::is_sorted(order) ? results[i]
                                            : graph_.insert(c10::aten::permute, {results[i], c10::IValue(inverse)}));
    }
  }

  Specialised& method_;
  jit::Graph& graph_;
  jit::Module& module_;
  const Job& job_;
  c10::Device device_;
  jit::Block* block_;
  BlockExport exported_;
  std::unordered_map<jit::Value*, jit::Value*> replacements_, aliases_;
};

void rewrite_block(const Assembly& assembly, jit::Block* block, const Settings& settings) {
  const Settings inside = for_part(settings);
  size_t operators = 0;
  for (jit::Node* node : block->nodes()) {
    operators += node->kind().is_aten() ? 1 : 0;
    if (is_set(settings, "require_full_compilation")) continue;  // the outer block will be refused
    for (jit::Block* inner : node->blocks()) rewrite_block(assembly, inner, inside);
  }
  if (block->owningNode() && operators < std::max<size_t>(std::stoull(settings.get("min_block_size")), 1)) return;
  BlockRewriter(assembly, block).run(settings);
}

}  // namespace

void insert_engines(Specialised& method, jit::Module& module, const Job& job, const Settings& settings,
                    c10::Device device) {
  rewrite_block({method, module, job, device}, method.graph->block(), settings);
}

}  // namespace cupola::bridge
