#include "backends/cpu/tiling.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "backends/cpu/routines.hpp"

namespace cupola::cpu {
namespace {

using Code = Instruction::Code;

constexpr int64_t kTileElements = 2048;   // a few such values fit the first-level cache
constexpr int64_t kLongestRow = 8192;     // reduced in one piece, so that later stages recompute nothing
constexpr int64_t kMostFoldedRows = 128;  // they are summed one after another, which loses accuracy

// How one load or store moves through memory.
struct Access {
  std::vector<int64_t> strides;     // of its affine terms
  std::vector<uint32_t> irregular;  // the axes of each other term
  uint32_t axes = 0;
};

std::vector<Access> accesses_of(const Program& program, const std::vector<Placement>& placements) {
  std::vector<Access> accesses;
  for (const Instruction& instruction : program.code) {
    if (instruction.code != Code::Load && !instruction.writes()) continue;
    Access access{std::vector<int64_t>(program.rank()), {}, axes_in(instruction.index, placements)};
    for (const Expr::Term& term : instruction.index.terms()) {
      if (term.factors.size() == 1 && term.factors[0]->kind == Atom::Kind::Axis) {
        access.strides[term.factors[0]->id] = term.coefficient;
      } else {
        access.irregular.push_back(axes_in(Expr::from_terms(0, {term}), placements));
      }
    }
    accesses.push_back(std::move(access));
  }
  return accesses;
}

class TilingSearch {
 public:
  explicit TilingSearch(const Program& program)
      : program_(program),
        extents_(evaluate(program.loops, {})),
        placements_(place(program)),
        accesses_(accesses_of(program, placements_)) {}

  Tiling best() const {
    std::vector<int> axes;  // innermost first, so that those win ties
    for (int axis = program_.rank() - 1; axis >= 0; --axis) {
      if (extents_[axis] > 1) axes.push_back(axis);
    }
    if (axes.empty()) return {};
    if (axes.size() == 1) return sized(-1, axes[0]);
    if (writes_may_collide(program_)) return sized(extents_[axes[0]] <= 64 ? axes[1] : -1, axes[0]);
    Tiling best;
    double least = std::numeric_limits<double>::infinity();
    for (const int column : axes) {
      for (const int row : axes) {
        if (row == column) continue;
        const Tiling tiling = sized(row, column);
        if (const double cycles = cost(tiling); cycles < least) {
          least = cycles;
          best = tiling;
        }
      }
    }
    return best;
  }

 private:
  bool is_inner(int axis) const { return axis >= program_.outer; }

  // Equal blocks of at most about `limit`.
  int64_t block(int axis, int64_t limit, int64_t multiple) const {
    const int64_t extent = extents_[axis];
    return extent <= limit ? extent : round_up(divide_up(extent, divide_up(extent, limit)), multiple);
  }

  Tiling sized(int row, int column) const {
    int64_t limit = is_inner(column) ? kLongestRow : kTileElements;
    if (row < 0) return {row, column, 1, block(column, limit, 16)};
    if (is_inner(row) && !is_inner(column)) limit = 256;
    const bool transposes = std::ranges::any_of(
        accesses_, [&](const Access& access) { return access.strides[row] == 1 && access.strides[column] > 1; });
    if (transposes) limit = std::max<int64_t>(64, kTileElements / extents_[row] / 16 * 16);
    const int64_t columns = block(column, limit, 16);
    const int64_t rows =
        std::clamp<int64_t>(kTileElements / columns, 1, is_inner(row) ? kMostFoldedRows : kTileElements);
    return {row, column, block(row, rows, transposes ? 4 : 1), columns};
  }

