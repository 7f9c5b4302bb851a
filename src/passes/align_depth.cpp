#include <algorithm>

#include "passes/linear.hpp"
#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// Up to this many channels, padding alone would leave the matrix units mostly idle.
constexpr int64_t kFewChannels = 16;
// A matmul of up to this many products takes less time than the kernel that would pad it.
constexpr int64_t kFewProducts = int64_t{1} << 20;

Value pad_depth(Value x, int64_t unit) {
  const Shape none(x.rank(), 0);
  Shape after = none;
  after.back() = mod(-x.size(-1), unit);
  return after == none ? x : pad(x, none, after, 0.0);
}

// Pads or crops the spatial axes to whole blocks, moves the positions within each block into the channels, and pads
// those to a multiple of `unit`.
Value space_to_depth(Value x, std::span<const int64_t> block, std::span<const int64_t> before, const Shape& blocks,
                     int64_t unit) {
  Shape cell(block.begin(), block.end()), shape = blocks;
  cell.push_back(x.size(-1));
  const Expr depth = element_count(cell);
  shape.insert(shape.begin(), x.size(0));
  shape.push_back(ceil_div(depth, unit) * unit);

  IndexMap index = axes_of(shape);
  const std::vector<Expr> within = unflatten(index.back(), cell);
  for (size_t axis = 0; axis < block.size(); ++axis) {
    index[axis + 1] = index[axis + 1] * block[axis] + within[axis] - before[axis];
  }
  // Past the cell, this is past the channels.
  index.back() = within.back() + floor_div(index.back(), depth) * cell.back();
  return view_or(x, shape, index, 0.0);
}

// The channels of `width` neighbours along the last spatial axis, side by side. In memory they already are.
Value windows_of(Value x, const Expr& width) {
  // Views of views are composed, so a view must become a node of its own to be stored in this layout.
  if (x.node().prim == Prim::View) x = x.builder->add(Prim::Cast, x.dtype(), x.shape(), std::span(&x, 1));
  const Expr channels = x.size(-1);
  Shape shape = x.shape();
  const size_t along = shape.size() - 2;
  shape[along] = shape[along] - width + 1;
  shape.back() = width * channels;
  IndexMap index = axes_of(shape);
  index[along] = index[along] + floor_div(index.back(), channels);
  index.back() = mod(index.back(), channels);
  return view(x, shape, index);
}

// The same convolution with stride 1, no padding, a kernel of width 1 and many channels.
Value deepen_conv(Value x, int64_t unit) {
  const ConvAttr attr = x.node().as<ConvAttr>();
  Value image = operand(x, 0), weight = operand(x, 1);
  const std::vector<int64_t> zeros(attr.stride.size(), 0), ones(attr.stride.size(), 1);
  Shape taps, blocks;
  for (int axis = 0; axis < std::ssize(attr.stride); ++axis) {
    taps.push_back(ceil_div(weight.size(axis + 1), attr.stride[axis]));
    blocks.push_back(x.size(axis + 1) + taps.back() - 1);
  }
  image = space_to_depth(image, attr.stride, attr.pad_before, blocks, unit);
  weight = space_to_depth(weight, attr.stride, zeros, taps, unit);
  if (taps.back() != 1) {
    image = windows_of(image, taps.back());
    weight = windows_of(weight, taps.back());
  }
  return conv(image, weight, {ones, ones, zeros, zeros});
}

Value align(Value x, const Target& target) {
  if (!has_constant_weight(x) || x.dtype() == DType::F64 || NodeRef(x).is(Prim::NormMatMul)) return {};
  const int64_t unit = target.depth_alignment_bytes / static_cast<int64_t>(size_of(x.dtype()));
  const Node node = x.node();
  const int64_t depth = operand(x, 1).size(-1).constant();
  if (unit <= 1 || depth % unit == 0) return {};

  if (node.prim == Prim::MatMul && provably_less_equal(element_count(node.shape) * depth, kFewProducts)) return {};
  if (node.prim == Prim::Conv) {
    const auto& attr = node.as<ConvAttr>();
    if (attr.groups != 1) return {};
    if (depth <= kFewChannels && std::ranges::count(attr.dilation, 1) == std::ssize(attr.dilation)) {
      const Value deep = deepen_conv(x, unit), product = conv_as_matmul(deep, target);
      return product ? product : deep;
    }
  }
  const std::vector operands{pad_depth(operand(x, 0), unit), pad_depth(operand(x, 1), unit)};
  return x.builder->add(node.prim, node.dtype, node.shape, operands, node.attr);
}

}  // namespace

Graph align_depth(const Graph& graph, const Target& target) {
  return Rewriter::run_on_copies(graph, [&](Value x) { return align(x, target); });
}

}  // namespace cupola
