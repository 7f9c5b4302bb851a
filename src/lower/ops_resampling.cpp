// Interpolation and grid sampling. Positions are computed in the same float steps as eager's, to pick the same pixels.
#include <algorithm>
#include <bit>

#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

// One of the pixels that a sample mixes, along one axis. Both values broadcast to the result.
struct Tap {
  Value position;  // I64, in range
  Value weight;    // empty for 1
  Value counts;    // Bool; empty where it always does
};
using Taps = std::vector<Tap>;

// Mixes the pixels of every combination of taps. `chosen` holds the positions along the axes before.
Value mix(Value x, const Shape& shape, const std::vector<Taps>& axes, std::vector<Value> chosen = {}) {
  if (chosen.size() == axes.size()) {
    IndexMap index = {Expr::axis(0, shape[0]), Expr::axis(1, shape[1])};
    for (int axis = 2; axis < x.rank(); ++axis) index.push_back(Expr::value(axis - 2, x.size(axis)));
    return gather(x, shape, index, chosen);
  }
  Value total;
  const Taps& taps = axes[chosen.size()];
  chosen.emplace_back();
  for (const Tap& tap : taps) {
    chosen.back() = tap.position;
    Value term = mix(x, shape, axes, chosen);
    if (tap.weight) term = widen(term) * tap.weight;
    if (tap.counts) term = where(tap.counts, term, 0);
    total = total ? total + term : term;
  }
  return total;
}

Value cubic_weight(Value distance, double a) {
  const Value near = ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  const Value far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a;
  return where(at_most(distance, 1), near, where(less(distance, 2), far, 0.0));
}

// The pixels round a float position, as floats, with their weights.
Taps neighbours(Value position, bool cubic) {
  const Value base = unary(Op::Floor, position), fraction = position - base;
  if (!cubic) return {{base, 1 - fraction}, {base + 1, fraction}};
  Taps taps;
  for (int offset = -1; offset <= 2; ++offset) {
    taps.push_back({base + offset, cubic_weight(magnitude(fraction - offset), -0.75)});
  }
  return taps;
}

Value pixel(Value position, const Expr& size) {
  const Value last = size_value(*position.builder, size - 1, position.dtype());
  return cast(where(is_nan(position), 0.0, clip(position, 0, last)), DType::I64);
}

struct Resizing {
  Expr from, to;
  std::optional<double> factor;
};

std::vector<Resizing> read_resizing(Call& c) {
  const Value x = c.self();
  const int spatial = c.op()[c.op().find_first_of("123")] - '0';
  if (x.rank() != spatial + 2) fail(ErrorKind::InvalidArgument, "it needs a tensor with {} axes", spatial + 2);
  constexpr std::array<Name, 3> kFactors = {"scales_d", "scales_h", "scales_w"};
  std::vector<Resizing> axes;
  for (int i = 0; i < spatial; ++i) {
    Resizing& axis = axes.emplace_back(x.size(i + 2));
    const std::span<const Item> factors = c.list("scale_factors");
    const Item& factor = i < std::ssize(factors) ? factors[i] : c[kFactors[3 - spatial + i]];
    if (!factor.is_none()) {
      if (!factor.number().constant) fail(ErrorKind::Unsupported, "its scale factors must be constants");
      if (as_double(*factor.number().constant) > 0) axis.factor = as_double(*factor.number().constant);
    }
    axis.to = c.has("output_size")
                  ? c.sizes("output_size").at(i)
                  : combine("floor", {combine("mul", {Number::of(axis.from), factor.number()})}).to_size();
    require_at_most(c.builder(), 1, min(axis.from, axis.to));
  }
  return axes;
}

// Source pixels for each pixel of the result.
Value step_of(Call& c, const Resizing& axis, DType dtype) {
  Builder& builder = c.builder();
  if (c.flag("align_corners")) {
    return size_value(builder, (axis.from - 1) * min(axis.to - 1, 1), dtype) /
           size_value(builder, max(axis.to - 1, 1), dtype);
  }
  if (axis.factor) return builder.fill(dtype, {}, 1 / *axis.factor);
  return size_value(builder, axis.from, dtype) / size_value(builder, axis.to, dtype);
}

