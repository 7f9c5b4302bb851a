// The sizes that a program covers: finding those that it misses, and joining it with an export for them.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "import/aten_graph.hpp"

namespace cupola::aten {

using InputShapes = std::vector<std::vector<int64_t>>;  // one for each tensor input

// A size that is scale * symbol + offset, which is all that torch.export allows an input.
struct LinearSize {
  int symbol;
  int64_t scale, offset;

  static std::optional<LinearSize> of(const Expr& size);
  int64_t solve(int64_t size) const { return (size - offset) / scale; }
};

std::vector<int64_t> hints_of(std::span<const Symbol> symbols);
// Puts an expression in place of each symbol, in the inputs' shapes and the guards, and gives the program new symbols.
// It leaves the alternatives alone.
void replace_symbols(Program& program, std::span<const Expr> replacements, std::vector<Symbol> symbols);
// Each symbol as an expression, which is a constant where its range has one size.
std::vector<Expr> exprs_of(std::span<const Symbol> symbols);
// Adds guards that keep `size` to the range of a symbol.
void guard_range(std::vector<Guard>& guards, const Expr& size, const Symbol& range);

// Makes the engine be tuned for these shapes too.
void add_profile(Program& program, const InputShapes& shapes);

// Shapes within the specs that the program and its alternatives all refuse. It tries the optimal ones, then the
// corners of the ranges, and then each size by itself.
std::optional<InputShapes> find_gap(const Program& program, const std::vector<InputSpec>& specs);

// Widens the ranges of `program`'s symbols to hold the sizes of `other`, another export of the same model, and gives
// `other` those symbols and those weights. Each then has guards that keep it to the sizes that it had. Throws
// Unsupported where the two are not called in the same way.
void join_ranges(Program& program, Program& other);

}  // namespace cupola::aten
