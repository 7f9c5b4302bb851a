#include <algorithm>
#include <utility>

#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// How many zeros lie at each end of each axis of an image.
struct Border {
  std::vector<int64_t> before, after;
};

// Whether `inside`, read at `index`, only keeps the image's positions a fixed way from its edges.
bool find_border(NodeRef inside, const IndexMap& index, const Shape& image, Border& border) {
  if (inside.is(Prim::View)) return find_border(inside.input(0), compose(inside.index(), index), image, border);
  if (inside.is(Op::And))
    return find_border(inside.input(0), index, image, border) && find_border(inside.input(1), index, image, border);
  if (!inside.is(Op::LessEqual)) return false;
  const std::optional<Expr> low = as_expr(inside.input(0)), high = as_expr(inside.input(1));
  if (!low || !high) return false;
  const Expr slack = substitute_axes(*high - *low, index);
  for (size_t axis = 0; axis < border.before.size(); ++axis) {
    const Expr &extent = image[axis + 1], position = Expr::axis(static_cast<int>(axis) + 1, extent);
    for (const auto& [distance, zeros] :
         {std::pair(position, &border.before[axis]), std::pair(extent - 1 - position, &border.after[axis])}) {
      if (extent == 1 || !(distance - slack).is_constant()) continue;
      *zeros = std::max(*zeros, (distance - slack).constant());
      return true;
    }
  }
  return false;
}

// The image without its border of zeros, which joins the convolution's own.
Value without_border(Value image, ConvAttr& attr) {
  NodeRef padded = image;
  const Shape shape = image.shape();
  IndexMap index = axes_of(shape);
  std::vector<DType> casts;
  for (; padded.is(Prim::View) || padded.is(Prim::Cast); padded = padded.input(0)) {
    if (padded.is(Prim::Cast)) casts.insert(casts.begin(), padded->dtype);
    index = compose(padded.index(), index);
  }
  Border border{std::vector<int64_t>(attr.stride.size()), std::vector<int64_t>(attr.stride.size())};
  if (!padded.is(Op::Select) || padded.input(2).fill_value() != 0.0 ||
      !find_border(padded.input(0), index, shape, border)) {
    return {};
  }
  Value inner = view(image.builder->at(padded.input(1).id()), shape, index);
  ConvAttr wider = attr;
  for (size_t axis = 0; axis < border.before.size(); ++axis) {
    const Expr length = shape[axis + 1] - border.before[axis] - border.after[axis];
    if (!provably_less_equal(1, length)) return {};
    inner = slice(inner, static_cast<int>(axis) + 1, border.before[axis], length);
    wider.pad_before[axis] += border.before[axis];
    wider.pad_after[axis] += border.after[axis];
  }
  for (const DType dtype : casts) inner = cast(inner, dtype);
  attr = std::move(wider);
  return inner;
}

}  // namespace

Graph fold_padding(const Graph& graph, const Target& target) {
  return Rewriter::run_on_copies(graph, [&](Value x) -> Value {
    if (!NodeRef(x).is(Prim::Conv)) return {};
    ConvAttr attr = x.node().as<ConvAttr>();
    Value image = operand(x, 0);
    while (const Value inner = without_border(image, attr)) image = inner;
    if (image.id == operand(x, 0).id) return {};
    const bool is_depthwise =
        x.rank() == 4 && attr.groups > 1 && x.size(3) == attr.groups && image.size(3) == attr.groups;
    if (target.prefers_even_padding && attr.pad_before != attr.pad_after && !is_depthwise) return {};
    return x.builder->add(Prim::Conv, x.dtype(), x.shape(), std::array{image, operand(x, 1)}, attr);
  });
}

}  // namespace cupola