Value targets(Call& c, const Resizing& axis, DType dtype) { return cast(positions(c.builder(), {axis.to}, 0), dtype); }

Value nearest(Call& c) {
  Value x = c.self();
  int axis = 2;
  for (const Resizing& resizing : read_resizing(c)) {
    // For these factors the float arithmetic is exact, so a view gives the same pixels.
    const auto whole = exact_div(resizing.to, resizing.from);
    const int64_t factor = whole && whole->is_constant() ? whole->constant() : 0;
    if (std::has_single_bit(static_cast<uint64_t>(factor)) &&
        resizing.factor.value_or(factor) == static_cast<double>(factor)) {
      x = remap_axis(x, axis++, resizing.to, [&](const Expr& i) { return floor_div(i, factor); });
      continue;
    }
    const Value centres = targets(c, resizing, DType::F32) + (c.op().find("exact") == Name::npos ? 0.0 : 0.5);
    x = index_select(x, axis++, pixel(unary(Op::Floor, centres * step_of(c, resizing, DType::F32)), resizing.from));
  }
  return x;
}

DType interpolated_type(Call& c) {
  if (!is_float(c.self().dtype())) fail(ErrorKind::Unsupported, "it is supported for float types only");
  return compute_type(c.self().dtype());
}

// The same mixture, of whole slices along one axis.
Value mix_slices(Value x, int axis, const Taps& taps) {
  Value total;
  for (const Tap& tap : taps) {
    const Value term = widen(index_select(x, axis, reshape(tap.position, {tap.position.size(axis)}))) * tap.weight;
    total = total ? total + term : term;
  }
  return total;
}

Value interpolate(Call& c) {
  const Value x = c.self();
  const DType wide = interpolated_type(c);
  const bool cubic = c.op().find("cubic") != Name::npos;
  Shape shape = sizes_between(x, 0, 2);
  std::vector<Taps> axes;
  for (const Resizing& axis : read_resizing(c)) {
    const Value step = step_of(c, axis, wide),
                target = along_axis(targets(c, axis, wide), static_cast<int>(shape.size()), x.rank());
    Value source = c.flag("align_corners") ? target * step : (target + 0.5) * step - 0.5;
    if (!cubic) source = maximum(source, 0);
    Taps& taps = axes.emplace_back(axis.from == axis.to && !cubic ? Taps{{target}} : neighbours(source, cubic));
    for (Tap& tap : taps) tap.position = pixel(tap.position, axis.from);
    shape.push_back(axis.to);
  }
  // Where many rows of the result come from each of the source, they can share the mixing of its columns. That pays
  // unless a pixel's channels fill vectors, and so share their positions.
  if (axes.size() == 2 && axes[1].size() > 1 && provably_less_equal(4 * x.size(2), shape[2]) && !exact_div(shape[1], 8))
    return cast(mix_slices(mix_slices(x, 3, axes[1]), 2, axes[0]), x.dtype());
  return cast(mix(x, shape, axes), x.dtype());
}

// The filter widens with the step, so each axis is a product with a matrix of weights.
Value antialias(Call& c) {
  const DType wide = interpolated_type(c);
  Value x = widen(c.self());
  int position = 2;
  for (const Resizing& axis : read_resizing(c)) {
    const Value step = step_of(c, axis, wide), centres = unsqueeze((targets(c, axis, wide) + 0.5) * step, 1);
    const Value sources = cast(positions(c.builder(), {axis.from}, 0), wide) + 0.5;
    const Value distance = magnitude((sources - centres) / maximum(step, 1));
    const Value weights = c.op().find("cubic") != Name::npos ? cubic_weight(distance, -0.5) : maximum(1 - distance, 0);
    x = move_axis(linear(move_axis(x, position, -1), weights / sum(weights, {1})), -1, position);
    ++position;
  }
  return cast(x, c.self().dtype());
}

