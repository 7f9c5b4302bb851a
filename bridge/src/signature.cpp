#include "signature.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <torch/custom_class.h>

#include "spec.hpp"

namespace cupola::bridge {
namespace {

c10::TypePtr without_optional(const c10::TypePtr& type) {
  return c10::unshapedType(type->cast<c10::OptionalType>() ? type->containedType(0) : type);
}

[[noreturn]] void refuse_argument(const std::string& name, const c10::TypePtr& type, const char* why) {
  throw Error(CUPOLA_INVALID_ARGUMENT, c10::str("argument '", name, "' is of type ", type->repr_str(), ", ", why));
}

// A dynamic size of 1 would be taken for one that broadcasts.
std::vector<int64_t> example_shape(const Input& input) {
  std::vector<int64_t> shape = input.opt_shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    shape[axis] = std::min(std::max<int64_t>(shape[axis], 2), input.max_shape[axis]);
  }
  return shape;
}

// Takes the arguments apart, and gives their tensors to the users of the graph's flat inputs, from `next` on.
void unpack_argument(jit::Graph& graph, jit::Value* value, const Term& term, const std::string& name, size_t& next) {
  if (term.is_constant()) {
    if (term.example->isNone()) return;  // its type admits nothing else
    insert_check(graph, graph.insert(c10::aten::eq, {value, *term.example}),
                 c10::str("argument '", name, "': expected ", *term.example, ", which the module was compiled for"));
    return;
  }
  if (!term.items) return graph.inputs()[next++]->replaceAllUsesWith(value);
  const bool is_list = term.type->cast<c10::ListType>() != nullptr;
  jit::Node* parts =
      graph.insertNode(is_list ? graph.createListUnpack(value, term.items->size()) : graph.createTupleUnpack(value));
  for (size_t i = 0; i < term.items->size(); ++i)
    unpack_argument(graph, parts->output(i), *term.items->at(i), name, next);
}

}  // namespace

Signature::Signature(const c10::FunctionSchema& schema, const GraphInputs& given, at::TensorOptions usual,
                     bool converts, Specialised& out)
    : schema_(schema), usual_(usual), converts_(converts), out_(out) {
  arguments_.push_back(
      out.variable(out.graph->addInput("self")->setType(schema.arguments()[0].type()), std::nullopt, Varies::WithData));
  const c10::IValue& nested = given.input_signature;
  if (!nested.isNone() && !nested.isTuple())
    throw Error(CUPOLA_INVALID_ARGUMENT, "input_signature must be a tuple of the method's arguments");
  const size_t count = nested.isNone() ? given.inputs.size() : nested.toTupleRef().size();
  const auto used = [&] { return nested.isNone() ? inputs_.size() : given_count_; };
  const auto refuse_count = [&](const char* amount) {
    throw Error(CUPOLA_INVALID_ARGUMENT, c10::str("the spec has too ", amount, " inputs (", count, ") for ", schema));
  };
  for (const c10::Argument& argument : c10::ArrayRef(schema.arguments()).slice(1)) {
    if (used() == count) {
      if (!argument.default_value()) refuse_count("few");
      arguments_.push_back(constant(*argument.default_value()));
      continue;
    }
    arguments_.push_back(
        nested.isNone() ? from_flat(argument.type(), argument.name(), given.inputs)
                        : from_nested(argument.type(), argument.name(), nested.toTupleRef().elements()[given_count_]));
    ++given_count_;
  }
  if (used() != count) refuse_count("many");
  add_profiles();
}

void Signature::add_profiles() const {
  size_t count = 0;
  for (const Input& input : inputs_) count = std::max(count, input.profiles.size());
  for (size_t i = 0; i < count; ++i) {
    out_.profiles.push_back(c10::fmap(inputs_, [&](const Input& input) {
      if (input.profiles.empty() || input.profiles.size() == count)
        return input.profiles.empty() ? input.opt_shape : input.profiles[i];
      throw Error(CUPOLA_INVALID_ARGUMENT, "the inputs that have profiles must have equally many");
    }));
  }
  if (std::ranges::any_of(inputs_, [](const Input& input) { return example_shape(input) != input.opt_shape; })) {
    out_.profiles.push_back(c10::fmap(inputs_, [](const Input& input) { return input.opt_shape; }));
  }
}

