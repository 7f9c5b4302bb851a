// Narrows a program to the sizes, types and layouts that the user asks for.
#include <algorithm>
#include <numeric>
#include <utility>

#include "import/aten_graph.hpp"
#include "import/size_math.hpp"
#include "import/size_ranges.hpp"
#include "ir/alternatives.hpp"
#include "ir/error.hpp"

namespace cupola::aten {
namespace {

struct Request {
  int64_t min, opt, max;
  bool operator==(const Request&) const = default;
};

std::string describe(int64_t least, int64_t most) {
  if (most >= kUnbounded) return fmt::format("{} or more", least);
  return least == most ? fmt::format("{}", least) : fmt::format("{} to {}", least, most);
}

void request_size(const Input& input, size_t axis, Request asked, std::map<int, Request>& requests) {
  const Expr& size = input.shape[axis];
  const auto refuse = [&](std::string_view why) {
    fail(ErrorKind::InvalidArgument, "axis {} of input '{}' cannot have size {}: {}", axis, input.name,
         describe(asked.min, asked.max), why);
  };
  if (asked.min > asked.opt || asked.opt > asked.max) refuse("its sizes must be ordered as min, opt, max");
  if (asked.min < size.range().min || asked.max > size.range().max) {
    refuse(fmt::format("the model was exported for {}; export it again with these sizes",
                       describe(size.range().min, size.range().max)));
  }
  const std::optional<LinearSize> linear = LinearSize::of(size);
  if (!linear) return;  // it is fixed, or follows from other sizes
  const auto solve = [&](int64_t value) {
    if ((value - linear->offset) % linear->scale != 0) refuse(fmt::format("it must be {}", to_string(size)));
    return linear->solve(value);
  };
  const Request solved{solve(asked.min), solve(asked.opt), solve(asked.max)};
  if (requests.emplace(linear->symbol, solved).first->second != solved) {
    refuse("it is tied to another axis, whose spec differs");
  }
}

void apply_spec(Input& input, const InputSpec& spec, std::map<int, Request>& requests) {
  const size_t rank = input.shape.size();
  if (spec.dtype && *spec.dtype != input.dtype) {
    input.converted_to = input.converted_to.value_or(input.dtype);
    input.dtype = *spec.dtype;
  }
  if (!spec.order.empty()) {
    std::vector<int> axes(rank);
    std::iota(axes.begin(), axes.end(), 0);
    if (!std::is_permutation(axes.begin(), axes.end(), spec.order.begin(), spec.order.end())) {
      fail(ErrorKind::InvalidArgument, "the memory format asked for input '{}' does not fit its {} axes", input.name,
           rank);
    }
    input.order = spec.order == axes ? std::vector<int>{} : spec.order;
  }
  if (spec.min.empty() && spec.opt.empty() && spec.max.empty()) return;
  if (spec.min.size() != rank || spec.opt.size() != rank || spec.max.size() != rank) {
    fail(ErrorKind::InvalidArgument, "input '{}' has {} axes, but its spec has {}", input.name, rank, spec.opt.size());
  }
  for (size_t axis = 0; axis < rank; ++axis) {
    request_size(input, axis, {spec.min[axis], spec.opt[axis], spec.max[axis]}, requests);
  }
}

// Keeps one of a model's branches to the ranges in `asked`, and drops the symbols that those fix. The hints are those
// asked for where `takes_hints`. Gives what stands in the way, if anything does.
std::optional<std::string> narrow(Program& program, const std::vector<Symbol>& asked, bool takes_hints) {
  std::vector<Symbol> kept;
  std::vector<Expr> replacements;
  for (size_t id = 0; id < asked.size(); ++id) {
    Symbol symbol = program.symbols[id];
    symbol.min = std::max(symbol.min, asked[id].min);
    symbol.max = std::min(symbol.max, asked[id].max);
    if (symbol.min > symbol.max) return symbol.name + " has another range";
    symbol.hint = std::clamp(takes_hints ? asked[id].hint : symbol.hint, symbol.min, symbol.max);
    const int new_id = static_cast<int>(kept.size());
    replacements.push_back(symbol.min == symbol.max ? symbol.min : Expr::symbol(new_id, symbol.min, symbol.max));
    if (asked[id].min != asked[id].max) kept.push_back(std::move(symbol));
  }
  replace_symbols(program, replacements, kept);
  const std::vector<int64_t> hints = hints_of(kept);
  for (const Guard& guard : std::exchange(program.guards, {})) {
    if (evaluate(guard.must_be_zero, hints) != 0) return guard.text;
    add_guard(program.guards, 1 - guard.must_be_zero, guard.text);
  }
  return std::nullopt;
}

void narrow_symbols(Program& program, const std::map<int, Request>& requests) {
  std::vector<Symbol> asked = program.symbols;
  for (const auto& [id, request] : requests) asked[id] = {asked[id].name, request.min, request.max, request.opt};
  const std::vector<int64_t> best = hints_of(asked);
  bool is_taken = false;
  for (Program& other : std::exchange(program.alternatives, {})) {
    const bool takes_hints = !admits(asked, program.guards, best) && admits(other.symbols, other.guards, best);
    is_taken = is_taken || takes_hints;
    if (!narrow(other, asked, takes_hints)) program.alternatives.push_back(std::move(other));
  }
  if (const auto obstacle = narrow(program, asked, !is_taken)) {
    fail(ErrorKind::InvalidArgument, "the model was exported for sizes where {}, and the input specs break that",
         *obstacle);
  }
}

}  // namespace

void apply_input_specs(Program& program, const std::vector<InputSpec>& specs) {
  if (specs.empty()) return;
  std::vector<Input*> tensors;
  for (Input& input : program.inputs) {
    if (!input.constant) tensors.push_back(&input);
  }
  if (specs.size() != tensors.size()) {
    fail(ErrorKind::InvalidArgument, "the model takes {} tensors, but there are {} input specs", tensors.size(),
         specs.size());
  }
  std::map<int, Request> requests;
  for (size_t i = 0; i < specs.size(); ++i) apply_spec(*tensors[i], specs[i], requests);
  for (Program& other : program.alternatives) {
    for (size_t i = 0; i < other.inputs.size(); ++i) {
      other.inputs[i].dtype = program.inputs[i].dtype;
      other.inputs[i].converted_to = program.inputs[i].converted_to;
      other.inputs[i].order = program.inputs[i].order;
    }
  }
  narrow_symbols(program, requests);
}

}  // namespace cupola::aten