enum Interpolation : uint8_t { kLinear, kNearest, kCubic };
enum Padding : uint8_t { kZeros, kBorder, kReflection };

Value apply_padding(Call& c, Value position, Value size) {
  if (c.integer("padding_mode") == kZeros) return position;
  if (c.integer("padding_mode") == kReflection) {
    const double low = c.flag("align_corners") ? 0 : -0.5;
    const Value span = size - (1 + 2 * low), folded = binary(Op::Rem, magnitude(position - low), span * 2);
    position = where(less(0, span), minimum(folded, span * 2 - folded) + low, 0.0);
  }
  return clip(position, 0, size - 1);
}

Value grid_sample(Call& c) {
  const Value x = c.self(), grid = conform(cast(c.tensor("grid"), interpolated_type(c)), 0, x.size(0));
  const int spatial = x.rank() - 2;
  const int64_t mode = c.integer("interpolation_mode");
  require_equal(c.builder(), grid.size(-1), spatial);
  std::vector<Taps> axes;
  for (int axis = 2; axis < x.rank(); ++axis) {
    // The grid lists its coordinates last axis first.
    const Value unit = move_axis(slice(grid, grid.rank() - 1, x.rank() - 1 - axis, 1), -1, 1);
    const Value size = size_value(c.builder(), x.size(axis), grid.dtype());
    Value source = c.flag("align_corners") ? (unit + 1) / 2 * (size - 1) : ((unit + 1) * size - 1) / 2;
    if (mode != kCubic) source = apply_padding(c, source, size);
    Taps& taps =
        axes.emplace_back(mode == kNearest ? Taps{{unary(Op::Round, source)}} : neighbours(source, mode == kCubic));
    for (Tap& tap : taps) {
      if (mode == kCubic) tap.position = apply_padding(c, tap.position, size);
      tap.counts = at_most(0, tap.position) & less(tap.position, size);
      tap.position = pixel(tap.position, x.size(axis));
    }
  }
  return cast(mix(x, joined(sizes_between(x, 0, 2), sizes_between(grid, 1, spatial + 1)), axes), x.dtype());
}

Value affine_grid(Call& c, Value theta) {
  const Shape size = c.shape("size"), spatial(size.begin() + std::min<size_t>(size.size(), 2), size.end());
  const int rank = static_cast<int>(spatial.size());
  const Shape coefficient_shape = joined(joined({theta.size(0)}, Shape(rank, 1)), {rank});
  const auto coefficient = [&](int column) {
    return reshape(slice(conform(theta, 2, rank + 1), 2, column, 1), coefficient_shape);
  };
  Value grid = coefficient(rank);
  for (int axis = 0; axis < rank; ++axis) {
    const Expr count = spatial[axis], span = c.flag("align_corners") ? max(count - 1, 1) : count;
    const Value centred = cast(c.builder().index({count}, Expr::axis(0, count) * 2 - count + 1), theta.dtype());
    const Value unit = centred / size_value(c.builder(), span, theta.dtype());
    grid = grid + along_axis(unit, axis + 1, rank + 2) * coefficient(rank - 1 - axis);
  }
  return grid;
}

constexpr Name kResizeParameters =
    "self|input,output_size,align_corners,scale_factors,scales_d,scales_h,scales_w|scales";

constexpr Operator kOperators[] = {
    {"upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
     "_upsample_nearest_exact3d",
     "self|input,output_size,scale_factors,scales_d,scales_h,scales_w|scales", nearest},
    {"upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d", kResizeParameters, interpolate},
    {"_upsample_bilinear2d_aa _upsample_bicubic2d_aa", kResizeParameters, antialias},
    {"grid_sampler grid_sampler_2d grid_sampler_3d", "self|input,grid,interpolation_mode,padding_mode,align_corners",
     grid_sample},
    {"affine_grid_generator", "self|theta,size,align_corners", Form::Float, affine_grid},
};

}  // namespace

Operators resampling_operators() { return kOperators; }

}  // namespace cupola::lowering
