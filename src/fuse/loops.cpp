// Gives a loop nest the form in which its indices are simplest and its innermost loop is contiguous.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "fuse/program.hpp"
#include "ir/polynomial.hpp"

namespace cupola {
namespace {

using Code = Instruction::Code;

constexpr int kMostLoops = 12;

// Order only steers speed, so any plausible value will do for a dynamic size.
Expr at_typical_sizes(const Expr& expr) {
  return substitute(expr, [](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind == Atom::Kind::Symbol)
      return std::clamp<int64_t>(64, atom.range.min, std::max(atom.range.min, atom.range.max));
    return atom.kind == Atom::Kind::Value ? std::optional<Expr>(0) : std::nullopt;
  });
}

// The mean distance in memory between neighbours along each axis. Unlike a stride, any index has one.
std::vector<double> slopes(const Expr& index, std::span<const int64_t> extents) {
  const Expr typical = at_typical_sizes(index);
  std::vector<int64_t> position(extents.size());
  for (size_t axis = 0; axis < extents.size(); ++axis) position[axis] = extents[axis] / 2;
  std::vector<double> result(extents.size());
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (extents[axis] < 2) continue;
    position[axis] = 0;
    const int64_t first = evaluate(typical, {}, position);
    position[axis] = extents[axis] - 1;
    result[axis] =
        std::abs(static_cast<double>(evaluate(typical, {}, position) - first) / static_cast<double>(position[axis]));
    position[axis] = extents[axis] / 2;
  }
  return result;
}

// Whether it loads, from places that data gives, runs that fill whole vectors.
bool gathers_runs(const Instruction& access, const Program& program) {
  if (access.writes() || !depends_on(access.index, Atom::Kind::Value)) return false;
  for (int axis = 0; axis < program.rank(); ++axis) {
    if (stride_along(access.index, axis) == Expr(1) && exact_div(program.loops[axis], 8)) return true;
  }
  return false;
}

// The index, where each value from data counts as one step along those of its axes that nothing else moves along.
// So the result of a resize or a look-up keeps the layout of its source.
Expr with_values_as_steps(const Expr& index, const Program& program, const std::vector<Placement>& placements) {
  return substitute(index, [&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind != Atom::Kind::Value) return std::nullopt;
    Expr steps = 0;
    for (int axis = 0; axis < program.rank(); ++axis) {
      if ((placements[atom.id].axes >> axis & 1U) != 0 && !depends_on(index, Atom::Kind::Axis, axis))
        steps = steps + Expr::axis(axis, program.loops[axis]);
    }
    return steps;
  });
}

int count_divisions(const Program& program) {
  int count = 0;
  for (const Instruction& instruction : program.code) {
    for_each_atom(instruction.index, [&](const Atom& atom) {
      count += !atom.is_size && (atom.kind == Atom::Kind::FloorDiv || atom.kind == Atom::Kind::Mod) ? 1 : 0;
    });
  }
  return count;
}

Program with_split(Program program, int axis, const Expr& high, const Expr& low) {
  Shape loops = program.loops;
  loops[axis] = low;
  loops.insert(loops.begin() + axis, high);
  std::vector<Expr> axes = axes_of(loops);
  axes[axis] = axes[axis] * low + axes[axis + 1];
  axes.erase(axes.begin() + axis + 1);
  change_axes(program, loops, program.outer + (axis < program.outer ? 1 : 0), axes);
  return program;
}

bool split_a_loop(Program& program) {
  std::vector<std::pair<int, Expr>> candidates;
  for (const Instruction& instruction : program.code) {
    for_each_atom(instruction.index, [&](const Atom& atom) {
      if (atom.kind != Atom::Kind::FloorDiv && atom.kind != Atom::Kind::Mod) return;
      for (const auto& [variable, stride] : cofactors(atom.a)) {
        const auto low = variable->kind == Atom::Kind::Axis ? exact_div(atom.b, stride) : std::nullopt;
        if (low && *low != 1 && low->range().min >= 0) candidates.emplace_back(variable->id, *low);
      }
    });
  }
  for (const auto& [axis, low] : candidates) {
    const auto high = exact_div(program.loops[axis], low);
    if (!high || *high == 1) continue;
    Program split = with_split(program, axis, *high, low);
    if (count_divisions(split) >= count_divisions(program)) continue;
    program = std::move(split);
    return true;
  }
  return false;
}

void reorder_loops(Program& program) {
  std::vector<int> order = memory_order(program);
  std::erase_if(order, [&](int axis) { return program.loops[axis] == 1; });
  const auto inner = std::stable_partition(order.begin(), order.end(), [&](int axis) { return axis < program.outer; });
  Shape loops;
  std::vector<Expr> axes(program.loops.size());
  for (const int axis : order) {
    axes[axis] = Expr::axis(static_cast<int>(loops.size()), program.loops[axis]);
    loops.push_back(program.loops[axis]);
  }
  change_axes(program, loops, static_cast<int>(inner - order.begin()), axes);
}

// Joins `axis` and the next, where every index treats them as one.
void join_loops(Program& program, int axis) {
  for (const Instruction& instruction : program.code) {
    const auto high = stride_along(instruction.index, axis), low = stride_along(instruction.index, axis + 1);
    if (!high || !low || *high != *low * program.loops[axis + 1]) return;
  }
  Shape loops = program.loops;
  loops[axis] = loops[axis] * loops[axis + 1];
  loops.erase(loops.begin() + axis + 1);
  std::vector<Expr> axes = axes_of(loops);
  axes.insert(axes.begin() + axis, 0);
  change_axes(program, loops, program.outer - (axis < program.outer ? 1 : 0), axes);
}

}  // namespace

std::vector<int> memory_order(const Program& program) {
  std::vector<int64_t> extents;
  for (const Expr& extent : program.loops) extents.push_back(at_typical_sizes(extent).offset());
  // The widest access decides. Among equals a store does, since scattered writes cost more than scattered reads.
  std::vector<double> deciding(extents.size());
  double widest = 0;
  const std::vector<Placement> placements = place(program);
  for (const Instruction& instruction : program.code) {
    if (instruction.code != Code::Load && !instruction.writes()) continue;
    const bool gathers = gathers_runs(instruction, program);
    const std::vector<double> slope =
        slopes(gathers ? with_values_as_steps(instruction.index, program, placements) : instruction.index, extents);
    double width = instruction.writes() ? 1.5 : 1;
    for (size_t axis = 0; axis < extents.size(); ++axis)
      width *= slope[axis] > 0 ? static_cast<double>(extents[axis]) : 1;
    if (width <= widest) continue;
    widest = width;
    deciding = slope;
  }
  // Axes along which that access does not move keep their places.
  std::vector<int> order(extents.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<int> moving = order;
  std::erase_if(moving, [&](int axis) { return deciding[axis] == 0; });
  std::vector<int> sorted = moving;
  std::stable_sort(sorted.begin(), sorted.end(), [&](int a, int b) { return deciding[a] > deciding[b]; });
  for (size_t i = 0; i < moving.size(); ++i) order[moving[i]] = sorted[i];
  return order;
}

void normalise_loops(Program& program) {
  while (program.rank() < kMostLoops && split_a_loop(program)) {
  }
  reorder_loops(program);
  for (int axis = program.rank() - 2; axis >= 0; --axis) {
    if (axis + 1 != program.outer) join_loops(program, axis);
  }
}

}  // namespace cupola
