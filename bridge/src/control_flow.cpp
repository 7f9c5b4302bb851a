// Branches and loops: followed where their conditions are constant, and otherwise kept, with their blocks specialised.
#include "evaluator.hpp"

namespace cupola::bridge {
namespace {

// A longer loop would make an engine that takes longer to build than the loop could ever save.
constexpr int64_t kMostUnrolled = 1024;

bool always_raises(const jit::Block* block) {
  return std::ranges::any_of(block->nodes().begin(), block->nodes().end(),
                             [](const jit::Node* node) { return node->kind() == c10::prim::RaiseException; });
}

// The axes of a tensor that is `a` or `b`; nothing unless both have one rank, type and device.
std::optional<std::vector<Varies>> either_axes(const Term& a, const Term& b) {
  if (!a.is_tensor() || !b.is_tensor() || a.axes.size() != b.axes.size() ||
      a.tensor().scalar_type() != b.tensor().scalar_type() || a.tensor().device() != b.tensor().device()) {
    return std::nullopt;
  }
  std::vector<Varies> axes;
  for (int64_t axis = 0; axis < std::ssize(a.axes); ++axis) {
    const bool is_same = a.tensor().size(axis) == b.tensor().size(axis);
    axes.push_back(is_same ? std::max(a.axes[axis], b.axes[axis]) : Varies::WithData);
  }
  return axes;
}

// A variable for `value`, of which at most what `like` says is known.
TermRef variable_like(Specialised& out, jit::Value* value, const Term& like) {
  if (like.is_tensor() && value->type()->cast<c10::TensorType>()) return out.variable(value, like.tensor(), like.axes);
  return out.variable(value, like.is_tensor() ? std::nullopt : like.example, Varies::WithData);
}

// What holds for both `a` and `b`.
Term either(const Term& a, const Term& b) {
  if (auto axes = either_axes(a, b)) return {.example = a.example, .axes = std::move(*axes)};
  const bool are_numbers = a.example && b.example && !a.is_tensor() && a.example->type() == b.example->type();
  return {.example = are_numbers ? a.example : std::nullopt};
}

}  // namespace

void Evaluator::require(const TermRef& condition, bool expected, jit::Node* source, const std::string& meaning) {
  jit::Value* holds = (expected ? condition : compute(c10::aten::__not__, {condition}))->value;
  const std::string message = meaning + ":\n" + source->sourceRange().str();
  insert_check(*out_.graph, holds, "the inputs are not such that " + message)->s_(c10::attr::name, message);
}

jit::Node* Evaluator::start_control_flow(jit::Node* node, const Terms& inputs) {
  for_each_read(node, [&](jit::Value* value) {
    const TermRef term = term_of(value);
    if (!term->items) return;
    for (const TermRef& item : *term->items) out_.share(*item);
    if (aliases_.hasWriters(value)) out_.share(*term);
  });
  const auto values = c10::fmap(inputs, [this](const TermRef& input) { return out_.value_of(*input); });
  jit::Node* kept = out_.graph->insertNode(out_.graph->create(node->kind(), values, 0));
  kept->copyMetadata(node);
  for (const jit::Value* output : node->outputs()) kept->addOutput()->setType(c10::unshapedType(output->type()));
  return kept;
}

Terms Evaluator::run_inside(jit::Block* source, jit::Block* target, const Terms& arguments) {
  const jit::WithInsertPoint inside(target);
  ++depth_;
  Terms results = run(source, arguments);
  --depth_;
  for (const TermRef& result : results) target->registerOutput(out_.value_of(*result));
  return results;
}

Terms Evaluator::branch(jit::Node* node, const TermRef& condition) {
  if (condition->example && condition->varies != Varies::WithData) {
    const bool taken = condition->example->toBool();
    if (condition->is_constant()) return run(node->blocks()[taken ? 0 : 1], {});
    if (always_raises(node->blocks()[taken ? 1 : 0])) {
      require(condition, taken, node, "the module's check of sizes holds");
      return run(node->blocks()[taken ? 0 : 1], {});
    }
  }
  jit::Node* kept = start_control_flow(node, {condition});
  const Terms a = run_inside(node->blocks()[0], kept->addBlock(), {});
  const Terms b = run_inside(node->blocks()[1], kept->addBlock(), {});
  // What a branch gives after an exception, or for a variable that it has not set, is never read.
  const auto is_unread = [&](size_t branch, size_t output) {
    const jit::Block* block = kept->blocks()[branch];
    return always_raises(block) || block->outputs()[output]->node()->kind() == c10::prim::Uninitialized;
  };
  Terms results;
  for (size_t i = 0; i < a.size(); ++i) {
    const Term like = either(is_unread(0, i) ? *b[i] : *a[i], is_unread(1, i) ? *a[i] : *b[i]);
    results.push_back(variable_like(out_, kept->output(i), like));
  }
  return results;
}

// The inputs are the most trips, the condition and the carried values. The body takes the trip's number and those
// values, and gives the condition and those values.
Terms Evaluator::loop(jit::Node* node, Terms inputs) {
  if (!inputs[0]->is_constant() || !inputs[1]->is_constant()) return keep_loop(node, inputs);
  jit::Block* body = node->blocks()[0];
  const int64_t trips = inputs[0]->example->toInt();
  const bool is_while = trips == std::numeric_limits<int64_t>::max() && !body->inputs()[0]->hasUses();
  const bool is_for = body->outputs()[0]->node()->kind() == c10::prim::Constant;
  if (!is_while && (!is_for || trips > kMostUnrolled)) return keep_loop(node, inputs);
  for (int64_t trip = 0; trip < trips; ++trip) {
    // The body of a while loop does not count its trips, so TorchScript can take over at any.
    if (!inputs[1]->is_constant() || trip == kMostUnrolled) return keep_loop(node, inputs);
    if (!inputs[1]->example->toBool()) break;
    Terms arguments(inputs.begin() + 1, inputs.end());
    arguments[0] = constant(trip);
    std::ranges::copy(run(body, arguments), inputs.begin() + 1);
  }
  return {inputs.begin() + 2, inputs.end()};
}

// Assumes that each trip keeps the carried types, and gives up what one does not keep until the rest is so.
Terms Evaluator::keep_loop(jit::Node* node, const Terms& inputs) {
  jit::Node* kept = start_control_flow(node, inputs);
  std::vector<Term> carried;
  for (size_t i = 2; i < inputs.size(); ++i) carried.push_back(either(*inputs[i], *inputs[i]));
  for (bool is_settled = false; !is_settled;) {
    if (!kept->blocks().empty()) kept->eraseBlock(0);
    jit::Block* body = kept->addBlock();
    Terms arguments = {out_.variable(body->addInput()->setType(c10::IntType::get()), c10::IValue(0), Varies::WithData)};
    for (size_t i = 0; i < carried.size(); ++i) {
      arguments.push_back(variable_like(out_, body->addInput()->setType(kept->output(i)->type()), carried[i]));
    }
    const Terms results = run_inside(node->blocks()[0], body, arguments);
    is_settled = true;
    for (size_t i = 0; i < carried.size(); ++i) {
      Term next = either(carried[i], *results[i + 1]);
      is_settled &= next.example.has_value() == carried[i].example.has_value() && next.axes == carried[i].axes;
      carried[i] = std::move(next);
    }
  }
  Terms results;
  for (size_t i = 0; i < carried.size(); ++i) results.push_back(variable_like(out_, kept->output(i), carried[i]));
  return results;
}

}  // namespace cupola::bridge
