// Containers, questions about tensors, and arithmetic on sizes.
#include "evaluator.hpp"

namespace cupola::bridge {
namespace {

std::optional<int64_t> integer_of(const TermRef& term) {
  return term->is_constant() && term->example->isInt() ? std::optional(term->example->toInt()) : std::nullopt;
}

// The index counted from the front, if it is constant and in range.
std::optional<int64_t> index_in(size_t count, const TermRef& term) {
  const auto index = integer_of(term);
  const auto size = static_cast<int64_t>(count);
  if (!index || *index < -size || *index >= size) return std::nullopt;
  return *index < 0 ? *index + size : *index;
}

// An operator on t[] never looks into the items, so libtorch can run it on their numbers in a table.
std::optional<Terms> run_list_operator(jit::Node* node, const Terms& inputs) {
  const c10::FunctionSchema& schema = node->schema();
  Terms table;
  const auto entry = [&](const TermRef& term) {
    table.push_back(term);
    return std::ssize(table) - 1;
  };
  jit::Stack stack;
  for (const TermRef& input : inputs) {
    const c10::TypePtr& type = schema.arguments()[stack.size()].type();
    if (type->cast<c10::VarType>()) {
      stack.emplace_back(entry(input));
    } else if (type->hasFreeVariables() ? !input->items : !input->is_constant()) {
      return std::nullopt;
    } else {
      stack.push_back(input->items ? c10::IValue(c10::fmap(*input->items, entry)) : *input->example);
    }
  }
  const c10::IValue self = stack[0];
  try {
    node->getOperation()(stack);
  } catch (const std::exception&) {
    return std::nullopt;  // it fails when it is reached
  }
  const auto items_of = [&](const c10::IValue& list) {
    return c10::fmap(list.toListRef(), [&](const c10::IValue& index) { return table.at(index.toInt()); });
  };
  Terms results;
  for (const c10::IValue& result : stack) {
    const c10::TypePtr& type = schema.returns()[results.size()].type();
    results.push_back(type->cast<c10::VarType>()  ? table.at(result.toInt())
                      : !type->hasFreeVariables() ? constant(result)
                      : result.is(self)           ? inputs[0]
                                                  : container(node->output(results.size())->type(), items_of(result)));
  }
  inputs[0]->items = items_of(self);
  return results;
}

TermRef number_in(const TermRef& term) {
  if (term->number) return term->number;
  if (!term->is_tensor()) return term->type == c10::IntType::get() && term->example ? term : nullptr;
  const bool is_size = term->is_constant() && term->axes.empty() && term->tensor().scalar_type() == at::kLong;
  return is_size ? constant(term->tensor().item<int64_t>()) : nullptr;
}

}  // namespace

std::optional<Terms> Evaluator::fold_container(jit::Node* node, const Terms& inputs) {
  const c10::Symbol kind = node->kind();
  if (kind == c10::prim::ListConstruct || kind == c10::prim::TupleConstruct || kind == c10::prim::DictConstruct) {
    return Terms{container(node->output()->type(), inputs)};
  }
  if (inputs.empty() || !inputs[0]->items) return std::nullopt;
  const Terms& items = *inputs[0]->items;
  if (kind == c10::prim::TupleUnpack || kind == c10::prim::ListUnpack) {
    return items.size() == node->outputs().size() ? std::optional(items) : std::nullopt;
  }
  if (kind == c10::prim::TupleIndex) {
    const auto index = index_in(items.size(), inputs[1]);
    return index ? std::optional(Terms{items[*index]}) : std::nullopt;
  }
  if (kind == c10::aten::__getitem__ && inputs[0]->type->cast<c10::DictType>() && inputs[1]->is_constant()) {
    for (size_t end = items.size(); end > 0 && items[end - 2]->is_constant(); end -= 2) {
      if (*items[end - 2]->example == *inputs[1]->example) return Terms{items[end - 1]};
    }
  }
  if (!inputs[0]->type->cast<c10::ListType>()) return std::nullopt;
  if ((kind == c10::aten::eq || kind == c10::aten::ne) && inputs[1]->items &&
      *inputs[0]->type == *c10::ListType::ofInts()) {
    const Terms& others = *inputs[1]->items;
    TermRef equal = constant(items.size() == others.size());
    for (size_t i = 0; items.size() == others.size() && i < items.size(); ++i) {
      if (items[i] != others[i])
        equal = compute(c10::aten::__and__, {equal, compute(c10::aten::eq, {items[i], others[i]})});
    }
    return Terms{kind == c10::aten::eq ? equal : compute(c10::aten::__not__, {equal})};
  }
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (!schema || schema->is_vararg()) return std::nullopt;
  const auto list = schema->arguments()[0].type()->cast<c10::ListType>();
  if (!list || !list->getElementType()->cast<c10::VarType>()) return std::nullopt;
  if (schema->is_mutable() && inputs[0]->is_argument) return std::nullopt;
  return run_list_operator(node, inputs);
}

TermRef Evaluator::compute(c10::Symbol op, const Terms& numbers) {
  const auto values = c10::fmap(numbers, [this](const TermRef& number) { return out_.value_of(*number); });
  jit::Value* result = out_.graph->insert(op, std::vector<jit::NamedValue>(values.begin(), values.end()));
  const auto examples = run_on_examples(result->node(), numbers);
  Varies varies = Varies::Never;
  for (const TermRef& number : numbers) varies = std::max(varies, variation_of(*number));
  if (examples && varies == Varies::Never) return constant(examples->at(0));
  return out_.variable(result, examples ? std::optional(examples->at(0)) : std::nullopt, varies);
}

TermRef Evaluator::size_of(const TermRef& tensor, int64_t axis) {
  if (tensor->axes[axis] == Varies::Never) return constant(tensor->tensor().size(axis));
  return compute(c10::aten::size, {tensor, constant(axis)});
}

TermRef Evaluator::fold_query(jit::Node* node, const Terms& inputs) {
  static const std::set<std::string_view> kOfType = {
      "aten::dim",        "prim::dtype",       "prim::device",    "prim::layout",       "prim::is_cuda",
      "prim::is_cpu",     "prim::is_nested",   "prim::is_sparse", "prim::is_quantized", "aten::is_floating_point",
      "aten::is_complex", "aten::element_size"};
  static const std::set<std::string_view> kOfNumber = {"aten::Int", "aten::IntImplicit", "aten::ScalarImplicit",
                                                       "aten::item"};
  const c10::Symbol kind = node->kind();
  // An engine computes in the module's own types.
  if (std::string_view(kind.toQualString()).starts_with("aten::is_autocast_")) return constant(false);
  // It has no gradients either.
  if (kind == c10::Symbol::aten("is_grad_enabled") || kind == c10::prim::requires_grad) return constant(false);
  if (inputs.empty()) return nullptr;
  const TermRef& self = inputs[0];
  const auto is_known = [](const TermRef& term) { return term->example || term->items; };
  const auto is_none = [](const TermRef& term) { return term->example && term->example->isNone(); };
  if (kind == c10::prim::unchecked_cast || kind == c10::prim::unchecked_unwrap_optional ||
      kind == c10::aten::_unwrap_optional) {
    return is_known(self) && self->type->isSubtypeOf(*c10::unshapedType(node->output()->type())) ? self : nullptr;
  }
  if ((kind == c10::aten::__is__ || kind == c10::aten::__isnot__) && std::ranges::all_of(inputs, is_known) &&
      std::ranges::any_of(inputs, is_none)) {
    return constant(std::ranges::all_of(inputs, is_none) == (kind == c10::aten::__is__));
  }
  if (!self->is_tensor()) return nullptr;
  if ((kind == c10::aten::__is__ || kind == c10::aten::__isnot__) && self == inputs[1]) {
    return constant(kind == c10::aten::__is__);
  }
  if (self->number && kOfNumber.contains(kind.toQualString())) return self->number;
  if (kOfType.contains(kind.toQualString()) ||
      (kind == c10::Symbol::aten("numel") && variation_of(*self) == Varies::Never)) {
    return constant(run_on_examples(node, inputs).value().at(0));
  }
  if (kind == c10::aten::len && !self->axes.empty()) return size_of(self, 0);
  if (kind != c10::aten::size && kind != c10::Symbol::prim("shape")) return nullptr;
  if (inputs.size() == 2) {
    const auto axis = index_in(self->axes.size(), inputs[1]);
    return axis ? size_of(self, *axis) : nullptr;
  }
  Terms sizes;
  for (int64_t axis = 0; axis < std::ssize(self->axes); ++axis) sizes.push_back(size_of(self, axis));
  return container(c10::ListType::ofInts(), std::move(sizes));
}

TermRef Evaluator::number_in_result(jit::Node* node, const Terms& inputs) {
  if (inputs.empty() || node->outputs().size() != 1 || !node->output()->type()->cast<c10::TensorType>()) return nullptr;
  const TermRef a = number_in(inputs[0]), b = inputs.size() > 1 ? number_in(inputs[1]) : nullptr;
  if (!a || aliases_.hasWriters(node->output())) return nullptr;
  const c10::Symbol kind = node->kind();
  if (kind == c10::prim::NumToTensor || kind == c10::aten::detach) return a;
  if (kind == c10::aten::neg) return compute(kind, {a});
  if (!b) return nullptr;
  if (inputs.size() == 2) {
    if (kind == c10::aten::floor_divide) return compute(c10::aten::floordiv, {a, b});
    return kind == c10::aten::mul || kind == c10::aten::remainder ? compute(kind, {a, b}) : nullptr;
  }
  if (inputs.size() != 3 || !inputs[2]->is_constant()) return nullptr;
  if (kind == c10::aten::div && *inputs[2]->example == c10::IValue("floor"))
    return compute(c10::aten::floordiv, {a, b});
  if (kind == c10::aten::div && *inputs[2]->example == c10::IValue("trunc"))
    return compute(c10::aten::Int, {compute(kind, {a, b})});
  if (integer_of(inputs[2]) != 1) return nullptr;
  if (kind == c10::aten::rsub) return compute(c10::aten::sub, {b, a});
  return kind == c10::aten::add || kind == c10::aten::sub ? compute(kind, {a, b}) : nullptr;
}

}  // namespace cupola::bridge
