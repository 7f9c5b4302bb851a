// The rule is that of python/cupola/accuracy.py, for programs that have no Python.
#include "check.hpp"

#include <ATen/Context.h>
#include <torch/csrc/jit/runtime/interpreter.h>

namespace cupola::bridge {
namespace {

constexpr double kTimesEager = 3, kTimesAverage = 10, kTf32Floor = 2e-3;
// Where libtorch's own error cannot be measured, it is taken to be at most this.
constexpr double kTimesFloor = 100, kLoosestBound = 0.05;
// A tie in an argmax, or a branch on a rounded value, may fall either way on one input. A fault shows on most.
constexpr int kRetries = 4, kFailedRetries = 2;

using Leaves = std::vector<c10::IValue>;

double floor_of(c10::ScalarType type) {
  return type == at::kBFloat16 ? 1.6e-2 : type == at::kHalf ? 2e-3 : type == at::kFloat ? 1e-5 : 1e-12;
}

void add_leaves(const c10::IValue& value, Leaves& leaves) {
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) add_leaves(entry.value(), leaves);
  } else if (value.isList() || value.isTuple()) {
    for (const c10::IValue& item : value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef()) {
      add_leaves(item, leaves);
    }
  } else {
    leaves.push_back(value);
  }
}

// The result's leaves, and then the arguments', which the call may have written.
template <class Call>
Leaves outcome_of(const jit::Stack& arguments, const Call& call) {
  Leaves leaves;
  add_leaves(call(arguments), leaves);
  for (const c10::IValue& argument : arguments) add_leaves(argument, leaves);
  return leaves;
}

at::Tensor converted(const at::Tensor& tensor, c10::ScalarType type) {
  return tensor.defined() && tensor.is_floating_point() && tensor.dim() > 0 ? tensor.to(type) : tensor;
}

// Makes the block compute all its floats in one type.
void convert_floats(jit::Block* block, c10::ScalarType type) {
  for (jit::Node* node : block->nodes()) {
    for (jit::Block* inner : node->blocks()) convert_floats(inner, type);
    const jit::WithInsertPoint before(node);
    jit::Graph& graph = *node->owningGraph();
    if (node->kind() == c10::prim::Constant) {
      const c10::IValue held = jit::toIValue(node->output()).value();
      const auto convert = [&](const at::Tensor& tensor) { return converted(tensor, type); };
      if (held.isTensor()) node->output()->replaceAllUsesWith(graph.insertConstant(convert(held.toTensor())));
      if (held.isTensorList()) {
        node->output()->replaceAllUsesWith(graph.insertConstant(c10::fmap(held.toTensorVector(), convert)));
      }
    }
    const c10::FunctionSchema* schema = node->maybeSchema();
    for (size_t i = 0; schema && !schema->is_vararg() && i < node->inputs().size(); ++i) {
      if (!schema->arguments()[i].name().ends_with("dtype")) continue;
      const auto code = jit::toIValue(node->input(i));
      if (!code || !code->isInt() || !c10::isFloatingType(code->toScalarType())) continue;
      node->replaceInput(i, graph.insertConstant(type));
    }
  }
}

double largest(const at::Tensor& values) { return values.numel() == 0 ? 0 : values.abs().max().item<double>(); }

struct Judged {
  at::Tensor ours, eager;
  at::Tensor rounded, precise;  // libtorch's, in the engine's precision and in float64; undefined where it failed
};