TermRef Signature::from_flat(const c10::TypePtr& declared, const std::string& name, const std::vector<Input>& inputs) {
  const c10::TypePtr type = without_optional(declared);
  if (type->cast<c10::ListType>()) refuse_argument(name, type, "so the spec needs an input_signature");
  if (inputs_.size() == inputs.size()) refuse_argument(name, type, "and the spec has too few inputs for it");
  if (!type->cast<c10::TupleType>()) return add_tensor(type, name, inputs[inputs_.size()]);
  Terms items;
  for (const c10::TypePtr& item : type->containedTypes())
    items.push_back(from_flat(item, c10::str(name, "_", items.size()), inputs));
  return container(type, std::move(items));
}

TermRef Signature::from_nested(const c10::TypePtr& declared, const std::string& name, const c10::IValue& given) {
  const c10::TypePtr type = without_optional(declared);
  if (given.isTensor()) return add_tensor(type, name, Input(given.toTensor()));
  if (given.isCustomClass()) return add_tensor(type, name, *given.toCustomClass<Input>());
  if (given.isNone() || given.isBool() || given.isInt() || given.isDouble() || given.isString()) {
    return add_constant(declared, name, given);
  }
  if (!given.isList() && !given.isTuple()) {
    refuse_argument(name, type, "but its spec is no Input, tensor, plain value, tuple or list");
  }
  const c10::ArrayRef<c10::IValue> parts =
      given.isList() ? given.toListRef() : given.toTupleRef().elements().asArrayRef();
  const bool is_list = type->cast<c10::ListType>() != nullptr;
  if (!is_list && (!type->cast<c10::TupleType>() || type->containedTypeSize() != parts.size())) {
    refuse_argument(name, type, "which its spec does not match");
  }
  Terms items;
  for (const c10::IValue& part : parts) {
    items.push_back(
        from_nested(type->containedType(is_list ? 0 : items.size()), c10::str(name, "_", items.size()), part));
  }
  TermRef term = container(type, std::move(items));
  term->is_argument = is_list;
  return term;
}

TermRef Signature::add_tensor(const c10::TypePtr& type, const std::string& name, const Input& input) {
  if (!type->cast<c10::TensorType>()) refuse_argument(name, type, "but its spec is that of a tensor");
  check_input(input);
  inputs_.push_back(input);
  ++leaf_count_;
  const std::vector<int64_t> shape = example_shape(input);
  std::vector<Varies> axes(shape.size(), Varies::Never);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (input.min_shape[axis] != input.max_shape[axis]) axes[axis] = Varies::WithSizes;
  }
  const at::Tensor example = example_tensor(inputs_.size() - 1, shape, 0), entered = on_entry(example);
  TermRef term = out_.variable(out_.graph->addInput(input.name.empty() ? name : input.name), example, axes);
  TensorFacts& facts = out_.tensors.at(term->value->unique());
  facts.min = input.min_shape;
  facts.max = input.max_shape;
  if (entered.is_same(example)) return term;
  jit::Value* cast = out_.graph->insert(
      c10::aten::to, {term->value, c10::IValue(usual_type()), c10::IValue(false), c10::IValue(false), c10::IValue()});
  return out_.variable(cast, entered, axes);
}

TermRef Signature::add_constant(const c10::TypePtr& declared, const std::string& name, const c10::IValue& given) {
  const bool widens = given.isInt() && without_optional(declared) == c10::FloatType::get();
  const c10::IValue value = widens ? c10::IValue(static_cast<double>(given.toInt())) : given;
  if (!value.type()->isSubtypeOf(*declared)) refuse_argument(name, declared, "which its spec does not match");
  ++leaf_count_;
  return constant(value);
}

