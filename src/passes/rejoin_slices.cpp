#include <algorithm>

#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// How far part `number` lies from the first, where the parts fill a grid that has `width` of them in a row.
Expr place_in_grid(const std::vector<Expr>& places, int64_t width, const Expr& number) {
  const Expr down = width < std::ssize(places) ? places[width] : 0;
  return mod(number, width) * places[1] + floor_div(number, width) * down;
}

Value as_one_view(Value x) {
  const NodeRef whole = x;
  if (!whole.is(Prim::Concat)) return {};
  const NodeRef first = whole.input(0), source = first.source();
  const int axis = whole->as<AxisAttr>().axis;
  const Expr length = first->shape[axis];
  if (!length.is_constant() || length == 0 || element_count(whole->shape) != element_count(source->shape)) return {};

  const int64_t parts = std::ssize(whole->inputs);
  std::vector<std::vector<Expr>> places(source->rank());  // along each of the source's axes, of each part
  for (int number = 0; number < parts; ++number) {
    const NodeRef part = whole.input(number);
    if (part.source().id() != source.id() || part->shape != first->shape) return {};
    for (int along = 0; along < source->rank(); ++along) {
      places[along].push_back(part.index()[along] - first.index()[along]);
      if (!places[along].back().is_constant()) return {};
    }
  }
  for (int64_t width = parts; width > 1; --width) {
    const auto is_a_grid = [&](const std::vector<Expr>& each) {
      int64_t number = 0;
      return std::ranges::all_of(each,
                                 [&](const Expr& place) { return place == place_in_grid(each, width, number++); });
    };
    if (parts % width != 0 || !std::ranges::all_of(places, is_a_grid)) continue;
    IndexMap in_part = axes_of(whole->shape);
    const Expr number = floor_div(in_part[axis], length);
    in_part[axis] = mod(in_part[axis], length);
    IndexMap index = compose(first.index(), in_part);
    for (size_t along = 0; along < index.size(); ++along)
      index[along] = index[along] + place_in_grid(places[along], width, number);
    return view(x.builder->at(source.id()), x.shape(), index);
  }
  return {};
}

}  // namespace

Graph rejoin_slices(const Graph& graph) { return Rewriter::run_on_copies(graph, as_one_view); }

}  // namespace cupola
