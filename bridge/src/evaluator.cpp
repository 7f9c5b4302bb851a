#include "evaluator.hpp"

namespace cupola::bridge {
namespace {

bool has_tag(const jit::Node* node, at::Tag tag) {
  const jit::Operator* op = node->maybeOperator();
  return op && std::ranges::count(op->getTags(), tag) > 0;
}

bool shape_follows_data(const jit::Node* node, const Terms& inputs) {
  // Composite operators lack the tag of those that they call.
  static const std::set<std::string_view> untagged = {"nonzero_numpy", "_pack_padded_sequence", "_pad_packed_sequence",
                                                      "repeat_interleave", "unique_dim_consecutive"};
  const std::string_view name = node->kind().toUnqualString();
  if (!node->kind().is_aten()) return !node->kind().is_prim();
  if (name == "index" && inputs[1]->items) {
    return std::ranges::any_of(*inputs[1]->items, [](const TermRef& index) {
      return index->value && (!index->is_tensor() || index->tensor().element_size() == 1);
    });
  }
  if (name == "where") return inputs.size() == 1;
  if (name == "one_hot") return !inputs[1]->is_constant() || inputs[1]->example->toInt() < 0;
  if (name == "tensor_split" || name == "repeat_interleave") return inputs.size() < 3 || inputs[1]->is_tensor();
  return untagged.contains(name) || has_tag(node, at::Tag::dynamic_output_shape);
}

bool is_squeeze(const jit::Node* node) {
  return node->kind() == c10::aten::squeeze || node->kind() == c10::Symbol::aten("squeeze_");
}

bool is_last_use(const jit::Value* value, const jit::Node* node) {
  return value->node()->owningBlock() == node->owningBlock() &&
         std::ranges::all_of(value->uses(), [&](const jit::Use& use) {
           return use.user->owningBlock() == node->owningBlock() && use.user->kind() != c10::prim::Return &&
                  (use.user == node || use.user->isBefore(node));
         });
}

bool holds_variable_tensor(const TermRef& term) {
  return term->items ? std::ranges::any_of(*term->items, holds_variable_tensor) : term->value && term->is_tensor();
}

// A norm in training mode writes its running statistics, though its schema does not say so.
bool updates_statistics(const c10::FunctionSchema& schema, const Terms& inputs) {
  const auto mean = schema.argumentIndexWithName("running_mean");
  if (!mean || !inputs[*mean]->is_constant() || !inputs[*mean]->is_tensor()) return false;
  return std::ranges::any_of(std::array{"training", "use_input_stats"}, [&](const char* name) {
    const auto flag = schema.argumentIndexWithName(name);
    return flag && (!inputs[*flag]->is_constant() || inputs[*flag]->example->toBool());
  });
}

[[noreturn]] void refuse_attribute(const std::string& name) {
  throw Error(CUPOLA_UNSUPPORTED,
              "libtorch cannot freeze the attribute '" + name +
                  "', as the module may change it. Pass state in and return it, or trace the module");
}

}  // namespace

// Freezing leaves each attribute that only seems to be written, such as the weights of nn.MultiheadAttention.
TermRef Evaluator::attribute(jit::Node* node, const Term& owner) {
  const std::string& name = node->s(c10::attr::name);
  const c10::IValue object = owner.value == out_.graph->inputs()[0] ? self_ : owner.example.value_or(c10::IValue());
  if (node->kind() == c10::prim::SetAttr || !object.isObject()) refuse_attribute(name);
  const c10::IValue value = object.toObjectRef().getAttr(name);
  if (value.isTensor() && value.toTensor().defined())
    return constant(unfrozen_.emplace_back(name, value.toTensor().detach()).second);
  if (value.isPtrType() && !value.isModule() && !value.isString()) refuse_attribute(name);
  return constant(value);
}

void Evaluator::refuse_writes_to_attributes(jit::Node* node, const Terms& inputs) const {
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (schema && updates_statistics(*schema, inputs)) {
    throw Error(CUPOLA_UNSUPPORTED,
                c10::str(node->kind().toQualString(),
                         " is in training mode; call eval() first, and before the module is traced"));
  }
  for (size_t i = 0; schema && !unfrozen_.empty() && i < std::min(inputs.size(), schema->arguments().size()); ++i) {
    const c10::AliasInfo* alias = schema->arguments()[i].alias_info();
    if (!alias || !alias->isWrite()) continue;
    for (const TermRef& written : inputs[i]->items.value_or(Terms{inputs[i]})) {
      if (!written->type->cast<c10::TensorType>()) continue;
      for (const auto& [name, tensor] : unfrozen_) {
        if (!written->is_tensor() || written->tensor().is_alias_of(tensor)) refuse_attribute(name);
      }
    }
  }
}

TermRef Evaluator::term_of(jit::Value* value) const {
  return value->node()->kind() == c10::prim::Constant ? constant(jit::toIValue(value).value()) : terms_.at(value);
}

Terms Evaluator::run(jit::Block* block, const Terms& arguments) {
  const auto terms_of = [this](at::ArrayRef<jit::Value*> values) {
    return c10::fmap(values, [this](jit::Value* value) { return term_of(value); });
  };
  for (size_t i = 0; i < arguments.size(); ++i) terms_[block->inputs()[i]] = arguments[i];
  for (jit::Node* node : block->nodes()) {
    if (node->kind() == c10::prim::Constant || node->kind() == c10::aten::warn) continue;
    const Terms results = evaluate(node, terms_of(node->inputs()));
    for (size_t i = 0; i < results.size(); ++i) terms_[node->outputs()[i]] = results[i];
    // A large model's activations do not all fit in memory.
    for (jit::Value* input : node->inputs()) {
      if (is_last_use(input, node)) terms_.erase(input);
    }
  }
  return terms_of(block->outputs());
}

Terms Evaluator::evaluate(jit::Node* node, const Terms& inputs) {
  const c10::Symbol kind = node->kind();
  if (kind == c10::prim::If) return branch(node, inputs[0]);
  if (kind == c10::prim::Loop) return loop(node, inputs);
  if (kind == c10::prim::RaiseException && depth_ == 0) {
    throw Error(CUPOLA_INVALID_ARGUMENT, c10::str("the module raises an exception for these inputs: ",
                                                  inputs[0]->example.value_or(""), "\n", node->sourceRange().str()));
  }
  if ((kind == c10::prim::GetAttr || kind == c10::prim::SetAttr) && node->input(0)->type()->is_module()) {
    return {attribute(node, *inputs[0])};
  }
  if (kind == c10::prim::PythonOp || !node->blocks().empty()) {
    throw Error(CUPOLA_UNSUPPORTED,
                c10::str("Cupola cannot compile ", kind.toQualString(), " here:\n", node->sourceRange().str()));
  }
  if (auto results = fold_container(node, inputs)) return *results;
  if (TermRef result = fold_query(node, inputs)) return {result};
  refuse_writes_to_attributes(node, inputs);
  const TermRef number = number_in_result(node, inputs);
  Terms results = apply(node, inputs);
  if (number) results[0]->number = number;
  return results;
}

std::optional<jit::Stack> Evaluator::run_on_examples(jit::Node* node, const Terms& inputs) const {
  const jit::Operator* op = node->maybeOperator();
  if (!op || node->kind() == c10::prim::Uninitialized || (node->hasSideEffects() && node->outputs().empty()))
    return std::nullopt;
  jit::Stack stack;
  for (const TermRef& input : inputs) {
    const auto example = example_of(*input);
    if (!example) return std::nullopt;
    stack.push_back(*example);
  }
  if (op->schema().is_vararg()) stack.emplace_back(std::ssize(inputs));
  try {
    op->getOperation(node)(stack);
    return stack;
  } catch (const c10::LinAlgError&) {
    return std::nullopt;  // the example's values are to blame, not its shape
  } catch (const c10::Error& error) {
    const auto follows_data = [](const TermRef& input) { return variation_of(*input) == Varies::WithData; };
    if (depth_ > 0 || std::ranges::any_of(inputs, follows_data)) return std::nullopt;
    throw Error(
        CUPOLA_INVALID_ARGUMENT,
        c10::str("the module fails on inputs of the spec's shapes, types and domains, in ", node->kind().toQualString(),
                 ": ", error.what_without_backtrace(), "\n", node->sourceRange().str()));
  }
}

TermRef Evaluator::unpack(jit::Value* list, const c10::IValue& example, Varies varies) {
  Terms items;
  const auto examples = example.toListRef();
  for (jit::Value* item : out_.graph->insertNode(out_.graph->createListUnpack(list, examples.size()))->outputs()) {
    items.push_back(out_.variable(item, examples[items.size()], varies));
  }
  return container(list->type(), std::move(items));
}

// Ranks are folded, so each axis that a squeeze may drop must be of size 1 just where the example's is.
void Evaluator::require_same_rank(jit::Node* node, const Terms& inputs) {
  const TermRef& tensor = inputs[0];
  const int64_t rank = std::ssize(tensor->axes);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const auto may_name_it = [&](const TermRef& named) {
      return !named->is_constant() || !named->example->isInt() || (named->example->toInt() + rank) % rank == axis;
    };
    if (tensor->axes[axis] != Varies::WithSizes) continue;
    if (inputs.size() > 1 && std::ranges::none_of(inputs[1]->items.value_or(Terms{inputs[1]}), may_name_it)) continue;
    const bool is_one = tensor->tensor().size(axis) == 1;
    require(compute(is_one ? c10::aten::eq : c10::aten::ne, {size_of(tensor, axis), constant(1)}), true, node,
            "squeeze gives the rank that it gave while compiling");
  }
}

