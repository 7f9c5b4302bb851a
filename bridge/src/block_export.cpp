#include "block_export.hpp"

#include <cupola/partition.h>
#include <cupola/ranges.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "fused_attention.hpp"

namespace cupola::bridge {
namespace {

using nlohmann::json;

// The export schema numbers types, layouts and memory formats in its own way.
constexpr int kExportedStrided = 7, kExportedSparse = 1;
constexpr int kExportedFormats[] = {1, 4, 2, 3};

// 0 for a type that the core lacks.
int exported_type(c10::ScalarType type) {
  if (type <= at::kDouble || type == at::kBool) return static_cast<int>(type) + 1;
  return type == at::kBFloat16 ? 13 : type == at::kFloat8_e4m3fn ? 29 : 0;
}

json tagged(const char* tag, json value) { return json::object({{tag, std::move(value)}}); }
json named(const std::string& name) { return tagged("as_tensor", tagged("name", name)); }

bool is_number(const jit::Value* value) {
  return value->type()->isSubtypeOf(*c10::NumberType::get()) || value->type() == c10::BoolType::get();
}

bool gives_tensors(const jit::Node* node) {
  return std::ranges::any_of(node->outputs(), [](const jit::Value* output) {
    return output->type()->cast<c10::TensorType>() || output->type()->isSubtypeOf(*c10::ListType::ofTensors());
  });
}

// The function in Python that is this node's arithmetic on numbers, or null.
const char* python_function(const jit::Node* node) {
  static const std::map<std::string_view, const char*> functions = {
      {"add", "add"},         {"sub", "sub"},     {"mul", "mul"},         {"div", "truediv"},  {"floordiv", "floordiv"},
      {"remainder", "mod"},   {"neg", "neg"},     {"eq", "eq"},           {"ne", "ne"},        {"lt", "lt"},
      {"le", "le"},           {"gt", "gt"},       {"ge", "ge"},           {"__and__", "and_"}, {"__or__", "or_"},
      {"__not__", "sym_not"}, {"Int", "sym_int"}, {"Float", "sym_float"}, {"max", "sym_max"},  {"min", "sym_min"},
      {"floor", "floor"},     {"ceil", "ceil"},   {"sqrt", "sym_sqrt"}};
  const auto found = functions.find(node->kind().toUnqualString());
  const bool fits = found != functions.end() && (node->kind().is_aten() || node->kind().is_prim()) &&
                    std::ranges::all_of(node->inputs(), is_number) && !gives_tensors(node);
  return fits ? found->second : nullptr;
}

std::string operator_target(const jit::Node* node) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  const std::string overload = schema && !schema->overload_name().empty() ? schema->overload_name() : "default";
  return c10::str("torch.ops.", node->kind().ns().toUnqualString(), ".", node->kind().toUnqualString(), ".", overload);
}

// "key,path,class" for each module that the node was inlined from.
std::string module_stack(const jit::Node* node) {
  std::string stack, path;
  if (!node->callstack()) return stack;
  for (const auto& [function, range, instance] : (*node->callstack())->vec()) {
    if (!instance || !instance->class_type()) continue;
    std::string type;
    for (const std::string& atom : instance->class_type()->name()->atoms()) {
      if (atom != "__torch__" && !atom.starts_with("___torch_mangle")) type += (type.empty() ? "" : ".") + atom;
    }
    if (instance->instance_name() != "SELF") path += (path.empty() ? "" : ".") + instance->instance_name();
    stack += c10::str(stack.empty() ? "" : ";", ",", path, ",", type);
  }
  return stack;
}

std::string flat_tree(size_t leaves) {
  const json leaf = {{"type", nullptr}, {"context", nullptr}, {"children_spec", json::array()}};
  return json::array({1, {{"type", "builtins.tuple"}, {"context", "null"}, {"children_spec", json(leaves, leaf)}}})
      .dump();
}

class ProgramWriter {
 public:
  void add_node(const std::string& name, const std::string& target, json inputs, json outputs,
                const std::string& modules = "") {
    nodes_.push_back({{"name", name},
                      {"target", target},
                      {"inputs", std::move(inputs)},
                      {"outputs", std::move(outputs)},
                      {"metadata", tagged("nn_module_stack", modules)}});
  }

