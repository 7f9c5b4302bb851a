// Convolution in one to three dimensions, plain and transposed. The Conv primitive is channels-last.
#include <algorithm>
#include <numeric>

#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

// x is [N, C, spatial...] and weight is [O, C / groups, kernel...]. The result is channels-last.
Value channels_last_conv(Value x, Value weight, const ConvAttr& attr) {
  for (size_t i = 0; i < attr.stride.size(); ++i) {
    const int axis = static_cast<int>(i) + 2;
    require_at_most(*x.builder, (weight.size(axis) - 1) * attr.dilation[i] + 1,
                    x.size(axis) + attr.pad_before[i] + attr.pad_after[i]);
  }
  return conv(move_axis(conform(x, 1, weight.size(1) * attr.groups), 1, -1), move_axis(weight, 1, -1), attr);
}

// One spatial axis of a transposed convolution. With stride s, the outputs at positions r, r + s, r + 2s, ... are one
// phase: an ordinary convolution with those of the kernel's taps that reach them.
struct TransposedAxis {
  int64_t kernel, stride, dilation, padding, output_padding;

  int64_t extent() const { return (kernel - 1) * dilation + 1; }
  // How far before and after an output's own place in the input its taps may read.
  int64_t reach() const { return (extent() - 1) / stride; }
  int64_t before() const { return std::max<int64_t>(reach() - padding / stride, 0); }
  int64_t after() const { return std::max<int64_t>((extent() + output_padding - padding - 1) / stride, 0); }
  bool has_equal_phases() const { return dilation == 1 && kernel % stride == 0; }

  // In the order in which they meet the input.
  std::vector<int64_t> taps_of(int64_t phase) const {
    std::vector<int64_t> taps;
    for (int64_t tap = kernel; tap-- > 0;) {
      if (tap * dilation % stride == phase) taps.push_back(tap);
    }
    return taps;
  }
};

// The shape of each phase, channels-last. The weight is [groups, inputs, outputs, kernel...].
Shape shape_of_a_phase(Value x, Value weight, std::span<const TransposedAxis> axes) {
  Shape shape = {x.size(0)};
  for (const TransposedAxis& axis : axes)
    shape.push_back(x.size(static_cast<int>(shape.size()) + 1) + axis.before() + axis.after() - axis.reach());
  return joined(shape, {weight.size(0), weight.size(2)});
}

// Several phases that read the same inputs, from `first` on, as the channels [groups, phases..., outputs] of one Conv.
Value phases_from(Value x, Value weight, std::span<const TransposedAxis> axes, const std::vector<int64_t>& first,
                  const Shape& phases) {
  const int spatial = static_cast<int>(axes.size());
  Shape shape = shape_of_a_phase(x, weight, axes), counts;
  shape.back() = shape.back() * element_count(phases);
  ConvAttr attr{std::vector<int64_t>(spatial, 1), {}, {}, {}, weight.size(0).constant()};
  std::vector<int64_t> last_taps, tap_steps, starts;
  for (int i = 0; i < spatial; ++i) {
    const TransposedAxis& axis = axes[i];
    const std::vector<int64_t> taps = axis.taps_of(first[i]);
    if (taps.empty()) return x.builder->fill(x.dtype(), shape, 0.0);
    const int64_t common = std::gcd(axis.stride, axis.dilation);
    const int64_t before = axis.before() - axis.reach() + taps.front() * axis.dilation / axis.stride;
    attr.dilation.push_back(axis.dilation / common);
    attr.pad_before.push_back(std::max<int64_t>(before, 0));
    attr.pad_after.push_back(std::max<int64_t>(axis.after() - taps.back() * axis.dilation / axis.stride, 0));
    starts.push_back(attr.pad_before.back() - before);
    counts.emplace_back(std::ssize(taps));
    last_taps.push_back(taps.front());
    tap_steps.push_back(axis.stride / common);
  }

  const Shape split = joined(joined({weight.size(0)}, phases), joined({weight.size(2), weight.size(1)}, counts));
  const IndexMap at = axes_of(split);
  IndexMap source = {at[0], at[spatial + 2], at[spatial + 1]};
  for (int i = 0; i < spatial; ++i) source.push_back(last_taps[i] - at[spatial + 3 + i] * tap_steps[i] + at[1 + i]);
  const Value kernel =
      reshape(view(weight, split, source), joined({weight.size(0) * shape.back(), weight.size(1)}, counts));
  Value result = channels_last_conv(x, kernel, attr);
  for (int i = 0; i < spatial; ++i) result = slice(result, i + 1, starts[i], shape[i + 1]);
  return reshape(result, shape);
}

