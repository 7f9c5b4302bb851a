// Narrows a program to the sizes, types and layouts that the user asks for.
#include <algorithm>
#include <numeric>
#include <utility>

#include "import/aten_graph.hpp"
#include "import/size_math.hpp"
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

// torch.export allows a size to be a constant, or scale * symbol + offset.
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
  if (size.is_constant()) return;
  const Expr::Term& term = size.terms()[0];
  if (size.terms().size() > 1 || term.factors.size() > 1 || term.factors[0]->kind != Atom::Kind::Symbol ||
      term.coefficient < 0) {
    return;  // it follows from other sizes
  }
  const auto solve = [&](int64_t value) {
    if ((value - size.offset()) % term.coefficient != 0) refuse(fmt::format("it must be {}", to_string(size)));
    return (value - size.offset()) / term.coefficient;
  };
  const Request solved{solve(asked.min), solve(asked.opt), solve(asked.max)};
  if (requests.emplace(term.factors[0]->id, solved).first->second != solved) {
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

void narrow_symbols(Program& program, const std::map<int, Request>& requests) {
  std::vector<Expr> replacements;
  for (Symbol symbol : std::exchange(program.symbols, {})) {
    if (const auto found = requests.find(static_cast<int>(replacements.size())); found != requests.end()) {
      symbol = {symbol.name, found->second.min, found->second.max, found->second.opt};
    }
    const int id = static_cast<int>(program.symbols.size());
    replacements.push_back(symbol.min == symbol.max ? symbol.min : Expr::symbol(id, symbol.min, symbol.max));
    if (symbol.min != symbol.max) program.symbols.push_back(std::move(symbol));
  }
  const auto narrowed = [&](const Expr& size) {
    return substitute(size, [&](const Atom& atom) { return std::optional(replacements[atom.id]); });
  };
  for (Input& input : program.inputs) {
    for (Expr& size : input.shape) size = narrowed(size);
  }
  std::vector<int64_t> hints;
  for (const Symbol& symbol : program.symbols) hints.push_back(symbol.hint);
  for (const Guard& guard : std::exchange(program.guards, {})) {
    const Expr broken = narrowed(guard.must_be_zero);
    if (evaluate(broken, hints) != 0) {
      fail(ErrorKind::InvalidArgument, "the model was exported for sizes where {}, and the input specs break that",
           guard.text);
    }
    add_guard(program.guards, 1 - broken, guard.text);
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
  narrow_symbols(program, requests);
}

}  // namespace cupola::aten
