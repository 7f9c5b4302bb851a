#include "onnx/views.hpp"

#include <algorithm>
#include <set>

#include "ir/polynomial.hpp"
#include "onnx/rearrangement.hpp"
#include "passes/match.hpp"

namespace cupola::onnx {
namespace {

using Kind = Atom::Kind;

Order axes_longer_than_one(const Shape& shape) {
  Order axes = in_order(static_cast<int>(shape.size()));
  std::erase_if(axes, [&](int axis) { return shape[axis] == 1; });
  return axes;
}

Shape squeezed(const Shape& shape) { return permuted(shape, axes_longer_than_one(shape)); }

// `x` has the elements of `sizes`, none of which is 1. It reshapes before or after it transposes only where it must.
Wire transposed(Writer& writer, Wire x, const Shape& sizes, const Order& order, const Shape& result) {
  if (std::ranges::is_sorted(order)) return writer.reshape(x, result);
  const bool ends_there = squeezed(result) == permuted(sizes, order);
  if (squeezed(x.shape) != sizes) {
    Shape padded(ends_there ? result.size() - sizes.size() : 0, 1);
    padded.insert(padded.end(), sizes.begin(), sizes.end());
    x = writer.reshape(x, padded);
  }
  const Order long_axes = axes_longer_than_one(x.shape);
  Order short_axes = in_order(x.rank()), whole;
  std::erase_if(short_axes, [&](int axis) { return x.shape[axis] != 1; });
  const bool fits = ends_there && x.shape.size() == result.size();
  size_t next_short = 0, next_long = 0;
  for (size_t place = 0; place < x.shape.size(); ++place) {
    const bool is_short = fits ? result[place] == 1 : place < short_axes.size();
    whole.push_back(is_short ? short_axes[next_short++] : long_axes[order[next_long++]]);
  }
  return writer.reshape(writer.transpose(x, whole), result);
}

Wire rearranged(Writer& writer, const Wire& source, const Rearrangement& steps, const Shape& shape) {
  const auto& [split, cuts, kept, digits, crops] = steps;
  Wire x = writer.slice(writer.reshape(source, split), cuts);
  Order order = in_order(static_cast<int>(kept.size()));
  std::ranges::sort(order, {}, [&](int place) { return kept[place]; });
  Shape unexpanded(digits.size(), 1);
  for (const int digit : kept) unexpanded[digit] = digits[digit];
  if (unexpanded == digits) {
    x = transposed(writer, x, permuted(digits, kept), order, crops.empty() ? shape : crops[0].shape);
  } else {
    x = writer.expand(transposed(writer, x, permuted(digits, kept), order, unexpanded), digits);
  }
  for (const auto& [whole, axis, cut] : crops) {
    std::vector<Cut> all;
    for (const Expr& size : whole) all.push_back({0, size});
    all[axis] = cut;
    x = writer.slice(writer.reshape(x, whole), all);
  }
  return writer.reshape(x, shape);
}

// Where each pixel of an image is repeated a whole number of times.
Wire enlarged(Writer& writer, const Wire& source, const Shape& shape, const IndexMap& index) {
  if (source.rank() != 4 || shape.size() != 4 || !is_float(source.dtype) || shape == source.shape) return {};
  std::vector<Scalar> scales;
  for (int axis = 0; axis < 4; ++axis) {
    const std::optional<Expr> factor = exact_div(shape[axis], source.shape[axis]);
    if (!factor || !factor->is_constant() || (axis < 2 && *factor != 1)) return {};
    // With other factors the float arithmetic of Resize could pick a neighbour.
    const int64_t times = factor->constant();
    if ((times & (times - 1)) != 0 || index[axis] != floor_div(Expr::axis(axis, shape[axis]), times)) return {};
    scales.emplace_back(times);
  }
  return writer.add("Resize", {source, Wire(), writer.list(DType::F32, scales, {4})}, source.dtype, shape,
                    {{"mode", "nearest"}, {"coordinate_transformation_mode", "asymmetric"}, {"nearest_mode", "floor"}});
}

// The axes of the view along which this position changes.
std::set<int> axes_in(const Expr& position, const std::vector<Wire>& values) {
  std::set<int> axes;
  for_each_atom(position, [&](const Atom& atom) {
    if (atom.kind == Kind::Axis) axes.insert(atom.id);
    if (atom.kind != Kind::Value) return;
    for (const int axis : axes_longer_than_one(values[atom.id].shape)) axes.insert(axis);
  });
  return axes;
}

// Axes of the source, and those of the view that decide them and no others.
struct Part {
  Order source;
  std::set<int> view;
};

std::vector<Part> independent_parts(const IndexMap& index, const std::vector<Wire>& values) {
  std::vector<Part> parts;
  for (int axis = 0; axis < std::ssize(index); ++axis) {
    Part joined{{axis}, axes_in(index[axis], values)};
    std::erase_if(parts, [&](const Part& part) {
      if (std::ranges::none_of(part.view, [&](int shared) { return joined.view.contains(shared); })) return false;
      joined.source.insert(joined.source.end(), part.source.begin(), part.source.end());
      joined.view.insert(part.view.begin(), part.view.end());
      return true;
    });
    std::ranges::sort(joined.source);
    parts.push_back(std::move(joined));
  }
  return parts;
}

bool uses_data(const IndexMap& index) {
  return std::ranges::any_of(index, [](const Expr& position) { return depends_on(position, Kind::Value); });
}

// The one axis along which the index is not the position itself, if the tensors agree in size along the others.
std::optional<int> only_moving_axis(const Shape& source, const Shape& shape, const IndexMap& index) {
  if (source.size() != shape.size() || shape.empty()) return std::nullopt;
  Order moving = in_order(static_cast<int>(shape.size()));
  std::erase_if(moving,
                [&](int axis) { return source[axis] == shape[axis] && index[axis] == Expr::axis(axis, shape[axis]); });
  return moving.size() == 1 ? std::optional(moving[0]) : std::nullopt;
}

// Gathers one part, which leaves a view that is simpler.
Wire gathered(Writer& writer, const Wire& source, const Shape& shape, const IndexMap& index,
              const std::vector<Wire>& values, const Part& part) {
  const Order view_axes(part.view.begin(), part.view.end());
  const Shape lengths = permuted(source.shape, part.source), taken = permuted(shape, view_axes);
  const Wire all_positions = writer.positions(dot(permuted(index, part.source), dense_strides(lengths)), shape, values);
  // Flattening may have simplified an axis away.
  Shape spread(shape.size(), 1);
  for (const int axis : view_axes) spread[axis] = shape[axis];
  const Wire positions = writer.reshape(writer.expand(all_positions, spread), taken);

  const int place = part.source[0];
  Order order = in_order(source.rank());
  std::erase_if(order, [&](int axis) { return std::ranges::count(part.source, axis) > 0; });
  Shape flat = permuted(source.shape, order), result = flat;
  IndexMap rest = permuted(index, order);
  order.insert(order.begin() + place, part.source.begin(), part.source.end());
  flat.insert(flat.begin() + place, element_count(lengths));
  result.insert(result.begin() + place, taken.begin(), taken.end());
  const IndexMap plain = permuted(axes_of(shape), view_axes);
  rest.insert(rest.begin() + place, plain.begin(), plain.end());
  const Wire data = writer.reshape(writer.transpose(source, order), flat);
  return compact_view(writer, writer.add("Gather", {data, positions}, source.dtype, result, {{"axis", int64_t{place}}}),
                      shape, rest, values);
}

}  // namespace

Wire compact_view(Writer& writer, const Wire& source, Shape shape, const IndexMap& index,
                  const std::vector<Wire>& values) {
  if (element_count(shape) == 0) return writer.reshape(writer.scalar(source.dtype, int64_t{0}), Shape(shape.size(), 1));
  Part everything{in_order(source.rank()), {}};
  for (const Expr& position : index) everything.view.merge(axes_in(position, values));
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (!everything.view.contains(axis)) shape[axis] = 1;
  }