// Each phase has only its own taps, since a zero in place of one would spread an infinity or NaN. Where all have the
// same number, one Conv computes them. A view then interleaves the phases.
Value transposed_conv(Value x, Value weight, const ConvAttr& given, const std::vector<int64_t>& output_padding) {
  const Expr inputs = divide_evenly(*x.builder, weight.size(0), given.groups), outputs = weight.size(1);
  std::vector<TransposedAxis> axes;
  Shape shape = {x.size(0), outputs * given.groups};
  for (int i = 0; i < std::ssize(given.stride); ++i) {
    const TransposedAxis& axis = axes.emplace_back(TransposedAxis{
        weight.size(i + 2).constant(), given.stride[i], given.dilation[i], given.pad_before[i], output_padding[i]});
    shape.push_back((x.size(i + 2) - 1) * axis.stride - 2 * axis.padding + axis.extent() + axis.output_padding);
    require_at_most(*x.builder, 0, shape.back());
    require_at_most(*x.builder, axis.reach() + 1, x.size(i + 2) + axis.before() + axis.after());
  }
  weight = reshape(weight, joined({given.groups, inputs}, sizes_between(weight, 1, weight.rank())));

  const Shape phases(given.stride.begin(), given.stride.end());
  const bool together = std::ranges::all_of(axes, &TransposedAxis::has_equal_phases);
  std::vector<Value> parts;
  for (int64_t part = 0; part < (together ? 1 : element_count(phases).constant()); ++part) {
    const std::vector<int64_t> first = evaluate(unflatten(part, phases), {});
    parts.push_back(phases_from(x, weight, axes, first, together ? phases : Shape(axes.size(), 1)));
  }

  const IndexMap to = axes_of(shape);
  IndexMap index = {to[0]};
  Expr phase = 0;
  for (size_t i = 0; i < axes.size(); ++i) {
    const Expr position = to[i + 2] + axes[i].padding;
    index.push_back(floor_div(position, phases[i]) - (axes[i].reach() - axes[i].before()));
    phase = phase * phases[i] + mod(position, phases[i]);
  }
  index.insert(index.end(), {floor_div(to[1], outputs), phase * outputs + mod(to[1], outputs)});
  return view(together ? parts[0] : concat(parts, parts[0].rank() - 1), shape, index);
}

ConvAttr read_attributes(Call& c, Value weight) {
  const int spatial = weight.rank() - 2;
  ConvAttr attr{c.integers("stride", spatial, 1), c.integers("dilation", spatial, 1), {}, {}, c.integer("groups", 1)};
  if (std::ranges::min(attr.stride) < 1 || std::ranges::min(attr.dilation) < 1 || attr.groups < 1) {
    fail(ErrorKind::InvalidArgument, "its strides, dilations and groups must be positive");
  }
  if (!c["padding"].get<std::string>()) {
    attr.pad_before = attr.pad_after = c.integers("padding", spatial, 0);
    return attr;
  }
  for (int i = 0; i < spatial; ++i) {
    const int64_t total = c.text("padding", "") == "same" ? (weight.size(i + 2).constant() - 1) * attr.dilation[i] : 0;
    attr.pad_before.push_back(total / 2);
    attr.pad_after.push_back(total - total / 2);
  }
  return attr;
}

Value convolution(Call& c) {
  Value x = c.tensor("input"), weight = c.tensor("weight");
  const int spatial = weight.rank() - 2;
  const bool unbatched = x.rank() == spatial + 1;
  if (spatial < 1 || spatial > 3 || (!unbatched && x.rank() != weight.rank()) || x.dtype() != weight.dtype()) {
    fail(ErrorKind::InvalidArgument, "its input, {}{}, does not fit its weight, {}{}", name_of(x.dtype()),
         to_string(std::span(x.node().shape)), name_of(weight.dtype()), to_string(std::span(weight.node().shape)));
  }
  ConvAttr attr = read_attributes(c, weight);
  std::vector<int64_t> output_padding = c.integers("output_padding", spatial, 0);
  if (unbatched) x = unsqueeze(x, 0);
  if (spatial == 1) {
    x = unsqueeze(x, 2);
    weight = unsqueeze(weight, 2);
    for (auto* ones : {&attr.stride, &attr.dilation}) ones->insert(ones->begin(), 1);
    for (auto* zeros : {&attr.pad_before, &attr.pad_after, &output_padding}) zeros->insert(zeros->begin(), 0);
  }
  Value result = c.flag("transposed", c.op().starts_with("conv_transpose"))
                     ? transposed_conv(x, weight, attr, output_padding)
                     : move_axis(channels_last_conv(x, weight, attr), -1, 1);
  if (c.has("bias")) result = result + along_axis(c.operand("bias", result.dtype()), 1, result.rank());
  if (spatial == 1) result = remove_axes(result, {2});
  return unbatched ? remove_axes(result, {0}) : result;
}

