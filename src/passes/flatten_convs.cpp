#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// With `axis` joined to the one before it.
Value joined_at(Value x, int axis) {
  Shape shape = x.shape();
  shape[axis - 1] = shape[axis - 1] * shape[axis];
  shape.erase(shape.begin() + axis);
  return reshape(x, shape);
}

Value in_two_dimensions(Value x) {
  if (!NodeRef(x).is(Prim::Conv) || x.rank() != 5) return {};
  ConvAttr attr = x.node().as<ConvAttr>();
  const Value clip = operand(x, 0), weight = operand(x, 1);
  const auto is_untouched = [&](int axis) {
    return weight.size(axis + 1) == 1 && attr.stride[axis] == 1 && attr.pad_before[axis] + attr.pad_after[axis] == 0;
  };
  // Frames join the batch, or else columns join rows.
  const int dropped = is_untouched(0) ? 0 : 2;
  if (dropped == 2 && !(is_untouched(1) && is_untouched(2))) return {};
  for (auto* each : {&attr.stride, &attr.dilation, &attr.pad_before, &attr.pad_after})
    each->erase(each->begin() + dropped);
  return reshape(conv(joined_at(clip, dropped + 1), joined_at(weight, dropped + 1), attr), x.shape());
}

}  // namespace

Graph flatten_convs(const Graph& graph) { return Rewriter::run_on_copies(graph, in_two_dimensions); }

}  // namespace cupola
