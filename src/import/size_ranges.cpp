#include "import/size_ranges.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <map>
#include <tuple>
#include <utility>

#include "import/size_math.hpp"
#include "ir/alternatives.hpp"
#include "ir/error.hpp"

namespace cupola::aten {
namespace {

constexpr size_t kMostCorners = 729;
// Of a longer range, this many sizes at its low end are tried, and as many that are spread over it.
constexpr int64_t kMostTried = 4096;

template <class AProgram>
auto tensors_of(AProgram& program) {
  std::vector<decltype(program.inputs.data())> tensors;
  for (auto& input : program.inputs) {
    if (!input.constant) tensors.push_back(&input);
  }
  return tensors;
}

// Calls visit(input, axis, size) for the axes that give a symbol. Throws unless each input has `rank(input)` axes.
void for_each_symbol_axis(const Program& program, size_t inputs, const std::function<size_t(size_t)>& rank,
                          const std::function<void(size_t, size_t, LinearSize)>& visit) {
  const auto tensors = tensors_of(program);
  if (inputs != tensors.size()) {
    fail(ErrorKind::InvalidArgument, "the model takes {} tensors, but there are {} shapes", tensors.size(), inputs);
  }
  for (size_t input = 0; input < inputs; ++input) {
    const Shape& shape = tensors[input]->shape;
    if (rank(input) == 0) continue;
    if (rank(input) != shape.size()) {
      fail(ErrorKind::InvalidArgument, "input '{}' has {} axes, not {}", tensors[input]->name, shape.size(),
           rank(input));
    }
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (const auto size = LinearSize::of(shape[axis])) visit(input, axis, *size);
    }
  }
}

bool covers(const Program& program, Sizes sizes) {
  return admits(program.symbols, program.guards, sizes) ||
         std::ranges::any_of(program.alternatives, [&](const Program& other) { return covers(other, sizes); });
}

bool same_constant(const Argument& a, const Argument& b) {
  const auto equal = [&]<class T>(const T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T> || std::is_same_v<T, std::string>) {
      return value == std::get<T>(b.value);
    } else {
      return std::is_same_v<T, Ref> || std::is_same_v<T, Argument::None>;
    }
  };
  return a.value.index() == b.value.index() && std::visit(equal, a.value);
}

void require_same_calls(const Program& program, const Program& other) {
  const auto same_input = [](const Input& a, const Input& b) {
    if (a.constant || b.constant) return a.constant && b.constant && same_constant(*a.constant, *b.constant);
    return a.dtype == b.dtype && a.shape.size() == b.shape.size();
  };
  const auto same_output = [](const Output& a, const Output& b) { return same_constant(a.value, b.value); };
  if (program.in_spec != other.in_spec || !std::ranges::equal(program.inputs, other.inputs, same_input)) {
    fail(ErrorKind::Unsupported, "the two exports take different inputs");
  }
  if (program.out_spec != other.out_spec || !std::ranges::equal(program.outputs, other.outputs, same_output)) {
    fail(ErrorKind::Unsupported, "the model returns other kinds of results at those sizes");
  }
}

void share_weights(const Program& program, Program& other) {
  std::map<std::string_view, const Weight*> known;
  for (const Weight& weight : program.weights) known[weight.name] = &weight;
  for (Weight& weight : other.weights) {
    const auto found = known.find(weight.name);
    if (found == known.end()) continue;
    const Tensor &ours = found->second->tensor, &theirs = weight.tensor;
    if (ours.dtype == theirs.dtype && ours.shape == theirs.shape &&
        (ours.bytes() == 0 || std::memcmp(ours.data.get(), theirs.data.get(), ours.bytes()) == 0)) {
      weight.tensor = ours;
    } else if (weight.kind != Weight::Kind::Constant) {
      fail(ErrorKind::Unsupported, "the two exports have different values of '{}'", weight.name);
    }
  }
}

}  // namespace