  // A rough count of cycles for each iteration of the nest.
  double cost(const Tiling& tiling) const {
    const uint32_t row_bit = 1U << tiling.row_axis, column_bit = 1U << tiling.column_axis;
    const auto rows = static_cast<double>(tiling.rows), columns = static_cast<double>(tiling.columns);
    const auto steps = static_cast<double>(program_.code.size());
    double cycles = steps * (3 / columns + 30 / (rows * columns));
    for (const Access& access : accesses_) {
      if (!(access.axes & column_bit)) continue;
      const int64_t stride = access.strides[tiling.column_axis], row_stride = access.strides[tiling.row_axis];
      const double strided = stride == 1 ? 0.1 : row_stride == 1 ? 0.7 + 8 / rows : std::abs(stride) <= 4 ? 1 : 4;
      double each = strided;
      if (stride == 1 && row_stride != tiling.columns) each += 4 / columns;
      uint32_t irregular = 0;
      for (const uint32_t axes : access.irregular) {
        irregular |= axes;
        if (axes & column_bit) each += axes & row_bit ? 6 : 4 / rows;
      }
      // Computed offsets make a copy of each element, or of each row.
      if (irregular & column_bit) each += stride == 0 ? 1.3 - strided : 1;
      if (irregular & row_bit) each += 10 / columns;
      cycles += access.axes & row_bit ? each : each / rows;
    }
    int64_t reduced = 1;
    for (int axis = program_.outer; axis < program_.rank(); ++axis) reduced *= extents_[axis];
    if (is_inner(tiling.column_axis)) cycles += 15 / (is_inner(tiling.row_axis) ? rows * columns : columns);
    if (!is_inner(tiling.column_axis) && reduced > 64) cycles += 2 / (is_inner(tiling.row_axis) ? rows : 1);
    return cycles;
  }

  const Program& program_;
  std::vector<int64_t> extents_;
  std::vector<Placement> placements_;
  std::vector<Access> accesses_;
};

}  // namespace

uint32_t axes_in(const Expr& index, const std::vector<Placement>& placements) {
  uint32_t axes = 0;
  for_each_atom(index, [&](const Atom& atom) {
    if (atom.kind == Atom::Kind::Axis) axes |= 1U << atom.id;
    if (atom.kind == Atom::Kind::Value) axes |= placements[atom.id].axes;
  });
  return axes;
}

Program with_sizes(const Program& program, Sizes sizes) {
  Program sized = program;
  for (Expr& extent : sized.loops) extent = evaluate(extent, sizes);
  for (Instruction& instruction : sized.code) {
    instruction.index = substitute(instruction.index, [&](const Atom& atom) -> std::optional<Expr> {
      if (atom.kind == Atom::Kind::Symbol) return sizes[atom.id];
      if (atom.kind == Atom::Kind::Axis) return Expr::axis(atom.id, sized.loops[atom.id]);
      return Expr::value(atom.id, evaluate(atom.a, sizes));
    });
  }
  return sized;
}

void merge_axes(Program& program) {
  if (std::ranges::count(program.loops, Expr(0)) > 0) return;
  int previous = -1;
  for (int axis = 0; axis < program.rank(); ++axis) {
    if (axis == program.outer) previous = -1;
    const Expr extent = program.loops[axis];
    if (extent == 1) continue;
    const auto treats_as_one = [&](const Instruction& instruction) {
      const auto major = stride_along(instruction.index, previous), minor = stride_along(instruction.index, axis);
      return major && minor && *major == *minor * extent;
    };
    if (previous >= 0 && std::ranges::all_of(program.code, treats_as_one)) {
      program.loops[axis] = extent * std::exchange(program.loops[previous], 1);
      const std::vector<Expr> axes = axes_of(program.loops);
      for (Instruction& instruction : program.code) instruction.index = substitute_axes(instruction.index, axes);
    }
    previous = axis;
  }
}

bool writes_may_collide(const Program& program) {
  return std::ranges::any_of(program.code, [&](const Instruction& instruction) {
    if (!instruction.writes()) return false;
    if (instruction.code == Code::Combine || depends_on(instruction.index, Atom::Kind::Value)) return true;
    for (int axis = 0; axis < program.outer; ++axis) {
      if (program.loops[axis] != 1 && !depends_on(instruction.index, Atom::Kind::Axis, axis)) return true;
    }
    return false;
  });
}

Tiling choose_tiling(const Program& program) { return TilingSearch(program).best(); }

}  // namespace cupola::cpu
