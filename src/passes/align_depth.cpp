#include <algorithm>

#include "passes/linear.hpp"
#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// Up to this many channels, padding alone would leave the matrix units mostly idle.
constexpr int64_t kFewChannels = 16;
constexpr int64_t kImageChannels = 4, kLargestImageKernel = 8;
// A matmul of up to this many products takes less time than the kernel that would pad it.
constexpr int64_t kFewProducts = int64_t{1} << 20;

Value pad_depth(Value x, int64_t unit) {
  const Shape none(x.rank(), 0);
  Shape after = none;
  after.back() = mod(-x.size(-1), unit);
  return after == none ? x : pad(x, none, after, 0.0);
}

// One spatial axis, cut into `count` cells of `length` positions that start `step` apart, the first at `-before`.
struct Cells {
  Expr count, length;
  int64_t step = 1, before = 0;
};

// Moves the positions within each cell into the channels, and pads those to a multiple of `unit`.
Value cells_to_depth(Value x, std::span<const Cells> axes, int64_t unit) {
  Shape cell, shape = {x.size(0)};
  for (const Cells& cells : axes) {
    cell.push_back(cells.length);
    shape.push_back(cells.count);
  }
  cell.push_back(x.size(-1));
  const Expr depth = element_count(cell);
  shape.push_back(ceil_div(depth, unit) * unit);

  IndexMap index = axes_of(shape);
  const std::vector<Expr> within = unflatten(mod(index.back(), depth), cell);
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    index[axis + 1] = index[axis + 1] * axes[axis].step + within[axis] - axes[axis].before;
  }
  // Past the cell, this is past the channels.
  index.back() = within.back() + floor_div(index.back(), depth) * cell.back();
  return view_or(x, shape, index, 0.0);
}

// The channels of `width` neighbours along the last spatial axis, side by side. In memory they already are.
Value windows_of(Value x, const Expr& count, const Expr& width, int64_t step) {
  // Views of views are composed, so a view must become a node of its own to be stored in this layout.
  if (x.node().prim == Prim::View) x = x.builder->add(Prim::Cast, x.dtype(), x.shape(), std::span(&x, 1));
  const Expr channels = x.size(-1);
  Shape shape = x.shape();
  const size_t along = shape.size() - 2;
  shape[along] = count;
  shape.back() = width * channels;
  IndexMap index = axes_of(shape);
  index[along] = index[along] * step + floor_div(index.back(), channels);
  index.back() = mod(index.back(), channels);
  return view(x, shape, index);
}

// The same convolution with one tap and many channels. Only zeros meet the weights that padding adds, so a NaN in the
// image reaches no result that it would not have.
Value deepen_conv(Value x, int64_t unit, const Target& target) {
  const ConvAttr attr = x.node().as<ConvAttr>();
  Value image = operand(x, 0), weight = operand(x, 1);
  std::vector<Cells> windows, taps;
  for (int axis = 0; axis < std::ssize(attr.stride); ++axis) {
    windows.push_back({x.size(axis + 1), weight.size(axis + 1), attr.stride[axis], attr.pad_before[axis]});
    taps.push_back({1, weight.size(axis + 1)});
  }
  // Windows that overlap along the last axis can share their memory.
  const Cells last = windows.back();
  const bool overlap = last.length.constant() > last.step;
  if (overlap) {
    windows.back() = {(last.count - 1) * last.step + last.length, 1, 1, last.before};
    taps.back() = {last.length, 1};
  }
  image = cells_to_depth(image, windows, unit);
  weight = cells_to_depth(weight, taps, unit);
  if (overlap) {
    image = windows_of(image, last.count, last.length, last.step);
    weight = windows_of(weight, 1, last.length, 1);
  }
  const std::vector<int64_t> zeros(attr.stride.size(), 0), ones(attr.stride.size(), 1);
  const Value deep = conv(image, weight, {ones, ones, zeros, zeros});
  const Value product = overlap ? Value{} : conv_as_matmul(deep, target);
  return product ? product : deep;
}

// Patches that do not overlap are better served as a matmul.
bool is_overlapping_image(Value conv) {
  const std::vector<int64_t> stride = conv.node().as<ConvAttr>().stride;
  const Value weight = operand(conv, 1);
  if (is_quantised(weight.dtype()) || stride.size() != 2 || weight.size(3).constant() > kImageChannels) return false;
  const int64_t height = weight.size(1).constant(), width = weight.size(2).constant();
  return std::max(height, width) <= kLargestImageKernel && (height > stride[0] || width > stride[1]);
}

// Matrix units take attention only in 16 bits.
Value pad_heads(Value x, const Target& target) {
  const Node node = x.node();
  std::vector<Value> operands;
  for (const NodeId input : node.inputs) operands.push_back(x.builder->at(input));
  const int64_t unit = target.depth_alignment_bytes / 2;
  const Expr depth = operands[0].size(3), value_depth = node.shape[3];
  if (unit <= 1 || !is_half(operands[0].dtype()) || !depth.is_constant() || !value_depth.is_constant() ||
      (depth.constant() % unit == 0 && value_depth.constant() % unit == 0) ||
      provably_less_equal(element_count(node.shape) * operands[1].size(1), 16 * kFewProducts)) {
    return {};
  }
  for (Value& operand : std::span(operands).first(3)) operand = pad_depth(operand, unit);
  Shape padded = node.shape;
  padded[3] = operands[2].size(3);
  return slice(x.builder->add(Prim::Attention, node.dtype, padded, operands, node.attr), 3, 0, value_depth);
}

Value align(Value x, const Target& target) {
  if (NodeRef(x).is(Prim::Attention)) return pad_heads(x, target);
  if (!has_constant_weight(x) || x.dtype() == DType::F64 || NodeRef(x).is(Prim::NormMatMul)) return {};
  // A narrow product is aligned already.
  if (operand(x, 1).dtype() != x.dtype()) return {};
  const int64_t unit = target.depth_alignment_bytes / static_cast<int64_t>(size_of(x.dtype()));
  const Node node = x.node();
  const int64_t depth = operand(x, 1).size(-1).constant();
  if (unit <= 1 || depth % unit == 0) return {};

  if (node.prim == Prim::MatMul && provably_less_equal(element_count(node.shape) * depth, kFewProducts)) return {};
  if (node.prim == Prim::Conv) {
    const auto& attr = node.as<ConvAttr>();
    if (attr.groups != 1) return {};
    if (target.convolves_images && is_overlapping_image(x)) return {};
    if (depth <= kFewChannels && std::ranges::count(attr.dilation, 1) == std::ssize(attr.dilation)) {
      return deepen_conv(x, unit, target);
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