std::optional<LinearSize> LinearSize::of(const Expr& size) {
  if (size.terms().size() != 1) return std::nullopt;
  const Expr::Term& term = size.terms()[0];
  if (term.factors.size() != 1 || term.factors[0]->kind != Atom::Kind::Symbol || term.coefficient < 0)
    return std::nullopt;
  return LinearSize{term.factors[0]->id, term.coefficient, size.offset()};
}

std::vector<int64_t> hints_of(std::span<const Symbol> symbols) {
  return Graph{.symbols = {symbols.begin(), symbols.end()}}.size_hints();
}

std::vector<Expr> exprs_of(std::span<const Symbol> symbols) {
  std::vector<Expr> exprs;
  for (const Symbol& symbol : symbols) {
    const auto id = static_cast<int>(exprs.size());
    exprs.push_back(symbol.min == symbol.max ? symbol.min : Expr::symbol(id, symbol.min, symbol.max));
  }
  return exprs;
}

void replace_symbols(Program& program, std::span<const Expr> replacements, std::vector<Symbol> symbols) {
  const auto replace = [&](Expr& size) {
    size = substitute(size, [&](const Atom& atom) { return std::optional(replacements[atom.id]); });
  };
  for (Input& input : program.inputs) std::ranges::for_each(input.shape, replace);
  for (Guard& guard : program.guards) replace(guard.must_be_zero);
  std::erase_if(program.guards, [](const Guard& guard) { return guard.must_be_zero == 0; });
  program.symbols = std::move(symbols);
}

void guard_range(std::vector<Guard>& guards, const Expr& size, const Symbol& range) {
  add_guard(guards, is_at_most(range.min, size), fmt::format("{} >= {}", range.name, range.min));
  if (range.max < kUnbounded) {
    add_guard(guards, is_at_most(size, range.max), fmt::format("{} <= {}", range.name, range.max));
  }
}

void add_profile(Program& program, const InputShapes& shapes) {
  std::vector<int64_t> sizes = hints_of(program.symbols);
  for_each_symbol_axis(
      program, shapes.size(), [&](size_t input) { return shapes[input].size(); },
      [&](size_t input, size_t axis, LinearSize size) { sizes[size.symbol] = size.solve(shapes[input][axis]); });
  const auto tensors = tensors_of(program);
  for (size_t input = 0; input < shapes.size(); ++input) {
    if (shapes[input].empty() || evaluate(tensors[input]->shape, sizes) == shapes[input]) continue;
    fail(ErrorKind::InvalidArgument, "a profile gives input '{}' a shape that does not fit the model's other sizes",
         tensors[input]->name);
  }
  if (!covers(program, sizes)) fail(ErrorKind::InvalidArgument, "a profile has sizes that the export does not cover");
  const auto add = [&](Program& to) {
    for (size_t id = 0; id < sizes.size(); ++id) to.symbols[id].profiles.push_back(sizes[id]);
  };
  add(program);
  std::ranges::for_each(program.alternatives, add);
}

