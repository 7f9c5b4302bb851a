// Has a product store the regular sample of its result that a later step would copy, such as a shortcut's pixels.
#include "fuse/program.hpp"
#include "fuse/stages.hpp"

namespace cupola {
namespace {

// Every element pays for the test, so the sample must be about a quarter or more.
constexpr int64_t kSparsest = 5;

// Where each axis of the index passes over all that the later ones reach, and the last has stride 1.
std::optional<std::vector<Expr>> nested_strides(const Shape& loops, const Expr& index) {
  std::vector<Expr> strides(loops.size());
  Expr reach = 0;
  for (int axis = static_cast<int>(loops.size()); axis-- > 0;) {
    const std::optional<Expr> stride = stride_along(index, axis);
    if (!stride || !provably_less_equal(reach + 1, *stride)) return std::nullopt;
    strides[axis] = *stride;
    reach = reach + (loops[axis] - 1) * *stride;
  }
  if (strides.empty() || strides.back() != 1 || dot(axes_of(loops), strides) != index) return std::nullopt;
  return strides;
}

}  // namespace

std::optional<Program> adopt_sample(const Program& product, const Expr& position, const Program& copy) {
  const Instruction* store = only_store(copy);
  if (copy.code.size() != 2 || store == nullptr || copy.outer != copy.rank() ||
      !provably_less_equal(element_count(product.loops), kSparsest * element_count(copy.loops))) {
    return std::nullopt;
  }
  Instruction load = copy.code[0];
  const std::optional<std::vector<Expr>> strides = nested_strides(copy.loops, load.index);
  if (!strides) return std::nullopt;

  std::vector<Expr> axes;
  Expr rest = position, overrun = 0;
  for (int axis = 0; axis < copy.rank(); ++axis) {
    const Expr steps = floor_div(rest, (*strides)[axis]);
    rest = mod(rest, (*strides)[axis]);
    axes.push_back(mod(steps, copy.loops[axis]));
    overrun = overrun + floor_div(steps, copy.loops[axis]);
  }
  // Only whole rows are stored as vectors.
  const Expr target = substitute_axes(store->index, axes);
  if (depends_on(overrun, Atom::Kind::Axis, 1) || stride_along(target, 1) != Expr(1)) return std::nullopt;

  Program adopted{product.loops, product.outer};
  ProgramWriter writer(adopted);
  load.index = position;
  const int value = writer.add(load);
  writer.store(store->slot, target, value, writer.at_most(overrun, 0));
  return adopted;
}

}  // namespace cupola
