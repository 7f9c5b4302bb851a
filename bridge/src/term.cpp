#include "term.hpp"

namespace cupola::bridge {

TermRef constant(const c10::IValue& value) {
  Terms items;
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) items.push_back(constant(item));
  } else if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) items.push_back(constant(item));
  } else {
    Term term{.type = c10::unshapedType(value.type()), .example = value};
    if (term.is_tensor()) term.axes.resize(term.tensor().dim());
    return std::make_shared<Term>(std::move(term));
  }
  return container(value.type(), std::move(items));
}

TermRef container(const c10::TypePtr& type, Terms items) {
  return std::make_shared<Term>(Term{.type = c10::unshapedType(type), .items = std::move(items)});
}

std::optional<c10::IValue> example_of(const Term& term) {
  if (!term.items) return term.example;
  std::vector<c10::IValue> items;
  for (const TermRef& item : *term.items) {
    const auto example = example_of(*item);
    if (!example) return std::nullopt;
    items.push_back(*example);
  }
  if (term.type->cast<c10::TupleType>()) return c10::ivalue::Tuple::create(std::move(items));
  if (term.type->cast<c10::DictType>()) return std::nullopt;
  c10::impl::GenericList list(term.type->containedType(0));
  for (const c10::IValue& item : items) list.push_back(item);
  return list;
}

Varies variation_of(const Term& term) {
  Varies most = term.varies;
  for (const Varies axis : term.axes) most = std::max(most, axis);
  for (const TermRef& item : term.items.value_or(Terms{})) most = std::max(most, variation_of(*item));
  return most;
}

bool is_all_constant(const Term& term) {
  if (!term.items) return term.is_constant();
  return std::ranges::all_of(*term.items, [](const TermRef& item) { return is_all_constant(*item); });
}

TensorFacts facts_of(const at::Tensor& tensor, std::vector<Varies> axes) {
  return {tensor.scalar_type(),   tensor.is_cuda(),        tensor.sizes().vec(),
          tensor.strides().vec(), tensor.storage_offset(), std::move(axes)};
}

TermRef Specialised::variable(jit::Value* value, std::optional<c10::IValue> example, Varies varies) {
  if (example && example->isTensor()) {
    const at::Tensor& tensor = example->toTensor();
    const bool is_plain =
        tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized();
    if (is_plain) return variable(value, tensor, std::vector(tensor.dim(), varies));
  }
  const bool is_number = example && value->type()->isSubtypeOf(*c10::NumberType::get());
  if (!is_number && value->type() != c10::BoolType::get()) example.reset();
  return std::make_shared<Term>(
      Term{.type = value->type(), .example = example, .value = value, .varies = example ? varies : Varies::WithData});
}

TermRef Specialised::variable(jit::Value* value, const at::Tensor& example, std::vector<Varies> axes) {
  tensors.insert_or_assign(value->unique(), facts_of(example, axes));
  return std::make_shared<Term>(
      Term{.type = value->type(), .example = example, .value = value, .axes = std::move(axes)});
}

jit::Value* Specialised::value_of(const Term& term) {
  if (term.value) return term.value;
  if (!term.items) {
    if (const auto value = jit::tryInsertConstant(*graph, *term.example)) return *value;
    throw Error(CUPOLA_UNSUPPORTED, "the module uses a constant of type " + term.type->repr_str());
  }
  std::vector<jit::Value*> items;
  for (const TermRef& item : *term.items) items.push_back(value_of(*item));
  const c10::Symbol kind = term.type->cast<c10::TupleType>()  ? c10::prim::TupleConstruct
                           : term.type->cast<c10::DictType>() ? c10::prim::DictConstruct
                                                              : c10::prim::ListConstruct;
  return graph->insertNode(graph->create(kind, items))->output()->setType(term.type);
}

void Specialised::share(Term& term) {
  if (!term.items) return;
  if (term.is_argument)
    throw Error(CUPOLA_UNSUPPORTED, "the module may change a list that its caller passes; copy it first");
  for (const TermRef& item : *term.items) share(*item);
  if (term.type->cast<c10::TupleType>()) return;
  term = *variable(value_of(term), std::nullopt, Varies::WithData);
  shared.insert(term.value->unique());
}

const TensorFacts* Specialised::facts(const jit::Value* value) const {
  const auto found = tensors.find(value->unique());
  return found == tensors.end() ? nullptr : &found->second;
}

bool Specialised::is_literal(const jit::Node* node) const {
  const c10::Symbol kind = node->kind();
  if (kind == c10::prim::Constant || kind == c10::prim::TupleConstruct) return true;
  return (kind == c10::prim::ListConstruct || kind == c10::prim::DictConstruct) &&
         !shared.contains(node->output()->unique());
}

jit::Node* insert_check(jit::Graph& graph, jit::Value* holds, const std::string& message) {
  jit::Node* check = graph.insertNode(graph.create(c10::prim::If, {holds}, 0));
  check->addBlock();
  const jit::WithInsertPoint inside(check->addBlock());
  graph.insert(c10::prim::RaiseException, {message, c10::IValue()});
  return check;
}

void for_each_read(jit::Node* node, const std::function<void(jit::Value*)>& visit) {
  for (jit::Value* input : node->inputs()) visit(input);
  for (jit::Block* block : node->blocks()) {
    const auto visit_outer = [&](jit::Value* value) {
      if (value->node()->owningBlock() != block) visit(value);
    };
    for (jit::Node* inner : block->nodes()) for_each_read(inner, visit_outer);
    for_each_read(block->return_node(), visit_outer);
  }
}

}  // namespace cupola::bridge