std::string float_fault(const Judged& given, double floor) {
  const at::Tensor ours = given.ours.to(at::kDouble), eager = given.eager.to(at::kDouble);
  const at::Tensor precise = given.precise.defined() ? given.precise.to(at::kDouble) : eager;
  const at::Tensor finite = eager.isfinite().logical_and(precise.to(given.eager.scalar_type()).isfinite());
  const at::Tensor same = ours.eq(eager).logical_or(ours.isnan().logical_and(eager.isnan()));
  const at::Tensor explained = same.logical_or(ours.isfinite().logical_and(precise.isfinite()));
  if (!explained.all().item<bool>()) return "has NaNs or infinities where libtorch's has not, or lacks libtorch's";

  // Dividing first keeps the squares finite.
  const double peak = std::max(largest(precise.masked_select(finite)), std::numeric_limits<double>::min());
  const at::Tensor exact = precise.masked_select(finite).div(peak);
  if (exact.numel() == 0) return "";
  const auto errors_of = [&](const at::Tensor& values) {
    return values.to(at::kDouble).masked_select(finite).div(peak).sub(exact).abs();
  };
  const double norm = exact.norm().item<double>();
  const at::Tensor errors = norm > 0 ? errors_of(ours) : ours.masked_select(finite).abs();
  const auto relative = [&](const at::Tensor& values) { return values.norm().item<double>() / (norm > 0 ? norm : 1); };
  const at::Tensor theirs =
      given.rounded.defined() && given.precise.defined() ? errors_of(given.rounded) : at::Tensor();
  const bool is_measured = theirs.defined() && std::isfinite(relative(theirs));
  const double bound = is_measured ? std::max(kTimesEager * relative(theirs), floor)
                                   : std::max(std::min(kTimesFloor * floor, kLoosestBound), floor);
  if (relative(errors) > bound)
    return c10::str("has a relative error of ", relative(errors), ", and the bound is ", bound);
  const double rms = (norm > 0 ? norm : 1) / std::sqrt(static_cast<double>(exact.numel()));
  const at::Tensor limits = exact.abs().add(rms).mul(kTimesAverage * bound);
  const auto wrong = errors.gt(limits.clamp_min(is_measured ? kTimesEager * largest(theirs) : 0)).sum().item<int64_t>();
  return wrong == 0 ? "" : c10::str("is far out in ", wrong, " of ", exact.numel(), " elements");
}

std::string tolerance_fault(const Judged& given, const Tolerance& tolerance) {
  const at::Tensor ours = given.ours.to(at::kDouble), eager = given.eager.to(at::kDouble);
  const at::Tensor same = ours.eq(eager).logical_or(ours.isnan().logical_and(eager.isnan()));
  const double difference = largest(ours.sub(eager).masked_fill(same, 0));
  const double bound =
      tolerance.atol.value_or(0) + tolerance.rtol.value_or(0) * largest(eager.masked_select(eager.isfinite()));
  return difference <= bound ? "" : c10::str("differs by up to ", difference, ", and atol and rtol allow ", bound);
}

// `share` of them may be decided by rounding.
std::string integer_fault(const Judged& given, double share) {
  const auto differing = [&](const at::Tensor& other) {
    return other.defined() ? other.ne(given.eager).sum().item<int64_t>() : 0;
  };
  const auto by_rounding = static_cast<double>(std::max(differing(given.precise), differing(given.rounded)));
  const int64_t wrong = differing(given.ours), count = given.eager.numel();
  if (static_cast<double>(wrong) <= kTimesEager * by_rounding + share * static_cast<double>(count)) return "";
  return c10::str("is wrong in ", wrong, " of ", count, " elements");
}

class AccuracyCheck {
 public:
  AccuracyCheck(const jit::Module& compiled, const std::shared_ptr<jit::Graph>& source, const Signature& signature,
                const Settings& settings, const Tolerance& tolerance, c10::Device device)
      : compiled_(compiled),
        source_(source),
        signature_(signature),
        tolerance_(tolerance),
        device_(device),
        lowered_(lowered_precision(settings)),
        floor_(floor_of(lowered_.value_or(signature.usual_type()))) {
    const bool tf32 = is_set(settings, "allow_tf32_conv") || is_set(settings, "allow_tf32_matmul");
    if (device.is_cuda() && tf32 && !is_set(settings, "disable_tf32")) floor_ = std::max(floor_, kTf32Floor);
  }

  void run() const {
    // A quantised engine answers to its own budget.
    if (lowered_ == at::kChar && !has_tolerance()) return;
    check_at(&Input::opt_shape);
    for (const auto shape : {&Input::min_shape, &Input::max_shape}) {
      try {
        if (signature_.differs_from_opt(shape)) check_at(shape);
      } catch (const AccuracyError&) {
        throw;
      } catch (const std::exception& refusal) {
        logging::log(logging::kWARNING, "the compiled module refuses an end of its range: " + message_of(refusal));
      }
    }
  }

 private:
  void check_at(Signature::Corner shape) const {
    const std::string fault = fault_at(shape, 0);
    int failures = 0;
    for (int seed = 1; !fault.empty() && seed <= kRetries; ++seed) {
      if (!fault_at(shape, seed).empty() && ++failures == kFailedRetries) {
        throw AccuracyError("the compiled module differs from the original: " + fault);
      }
    }
  }

  bool has_tolerance() const { return tolerance_.atol || tolerance_.rtol; }