// Where im2col and col2im find each tap of each block in the padded image.
struct Blocks {
  Shape shape;  // [batch..., channels, kernel rows, kernel columns, block rows, block columns]
  IndexMap index;
  Shape padding, padded;  // for each axis of the image
};

Blocks blocks_of(Call& c, const Shape& image) {
  const auto kernel = c.integers("kernel_size", 2, 1), dilation = c.integers("dilation", 2, 1);
  const auto padding = c.integers("padding", 2, 0), stride = c.integers("stride", 2, 1);
  const size_t lead = image.size() - 2;
  Blocks blocks{joined({image.begin(), image.end() - 2}, {kernel[0], kernel[1]}), {}, Shape(image.size()), image};
  for (size_t i = 0; i < 2; ++i) {
    blocks.padding[lead + i] = padding[i];
    blocks.padded[lead + i] = image[lead + i] + 2 * padding[i];
    blocks.shape.push_back(floor_div(blocks.padded[lead + i] - dilation[i] * (kernel[i] - 1) - 1, stride[i]) + 1);
    require_at_most(c.builder(), 1, blocks.shape.back());
  }
  const IndexMap axes = axes_of(blocks.shape);
  blocks.index.assign(axes.begin(), axes.end() - 4);
  for (size_t i = 0; i < 2; ++i) blocks.index.push_back(axes[lead + i] * dilation[i] + axes[lead + 2 + i] * stride[i]);
  return blocks;
}

Value image_to_columns(Call& c) {
  const Shape batch = sizes_between(c.self(), 0, c.self().rank() - 3);
  const Blocks blocks = blocks_of(c, c.self().shape());
  const Value taps = view(pad(c.self(), blocks.padding, blocks.padding, int64_t{0}), blocks.shape, blocks.index);
  const int rank = taps.rank();
  return reshape(taps,
                 joined(batch, {count_along(taps, axis_range(rank - 5, rank - 2)), taps.size(-2) * taps.size(-1)}));
}

Value columns_to_image(Call& c, Value x) {
  const auto kernel = c.integers("kernel_size", 2, 1);
  const Shape size = c.shape("output_size");
  const Expr channels = divide_evenly(c.builder(), x.size(-2), kernel[0] * kernel[1]);
  const Blocks blocks = blocks_of(c, joined(sizes_between(x, 0, x.rank() - 2), {channels, size.at(0), size.back()}));
  require_equal(c.builder(), x.size(-1), blocks.shape.end()[-2] * blocks.shape.back());
  const Value image =
      scatter(c.builder().fill(x.dtype(), blocks.padded, 0.0), reshape(x, blocks.shape), blocks.index, {}, Op::Add);
  const int rows = image.rank() - 2;
  return slice(slice(image, rows, blocks.padding[rows], size[0]), rows + 1, blocks.padding.back(), size.back());
}

constexpr Operator kOperators[] = {
    {"conv1d conv2d conv3d _convolution_mode", "input,weight,bias,stride,padding,dilation,groups", convolution},
    {"conv_transpose1d conv_transpose2d conv_transpose3d",
     "input,weight,bias,stride,padding,output_padding,groups,dilation", convolution},
    {"convolution _convolution",
     "input,weight,bias,stride,padding,dilation,transposed,output_padding,groups,benchmark,deterministic,cudnn_enabled,"
     "allow_tf32",
     convolution},
    {"im2col", "self,kernel_size,dilation,padding,stride", image_to_columns},
    {"col2im", "self,output_size,kernel_size,dilation,padding,stride", Form::Float, columns_to_image},
};

}  // namespace

Operators convolution_operators() { return kOperators; }

}  // namespace cupola::lowering