  if (!uses_data(index)) {
    const auto is_known = [](const Expr& position) { return !depends_on(position, Kind::Symbol); };
    if (writer.is_weight(source) && is_fixed(shape) && std::ranges::all_of(index, is_known) &&
        provably_less_equal(element_count(shape), element_count(source.shape))) {
      return writer.folded_view(source, shape, index);
    }
    if (Wire image = enlarged(writer, source, shape, index)) return image;
    if (const auto steps = find_rearrangement(source.shape, shape, index, writer.hints())) {
      return rearranged(writer, source, *steps, shape);
    }
  }

  for (const Part& part : independent_parts(index, values)) {
    const IndexMap own = permuted(index, part.source);
    if (!uses_data(own) && find_rearrangement(permuted(source.shape, part.source), shape, own, writer.hints()))
      continue;
    const std::optional<int> axis =
        part.source.size() > 1 ? only_moving_axis(source.shape, shape, index) : std::nullopt;
    if (!axis) return gathered(writer, source, shape, index, values, part);
    const Wire positions = writer.expand(writer.positions(index[*axis], shape, values), shape);
    return writer.add("GatherElements", {source, positions}, source.dtype, shape, {{"axis", int64_t{*axis}}});
  }
  // Each part is simple, but together they need too many axes.
  const Wire flat = writer.reshape(source, {element_count(source.shape)});
  const Wire positions = writer.expand(writer.positions(dot(index, dense_strides(source.shape)), shape), shape);
  return writer.add("Gather", {flat, positions}, source.dtype, shape);
}

Wire scatter(Writer& writer, const Wire& base, const Wire& updates, const IndexMap& index,
             const std::vector<Wire>& values, const std::string& reduction) {
  const auto put = [&](const Wire& into, const Wire& positions, const Wire& elements, int axis) {
    return writer.add("ScatterElements", {into, positions, elements}, into.dtype, into.shape,
                      {{"axis", int64_t{axis}}, {"reduction", reduction}});
  };
  const auto positions_of = [&](const Expr& position) {
    return writer.expand(writer.positions(position, updates.shape, values), updates.shape);
  };
  const std::optional<int> axis = only_moving_axis(base.shape, updates.shape, index);
  if (!axis) {
    const Shape count = {element_count(updates.shape)};
    const Wire positions = writer.reshape(positions_of(dot(index, dense_strides(base.shape))), count);
    const Wire flat = writer.reshape(base, {element_count(base.shape)});
    return writer.reshape(put(flat, positions, writer.reshape(updates, count), 0), base.shape);
  }
  const Expr count = updates.shape[*axis], start = index[*axis] - Expr::axis(*axis, count);
  if (!is_size(start) || reduction != "none" || count.range().min < 1) {
    return put(base, positions_of(index[*axis]), updates, *axis);
  }
  // A write to one slice.
  std::vector<Wire> parts;
  const auto keep = [&](const Expr& first, const Expr& length) {
    std::vector<Cut> cuts;
    for (const Expr& size : base.shape) cuts.push_back({0, size});
    cuts[*axis] = {first, length};
    if (length != 0) parts.push_back(writer.slice(base, cuts));
  };
  keep(0, start);
  parts.push_back(updates);
  keep(start + count, base.shape[*axis] - start - count);
  return writer.concat(parts, *axis);
}

}  // namespace cupola::onnx