  void add_type(const std::string& name, const TensorFacts& facts) {
    json sizes = json::array(), strides = json::array();
    for (size_t axis = 0; axis < facts.sizes.size(); ++axis) {
      sizes.push_back(tagged("as_int", facts.sizes[axis]));
      strides.push_back(tagged("as_int", facts.strides[axis]));
      if (facts.axes[axis] == Varies::Never) continue;
      const std::string symbol = c10::str("s", symbol_count_++);
      sizes[axis] = tagged("as_expr", {{"expr_str", "Symbol('" + symbol + "', integer=True)"}, {"hint", sizes[axis]}});
      if (!facts.min.empty()) ranges_[symbol] = {{"min_val", facts.min[axis]}, {"max_val", facts.max[axis]}};
    }
    types_[name] = {{"dtype", exported_type(facts.dtype)},
                    {"layout", kExportedStrided},
                    {"sizes", sizes},
                    {"strides", strides},
                    {"storage_offset", tagged("as_int", facts.offset)},
                    {"device", tagged("type", facts.on_gpu ? "cuda" : "cpu")}};
  }

  void add_input(const std::string& name) { inputs_.push_back(tagged("user_input", tagged("arg", named(name)))); }
  void add_output(const std::string& name) { outputs_.push_back(tagged("user_output", tagged("arg", named(name)))); }

  // A tensor keeps the first name that it is added under.
  const std::string& add_weight(const std::string& name, const at::Tensor& tensor) {
    const auto [place, is_new] = weight_names_.emplace(tensor.unsafeGetTensorImpl(), name);
    if (!is_new) return place->second;
    add_type(name, facts_of(tensor, std::vector(tensor.dim(), Varies::Never)));
    weights_.emplace_back(name, tensor.cpu());
    return place->second;
  }

  Program finish() const {
    json inputs = inputs_;
    std::vector<cupola_named_tensor> tensors;
    for (const auto& [name, tensor] : weights_) {
      inputs.push_back(tagged("tensor_constant", {{"arg", tagged("name", name)}, {"tensor_constant_name", name}}));
      tensors.push_back({name.c_str(), view_of(tensor)});
    }
    const json call = {{"in_spec", flat_tree(inputs_.size())}, {"out_spec", flat_tree(outputs_.size())}};
    const json graph = {
        {"nodes", nodes_}, {"inputs", json::array()}, {"outputs", json::array()}, {"tensor_values", types_}};
    const json module = {{"graph", graph},
                         {"signature", {{"input_specs", inputs}, {"output_specs", outputs_}}},
                         {"module_call_graph", json::array({tagged("signature", call)})}};
    const json root = {
        {"schema_version", tagged("major", 8)}, {"graph_module", module}, {"range_constraints", ranges_}};
    const std::string text = root.dump(-1, ' ', false, json::error_handler_t::replace);
    const cupola_export source{sizeof(source), text.data(), text.size(), tensors.data(), tensors.size()};
    cupola_program* program = nullptr;
    check(cupola_program_create(&source, &program));
    return Program(program);
  }

 private:
  json nodes_ = json::array(), inputs_ = json::array(), outputs_ = json::array();
  json types_ = json::object(), ranges_ = json::object();
  std::vector<std::pair<std::string, at::Tensor>> weights_;
  std::map<const c10::TensorImpl*, std::string> weight_names_;
  int symbol_count_ = 0;
};

class BlockExporter {
 public:
  BlockExporter(const Specialised& method, jit::Block* block) : method_(method), block_(block) {}

  BlockExport run() {
    declare_inputs();
    const jit::Node* unpacker = nullptr;
    for (jit::Node* node : block_->nodes()) {
      if (method_.is_literal(node) || node == unpacker) continue;
      unpacker = unpacker_of(node);
      write(node);
    }
    declare_outputs();
    result_.program = writer_.finish();
    if (!block_->owningNode())
      std::ranges::for_each(method_.profiles, [this](const auto& shapes) { add_profile(shapes); });
    return std::move(result_);
  }

 private:
  void add_profile(const std::vector<std::vector<int64_t>>& shapes) const {
    const auto specs = c10::fmap(shapes, [](const std::vector<int64_t>& shape) {
      return cupola_input_spec{sizeof(cupola_input_spec), nullptr, static_cast<int32_t>(shape.size()), nullptr,
                               shape.data()};
    });
    check(
        cupola_program_add_profile(const_cast<cupola_program*>(result_.program.handle()), specs.data(), specs.size()));
  }

  bool is_engine_tensor(const jit::Value* value) const {
    const TensorFacts* facts = method_.facts(value);
    return facts && exported_type(facts->dtype) != 0;
  }

  bool is_outer(const jit::Value* value) const {
    return value->node() == block_->param_node() || value->node()->owningBlock() != block_;
  }