  // Nothing where libtorch fails: a made-up input may not suit the model, and an operator may lack a type.
  Leaves reference(Signature::Corner shape, int seed, std::optional<c10::ScalarType> type) const {
    try {
      const std::shared_ptr<jit::Graph> graph = source_->copy();
      if (type) convert_floats(graph->block(), *type);
      const auto convert = [&](const at::Tensor& tensor) {
        return type ? converted(tensor, *type) : signature_.on_entry(tensor);
      };
      return outcome_of(signature_.example_call(shape, seed, convert), [&](jit::Stack stack) {
        stack.insert(stack.begin(), compiled_._ivalue());
        signature_.add_defaults(stack);
        jit::InterpreterState(jit::Code(graph, "reference")).run(stack);
        return stack.at(0);
      });
    } catch (const std::exception& error) {
      logging::log(logging::kINFO, "the accuracy check could not run the original module: " + message_of(error));
      return {};
    }
  }

  std::string fault_at(Signature::Corner shape, int seed) const {
    const KeptGenerators generators(device_);
    const Leaves eager = reference(shape, seed, std::nullopt);
    if (eager.empty()) return "";
    const bool is_random = generators.have_drawn();
    const Leaves ours = outcome_of(signature_.example_call(shape, seed, std::identity()),
                                   [&](const jit::Stack& stack) { return compiled_.get_method("forward")(stack); });
    if (is_random) return "";
    if (ours.size() != eager.size()) return "its result has another structure";
    const Leaves precise = has_tolerance() ? Leaves() : reference(shape, seed, at::kDouble);
    const bool is_lowered = lowered_ && lowered_ != signature_.usual_type() && !has_tolerance();
    const Leaves rounded = is_lowered ? reference(shape, seed, lowered_) : eager;

    const size_t result_count = eager.size() - signature_.leaf_count();
    for (size_t i = 0; i < eager.size(); ++i) {
      if (!eager[i].isTensor() || !eager[i].toTensor().defined()) continue;
      const at::Tensor& expected = eager[i].toTensor();
      const auto like_expected = [&](const Leaves& others) {
        const bool fits =
            others.size() == eager.size() && others[i].isTensor() && others[i].toTensor().sizes() == expected.sizes();
        return fits ? others[i].toTensor() : at::Tensor();
      };
      const bool is_result = i < result_count;
      const Judged given{like_expected(ours), expected, like_expected(rounded), like_expected(precise)};
      const std::string fault = fault_in(given, is_result);
      if (!fault.empty())
        return c10::str(is_result ? "output " : "input ", is_result ? i : i - result_count, " ", fault);
    }
    return "";
  }

  std::string fault_in(const Judged& given, bool is_result) const {
    const at::Tensor& eager = given.eager;
    if (!given.ours.defined()) return c10::str("does not have the shape ", eager.sizes());
    if (given.ours.device() != eager.device()) return c10::str("is not on ", eager.device());
    if (is_result && given.ours.dtype() != eager.dtype()) return c10::str("is not of type ", eager.scalar_type());
    if (eager.is_complex() || eager.layout() != at::kStrided) return "";  // libtorch made both
    if (!eager.is_floating_point()) return integer_fault(given, floor_);
    if (has_tolerance()) return tolerance_fault(given, tolerance_);
    return float_fault(given, std::max(floor_, floor_of(given.ours.scalar_type())));
  }

  const jit::Module& compiled_;
  const std::shared_ptr<jit::Graph>& source_;
  const Signature& signature_;
  Tolerance tolerance_;
  c10::Device device_;
  std::optional<c10::ScalarType> lowered_;
  double floor_;
};

}  // namespace

KeptGenerators::KeptGenerators(c10::Device device) {
  for (const c10::Device& each : {c10::Device(at::kCPU), device}) {
    at::Generator generator = at::globalContext().defaultGenerator(each);
    const std::scoped_lock lock(generator.mutex());
    states_.emplace_back(generator, generator.get_state());
  }
}

KeptGenerators::~KeptGenerators() {
  for (auto& [generator, state] : states_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
}

bool KeptGenerators::have_drawn() const {
  return std::ranges::any_of(states_, [](const auto& kept) { return !kept.first.get_state().equal(kept.second); });
}

void check_accuracy(const jit::Module& compiled, const std::shared_ptr<jit::Graph>& source, const Signature& signature,
                    const Settings& settings, const Tolerance& tolerance, c10::Device device) {
  AccuracyCheck(compiled, source, signature, settings, tolerance, device).run();
}

}  // namespace cupola::bridge