at::Tensor Signature::example_tensor(size_t index, const std::vector<int64_t>& shape, int seed) const {
  const Input& input = inputs_[index];
  const c10::ScalarType type = input.dtype == DataType::kUnknown ? usual_type() : input.dtype.scalar_type();
  const bool is_float = c10::isFloatingType(type);
  at::Tensor values = input.example;
  if (!values.defined() || values.sizes() != shape) {
    values = at::empty(shape, at::kFloat)
                 .uniform_(input.tensor_domain[0], input.tensor_domain[1],
                           at::detail::createCPUGenerator(seed * inputs_.size() + index));
    if (!is_float) values = values.floor();
  } else if (is_float && seed > 0) {
    values = values.to(at::kDouble).mul(1 - seed / 61.0);
  }
  const auto format = input.format == TensorFormat::kContiguous ? at::MemoryFormat::Contiguous
                      : shape.size() == 4                       ? at::MemoryFormat::ChannelsLast
                                                                : at::MemoryFormat::ChannelsLast3d;
  return at::empty(shape, usual_.dtype(type), format).copy_(values.detach());
}

at::Tensor Signature::on_entry(const at::Tensor& input) const {
  return converts_ && input.is_floating_point() ? input.to(usual_type()) : input;
}

bool Signature::differs_from_opt(Corner shape) const {
  return std::ranges::any_of(inputs_, [&](const Input& input) { return input.*shape != input.opt_shape; });
}

jit::Stack Signature::example_call(Corner shape, int seed, const std::function<at::Tensor(at::Tensor)>& convert) const {
  size_t next = 0;
  const std::function<TermRef(const TermRef&)> fill = [&](const TermRef& term) {
    if (term->items) return container(term->type, c10::fmap(*term->items, fill));
    if (term->is_constant()) return term;
    const size_t index = next++;
    return constant(convert(example_tensor(index, inputs_[index].*shape, seed)));
  };
  jit::Stack stack;
  for (size_t i = 1; i <= given_count_; ++i) stack.push_back(example_of(*fill(arguments_[i])).value());
  return stack;
}

c10::FunctionSchema Signature::restore_nesting() const {
  jit::Graph& graph = *out_.graph;
  const jit::WithInsertPoint at_start(*graph.nodes().begin());
  std::vector<c10::Argument> arguments = {schema_.arguments()[0]};
  size_t next = 1;
  // Defaults stay, so that a caller may name a later argument and skip those before it. Only the last may have them.
  const auto admits_default = [this](size_t i) {
    const auto& value = schema_.arguments()[i].default_value();
    return value && (value->isNone() || value->type()->isSubtypeOf(*arguments_[i]->type));
  };
  size_t first_default = given_count_ + 1;
  while (first_default > 1 && admits_default(first_default - 1)) --first_default;
  for (size_t i = 1; i <= given_count_; ++i) {
    const std::string& name = schema_.arguments()[i].name();
    const Term& term = *arguments_[i];
    const auto value = i >= first_default ? schema_.arguments()[i].default_value() : std::nullopt;
    const bool is_optional = value && value->isNone() && term.type != c10::NoneType::get();
    arguments.emplace_back(name, is_optional ? c10::OptionalType::create(term.type) : term.type, std::nullopt, value);
    jit::Value* given = graph.addInput()->setType(arguments.back().type());
    if (is_optional) {
      insert_check(graph, graph.insert(c10::aten::__isnot__, {given, c10::IValue()}),
                   "argument '" + name + "' is None, but the module was compiled with it");
      given = graph.insertUncheckedCast(given, term.type);
    }
    unpack_argument(graph, given, term, name, next);
  }
  while (--next > 0) graph.eraseInput(next);
  return schema_.cloneWithArguments(std::move(arguments)).cloneWithName("forward", "");
}

}  // namespace cupola::bridge