  std::string name_of(jit::Value* value) {
    // Messages about a wrong input should have the name that forward gave it.
    const bool is_argument = value->node() == method_.graph->param_node();
    std::string name = is_argument ? value->debugName() : c10::str("%", value->unique());
    result_.values[name] = value;
    return name;
  }

  json define(jit::Value* value) {
    if (is_engine_tensor(value)) writer_.add_type(name_of(value), *method_.facts(value));
    return named(name_of(value));
  }

  // Visits the variables and constants in what `node` reads, apart from the module itself.
  void for_each_leaf(jit::Node* node, const std::function<void(jit::Value*)>& visit) const {
    for_each_read(node, [&](jit::Value* value) {
      if (value == method_.graph->inputs()[0]) return;
      const bool is_container = method_.is_literal(value->node()) && value->node()->kind() != c10::prim::Constant;
      is_container ? for_each_leaf(value->node(), visit) : visit(value);
    });
  }

  // A node that the core does not know stands for whatever enters or leaves the block and is not a tensor.
  void declare_inputs() {
    json others = json::array();
    std::set<jit::Value*> seen;
    const auto declare = [&](jit::Value* value) {
      if (!is_outer(value) || method_.is_literal(value->node()) || !seen.insert(value).second) return;
      if (!is_engine_tensor(value)) return others.push_back(define(value));
      define(value);
      writer_.add_input(name_of(value));
      result_.inputs.push_back(value);
    };
    if (!block_->owningNode()) std::ranges::for_each(block_->inputs().slice(1), declare);
    for (jit::Node* node : block_->nodes()) for_each_leaf(node, declare);
    for_each_leaf(block_->return_node(), declare);
    if (!others.empty())
      writer_.add_node("parameters", "torch.ops.prim.Param", json::array(),
                       json::array({tagged("as_optional_tensors", others)}));
  }

  void declare_outputs() {
    json others = json::array();
    for_each_leaf(block_->return_node(), [&](jit::Value* value) {
      if (value->node()->kind() == c10::prim::Constant || std::ranges::count(result_.outputs, value) > 0) return;
      if (block_->owningNode() && is_outer(value)) return;
      if (!is_engine_tensor(value)) return others.push_back({{"name", ""}, {"arg", argument(value)}});
      writer_.add_output(name_of(value));
      result_.outputs.push_back(value);
    });
    if (!others.empty()) writer_.add_node("results", "torch.ops.prim.Return", others, json::array());
  }

