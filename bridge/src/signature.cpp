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

// Takes the arguments apart, and gives their tensors to the users of the graph's flat inputs, from `next` on.
void unpack_argument(jit::Graph& graph, jit::Value* value, const Term& term, size_t& next) {
  if (!term.items) return graph.inputs()[next++]->replaceAllUsesWith(value);
  const bool is_list = term.type->cast<c10::ListType>() != nullptr;
  jit::Node* parts =
      graph.insertNode(is_list ? graph.createListUnpack(value, term.items->size()) : graph.createTupleUnpack(value));
  for (size_t i = 0; i < term.items->size(); ++i) unpack_argument(graph, parts->output(i), *term.items->at(i), next);
}

}  // namespace

Signature::Signature(const c10::FunctionSchema& schema, const GraphInputs& given, at::TensorOptions usual,
                     Specialised& out)
    : schema_(schema), usual_(usual), out_(out) {
  arguments_.push_back(
      out.variable(out.graph->addInput("self")->setType(schema.arguments()[0].type()), std::nullopt, Varies::WithData));
  const c10::IValue& nested = given.input_signature;
  if (!nested.isNone() && !nested.isTuple())
    throw Error(CUPOLA_INVALID_ARGUMENT, "input_signature must be a tuple of the method's arguments");
  const size_t count = nested.isNone() ? given.inputs.size() : nested.toTupleRef().size();
  const auto used = [&] { return nested.isNone() ? tensor_count_ : given_count_; };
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
}

TermRef Signature::from_flat(const c10::TypePtr& declared, const std::string& name, const std::vector<Input>& inputs) {
  const c10::TypePtr type = without_optional(declared);
  if (type->cast<c10::ListType>()) refuse_argument(name, type, "so the spec needs an input_signature");
  if (tensor_count_ == inputs.size()) refuse_argument(name, type, "and the spec has too few inputs for it");
  if (!type->cast<c10::TupleType>()) return add_tensor(type, name, inputs[tensor_count_]);
  Terms items;
  for (const c10::TypePtr& item : type->containedTypes())
    items.push_back(from_flat(item, c10::str(name, "_", items.size()), inputs));
  return container(type, std::move(items));
}

TermRef Signature::from_nested(const c10::TypePtr& declared, const std::string& name, const c10::IValue& given) {
  const c10::TypePtr type = without_optional(declared);
  if (given.isTensor()) return add_tensor(type, name, Input(given.toTensor()));
  if (given.isCustomClass()) return add_tensor(type, name, *given.toCustomClass<Input>());
  if (!given.isList() && !given.isTuple())
    refuse_argument(name, type, "but its spec is no Input, tensor, tuple or list");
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
  std::vector<int64_t> shape = input.opt_shape;
  std::vector<Varies> axes(shape.size(), Varies::Never);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (input.min_shape[axis] == input.max_shape[axis]) continue;
    axes[axis] = Varies::WithSizes;
    // A size of 1 would be taken for one that broadcasts.
    shape[axis] = std::min(std::max<int64_t>(shape[axis], 2), input.max_shape[axis]);
  }
  const auto options = input.dtype == DataType::kUnknown ? usual_ : usual_.dtype(input.dtype.scalar_type());
  const auto format =
      input.format == TensorFormat::kChannelsLast ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
  at::Tensor example = at::empty(shape).uniform_(input.tensor_domain[0], input.tensor_domain[1],
                                                 at::detail::createCPUGenerator(tensor_count_++));
  if (!c10::isFloatingType(c10::typeMetaToScalarType(options.dtype()))) example = example.floor();
  TermRef term = out_.variable(out_.graph->addInput(name), example.to(options).contiguous(format), std::move(axes));
  TensorFacts& facts = out_.tensors.at(term->value->unique());
  facts.min = input.min_shape;
  facts.max = input.max_shape;
  return term;
}

c10::FunctionSchema Signature::restore_nesting() const {
  jit::Graph& graph = *out_.graph;
  const jit::WithInsertPoint at_start(*graph.nodes().begin());
  std::vector<c10::Argument> arguments = {schema_.arguments()[0]};
  size_t next = 1;
  for (size_t i = 1; i <= given_count_; ++i) {
    arguments.emplace_back(schema_.arguments()[i].name(), arguments_[i]->type);
    unpack_argument(graph, graph.addInput()->setType(arguments_[i]->type), *arguments_[i], next);
  }
  while (--next > 0) graph.eraseInput(next);
  return schema_.cloneWithArguments(std::move(arguments));
}

}  // namespace cupola::bridge