Terms Evaluator::apply(jit::Node* node, const Terms& inputs) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  Varies varies = shape_follows_data(node, inputs) ? Varies::WithData : Varies::Never;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool gives_container = std::ranges::any_of(
        node->outputs(), [](const jit::Value* output) { return !output->type()->containedTypes().empty(); });
    const bool may_keep = !schema || schema->is_mutable() || gives_container;
    if (may_keep && inputs[i]->items && aliases_.hasWriters(node->input(i))) out_.share(*inputs[i]);
    varies = std::max(varies, variation_of(*inputs[i]));
  }
  if (varies == Varies::WithSizes && is_squeeze(node)) require_same_rank(node, inputs);
  std::optional<jit::Stack> examples = run_on_examples(node, inputs);
  if (varies == Varies::WithData && is_squeeze(node)) examples.reset();  // its rank is not certain

  // Work on constant tensors is left to the core, which folds it in its own way.
  const auto is_foldable = [](const c10::IValue& result) {
    return !result.type()->isSubtypeOf(*c10::TensorType::get()) && !result.isTensorList() && !result.isGenericDict() &&
           !result.isObject();
  };
  if (examples && std::ranges::all_of(inputs, [](const TermRef& input) { return is_all_constant(*input); }) &&
      std::ranges::all_of(*examples, is_foldable) && !node->hasSideEffects() && !node->isNondeterministic() &&
      !schema->is_mutable()) {
    return c10::fmap(*examples, constant);
  }

  jit::Node* copy = out_.graph->createClone(node, [this](jit::Value* input) { return out_.value_of(*term_of(input)); });
  out_.graph->insertNode(copy);
  Terms results;
  for (jit::Value* output : copy->outputs()) {
    const size_t index = results.size();
    output->setType(c10::unshapedType(output->type()));
    const auto example = examples ? std::optional(examples->at(index)) : std::nullopt;
    const jit::use_list& uses = node->output(index)->uses();
    const bool has_fixed_length =
        varies == Varies::Never || (uses.size() == 1 && uses[0].user->kind() == c10::prim::ListUnpack);
    if (example && example->isTensorList() && has_fixed_length) {
      results.push_back(unpack(output, *example, varies));
    } else if (example && example->isTensor()) {
      results.push_back(out_.variable(output, example, varies));
    } else {
      const bool follows_sizes = varies == Varies::WithSizes &&
                                 (node->kind() == c10::Symbol::aten("numel") || node->kind() == c10::aten::size ||
                                  std::ranges::none_of(inputs, holds_variable_tensor));
      results.push_back(out_.variable(output, example, follows_sizes ? Varies::WithSizes : Varies::WithData));
    }
  }
  // Such an operator may have given the tensor that it writes another shape.
  for (size_t i = 0; schema && i < std::min(inputs.size(), schema->arguments().size()); ++i) {
    const bool is_reshaped = schema->arguments()[i].is_out() || (i == 0 && has_tag(node, at::Tag::inplace_view));
    if (!is_reshaped) continue;
    const bool is_callers = inputs[i]->value && inputs[i]->value->node() == out_.graph->param_node() &&
                            !schema->arguments()[i].is_out() && node->kind() != c10::Symbol::aten("detach_");
    if (results.size() != 1 || depth_ > 0 || is_callers) {
      throw Error(CUPOLA_UNSUPPORTED,
                  "Cupola cannot compile this change of a tensor's shape in place:\n" + node->sourceRange().str());
    }
    *inputs[i] = *results[0];
  }
  return results;
}

}  // namespace cupola::bridge