  json literal(const c10::IValue& value) const {
    if (value.isNone() || value.isDevice()) return tagged("as_none", true);
    if (value.isBool()) return tagged("as_bool", value.toBool());
    if (value.isInt()) return tagged("as_int", value.toInt());
    if (value.isString()) return tagged("as_string", value.toStringRef());
    if (!value.isDouble()) return tagged("as_object", true);
    const double number = value.toDouble();
    if (std::isfinite(number)) return tagged("as_float", number);
    return tagged("as_float", std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
  }

  json argument(jit::Value* value) {
    jit::Node* node = value->node();
    if (!method_.is_literal(node)) return named(name_of(value));
    if (node->kind() != c10::prim::Constant) {
      // The items of this kind of list may be of any kind.
      return tagged("as_optional_tensors",
                    c10::fmap(node->inputs(), [this](jit::Value* item) { return argument(item); }));
    }
    const c10::IValue held = jit::toIValue(value).value();
    if (!held.isTensor()) return literal(held);
    const at::Tensor& tensor = held.toTensor();
    if (!tensor.defined()) return literal({});
    if (tensor.layout() != at::kStrided || exported_type(tensor.scalar_type()) == 0) return literal(held);
    return named(writer_.add_weight(name_of(value), tensor));
  }

  // TorchScript holds dtypes, layouts and memory formats as plain integers.
  json argument(jit::Value* value, const c10::Argument& parameter) {
    const auto code = value->type() == c10::IntType::get() ? jit::constant_as<int64_t>(value) : std::nullopt;
    const std::string& name = parameter.name();
    if (!code) return argument(value);
    if (name.ends_with("dtype")) return tagged("as_scalar_type", exported_type(static_cast<c10::ScalarType>(*code)));
    if (name == "layout") return tagged("as_layout", *code == 0 ? kExportedStrided : kExportedSparse);
    if (name == "memory_format") return tagged("as_memory_format", kExportedFormats[std::clamp<int64_t>(*code, 0, 3)]);
    return argument(value);
  }

  bool is_item(const jit::Node* node) const {
    const std::string_view name = node->kind().toQualString();
    const TensorFacts* facts = node->inputs().size() == 1 ? method_.facts(node->input(0)) : nullptr;
    if (!facts) return false;
    if (name == "aten::Int" || name == "aten::IntImplicit") return c10::isIntegralType(facts->dtype, false);
    if (name == "aten::Float" || name == "aten::FloatImplicit") return c10::isFloatingType(facts->dtype);
    if (name == "aten::Bool") return facts->dtype == at::kBool;
    return name == "aten::item" || name == "aten::ScalarImplicit";
  }

  std::string describe_call(jit::Node* node, json& inputs) {
    const auto add = [&](const std::string& name, json value) {
      inputs.push_back({{"name", name}, {"arg", std::move(value)}});
    };
    const auto positional = [&](std::string target) {
      for (jit::Value* input : node->inputs()) add("", argument(input));
      return target;
    };
    const c10::Symbol kind = node->kind();
    if (kind == c10::prim::If && node->hasAttribute(c10::attr::name)) {
      add("self", argument(node->input()));
      add("assert_msg", literal(node->s(c10::attr::name)));
      return "torch.ops.aten._assert_scalar";
    }
    if (const char* function = python_function(node)) return positional(c10::str("_operator.", function));
    if (is_item(node)) return positional("torch.ops.aten.item");
    if (kind == c10::Symbol::aten("numel")) return positional("torch.ops.aten.sym_numel");
    if (kind == c10::aten::size && node->inputs().size() == 2) return positional("torch.ops.aten.sym_size.int");
    if (kind == c10::prim::NumToTensor && method_.facts(node->output())) {
      add("s", argument(node->input()));
      add("dtype", tagged("as_scalar_type", exported_type(method_.facts(node->output())->dtype)));
      return "torch.ops.aten.scalar_tensor";
    }
    const c10::FunctionSchema* schema = node->maybeSchema();
    const bool is_typed = unpacker_of(node) || std::ranges::any_of(node->outputs(), [this](const jit::Value* output) {
                            return method_.facts(output);
                          });
    if (!schema || schema->is_vararg() || !is_typed) {
      for_each_leaf(node, [&](jit::Value* value) { add("", argument(value)); });
      // An operator on lists or strings may share its name with one on tensors.
      return kind.is_aten() ? c10::str("torch.ops.torchscript.", kind.toUnqualString()) : operator_target(node);
    }
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      const c10::Argument& parameter = schema->arguments()[i];
      const auto given = jit::toIValue(node->input(i));
      // The lowering refuses an argument that it has no use for, as an export holds those only where they are changed.
      if (given && !given->isTensor() && parameter.default_value() == given) continue;
      add(parameter.name(), argument(node->input(i), parameter));
    }
    return operator_target(node);
  }

  void write(jit::Node* node) {
    json inputs = json::array(), outputs = json::array();
    const std::string target = describe_call(node, inputs), name = c10::str("node_", result_.nodes.size());
    if (jit::Node* unpacker = unpacker_of(node)) {
      outputs.push_back(tagged("as_optional_tensors",
                               c10::fmap(unpacker->outputs(), [this](jit::Value* item) { return define(item); })));
    } else {
      for (jit::Value* output : node->outputs()) outputs.push_back(define(output));
    }
    result_.nodes[name] = node;
    writer_.add_node(name, target, std::move(inputs), std::move(outputs), module_stack(node));
  }

  const Specialised& method_;
  jit::Block* block_;
  ProgramWriter writer_;
  BlockExport result_;
};

}  // namespace

jit::Node* unpacker_of(jit::Node* node) {
  if (node->outputs().size() != 1 || node->output()->uses().size() != 1) return nullptr;
  jit::Node* user = node->output()->uses()[0].user;
  return user == node->next() && user->kind() == c10::prim::ListUnpack ? user : nullptr;
}

BlockExport export_block(const Specialised& method, jit::Block* block) { return BlockExporter(method, block).run(); }

std::set<std::string> unknown_operators(jit::Block* block) {
  std::set<std::string> unknown;
  for (jit::Node* node : block->nodes()) {
    for (jit::Block* inner : node->blocks()) unknown.merge(unknown_operators(inner));
    const c10::FunctionSchema* schema = node->maybeSchema();
    if (!schema || node->kind().is_prim() || !gives_tensors(node) || is_fused_attention(node)) continue;
    const auto is_generic = [](const c10::Argument& result) { return result.type()->hasFreeVariables(); };
    const char* name = node->kind().toQualString();
    if (std::ranges::none_of(schema->returns(), is_generic) && cupola_has_lowering(name) == 0) unknown.insert(name);
  }
  return unknown;
}

}  // namespace cupola::bridge