std::optional<InputShapes> find_gap(const Program& program, const std::vector<InputSpec>& specs) {
  // One axis of several inputs with one range is most often one size, as that of tokens and their mask is.
  using Asked = std::tuple<size_t, int64_t, int64_t, int64_t>;  // the axis, opt, min and max
  std::map<Asked, std::vector<int>> moving;
  std::vector<int64_t> best = hints_of(program.symbols);
  std::vector<bool> seen(best.size());
  for_each_symbol_axis(
      program, specs.size(), [&](size_t input) { return specs[input].opt.size(); },
      [&](size_t input, size_t axis, LinearSize size) {
        if (seen[size.symbol]) return;
        seen[size.symbol] = true;
        const InputSpec& spec = specs[input];
        best[size.symbol] = size.solve(spec.opt[axis]);
        moving[{axis, best[size.symbol], size.solve(spec.min[axis]), size.solve(spec.max[axis])}].push_back(
            size.symbol);
      });

  std::vector<int64_t> sizes;
  const auto move = [&](const std::vector<int>& symbols, int64_t size) {
    for (const int symbol : symbols) sizes[symbol] = size;
  };
  const auto find = [&] {
    for (const size_t end : {0, 1, 2}) {
      sizes = best;
      for (const auto& [asked, symbols] : moving) {
        move(symbols, std::array{std::get<1>(asked), std::get<2>(asked), std::get<3>(asked)}[end]);
      }
      if (!covers(program, sizes)) return true;
    }
    for (size_t corner = 1, rest = 0; corner < kMostCorners && rest == 0; ++corner) {
      rest = corner;
      for (const auto& [asked, symbols] : moving) {
        move(symbols, std::array{std::get<1>(asked), std::get<2>(asked), std::get<3>(asked)}[rest % 3]);
        rest /= 3;
      }
      if (!covers(program, sizes)) return true;
    }
    for (const auto& [asked, symbols] : moving) {
      sizes = best;
      const auto [axis, opt, low, high] = asked;
      const int64_t step = 1 + (high - low) / kMostTried;
      for (int64_t size = low; size <= high; size += size - low < kMostTried ? 1 : step) {
        move(symbols, size);
        if (!covers(program, sizes)) return true;
      }
    }
    return false;
  };
  if (!find()) return std::nullopt;
  InputShapes shapes;
  for (const Input* input : tensors_of(program)) shapes.push_back(evaluate(input->shape, sizes));
  return shapes;
}

void join_ranges(Program& program, Program& other) {
  require_same_calls(program, other);
  share_weights(program, other);

  const auto theirs = tensors_of(other);
  const std::vector<int64_t> their_hints = hints_of(other.symbols);
  std::vector<Symbol> narrow = program.symbols, wide = program.symbols;
  for_each_symbol_axis(
      program, theirs.size(), [&](size_t input) { return theirs[input]->shape.size(); },
      [&](size_t input, size_t axis, LinearSize size) {
        const Expr& their_size = theirs[input]->shape[axis];
        const auto [low, high] = their_size.range();
        Symbol& own = narrow[size.symbol];
        own.min = std::max<int64_t>(size.solve(low), 0);
        own.max = std::max(high >= kUnbounded ? kUnbounded : size.solve(high), own.min);
        own.hint = std::clamp(size.solve(evaluate(their_size, their_hints)), own.min, own.max);
      });
  for (size_t id = 0; id < wide.size(); ++id) {
    wide[id].min = std::min(wide[id].min, narrow[id].min);
    wide[id].max = std::max(wide[id].max, narrow[id].max);
  }

  Program shaped{.inputs = program.inputs};
  replace_symbols(shaped, exprs_of(narrow), narrow);
  const auto ours = tensors_of(shaped);
  std::vector<Expr> replacements(their_hints.begin(), their_hints.end());
  for_each_symbol_axis(
      other, ours.size(), [&](size_t input) { return ours[input]->shape.size(); },
      [&](size_t input, size_t axis, LinearSize size) {
        replacements[size.symbol] = floor_div(ours[input]->shape[axis] - size.offset, size.scale);
      });
  const std::vector<Symbol> their_symbols = other.symbols;
  replace_symbols(other, replacements, narrow);
  for (size_t id = 0; id < replacements.size(); ++id) guard_range(other.guards, replacements[id], their_symbols[id]);
  for (size_t input = 0; input < ours.size(); ++input) {
    for (size_t axis = 0; axis < ours[input]->shape.size(); ++axis) {
      add_guard(other.guards, is_equal(theirs[input]->shape[axis], ours[input]->shape[axis]),
                fmt::format("{}.shape[{}] is as it was exported", ours[input]->name, axis));
    }
    theirs[input]->shape = ours[input]->shape;
    theirs[input]->order = ours[input]->order;
  }

  const std::vector<Symbol> before = program.symbols;
  const std::vector<Expr> widened = exprs_of(wide);
  replace_symbols(program, widened, wide);
  for (size_t id = 0; id < before.size(); ++id) guard_range(program.guards, widened[id], before[id]);
}

}  // namespace cupola::aten
