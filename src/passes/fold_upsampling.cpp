#include <array>

#include "passes/linear.hpp"
#include "passes/narrow_weights.hpp"
#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// With fewer the time goes on reading the weights, and these grow by 16/9.
constexpr int64_t kLeastPixels = 1024;

// The image of which `x` has each pixel twice over in both directions, or else Value{}.
Value before_doubling(Value x) {
  IndexMap even = axes_of(x.shape());
  const IndexMap index = NodeRef(x).index();
  for (const int axis : {1, 2}) even[axis] = floor_div(even[axis], 2) * 2;
  const std::optional<Expr> height = exact_div(x.size(1), 2), width = exact_div(x.size(2), 2);
  if (!height || !width || compose(index, even) != index) return {};
  return slice(slice(x, 1, 0, *height, 2), 2, 0, *width, 2);
}

// Of three taps along `axis`, two fall on one pixel: the last two for even results, and the first two for odd ones.
// The filters for odd results follow the others.
Value with_two_taps(Value weight, int axis) {
  const auto tap = [&](int position) { return slice(weight, axis, position, 1); };
  const Value even = concat(std::array{tap(0), tap(1) + tap(2)}, axis);
  const Value odd = concat(std::array{tap(0) + tap(1), tap(2)}, axis);
  return concat(std::array{even, odd}, 0);
}

Value on_the_smaller_image(Value x) {
  if (!NodeRef(x).is(Prim::Conv) || !has_constant_weight(x) || narrow_mark(x)) return {};
  const ConvAttr attr = x.node().as<ConvAttr>();
  const Value weight = operand(x, 1);
  const std::vector<int64_t> ones = {1, 1};
  if (attr.stride != ones || attr.dilation != ones || attr.pad_before != ones || attr.pad_after != ones ||
      attr.groups != 1 || weight.size(1) != 3 || weight.size(2) != 3) {
    return {};
  }
  const Value image = before_doubling(operand(x, 0));
  if (!image || !provably_less_equal(kLeastPixels, image.size(0) * image.size(1) * image.size(2))) return {};

  const Value filters = with_two_taps(with_two_taps(cast(weight, compute_type(x.dtype())), 2), 1);
  const IndexMap at = axes_of(x.shape());
  const Expr filter = (2 * mod(at[1], 2) + mod(at[2], 2)) * x.size(3) + at[3];
  return view(conv(image, cast(filters, x.dtype()), attr), x.shape(),
              {at[0], floor_div(at[1] + 1, 2), floor_div(at[2] + 1, 2), filter});
}

}  // namespace

Graph fold_upsampling(const Graph& graph) { return Rewriter::run_on_copies(graph, on_the_smaller_image); }

}  // namespace cupola
