#include "passes/masks.hpp"

#include <algorithm>

namespace cupola {
namespace {

constexpr int kQueryAxis = 2, kKeyAxis = 3;

// `node` read at `index`, which is over the mask's axes. Where `inverted`, true hides.
struct Reading {
  NodeRef node;
  IndexMap index;
  bool inverted = false;
};

// Looks through views, negations, and selections between 0 and a hiding score.
Reading find_condition(NodeRef mask) {
  Reading reading{mask, axes_of(mask->shape)};
  for (NodeRef& node = reading.node;; node = node.input(0)) {
    if (node.is(Prim::View)) {
      reading.index = compose(node->as<IndexMap>(), reading.index);
    } else if (node.is(Op::Not)) {
      reading.inverted = !reading.inverted;
    } else if (node.is(Op::Select) && is_float(node->dtype)) {
      const double if_true = node.input(1).fill_value().value_or(1), if_false = node.input(2).fill_value().value_or(1);
      if (std::max(if_true, if_false) != 0 || !is_hiding(if_true + if_false, node->dtype)) return reading;
      reading.inverted = if_true != 0;
    } else {
      return reading;
    }
  }
}

MaskKind classify_comparison(const Reading& reading, const Shape& shape) {
  const NodeRef a = reading.node.input(0), b = reading.node.input(1);
  if (!a.is(Prim::Index) || !b.is(Prim::Index)) return MaskKind::Unknown;
  // The mask attends where this is not negative.
  Expr slack = substitute_axes(b->as<Expr>() - a->as<Expr>() - (reading.node.is(Op::Less) ? 1 : 0), reading.index);
  if (reading.inverted) slack = -slack - 1;
  if (provably_less_equal(0, slack)) return MaskKind::HidesNothing;
  const std::vector<Expr> axes = axes_of(shape);
  return slack == axes[kQueryAxis] - axes[kKeyAxis] ? MaskKind::Causal : MaskKind::Unknown;
}

// Dynamic sizes are checked at their largest.
MaskKind classify_table(const Reading& reading, const Shape& shape) {
  const Tensor& table = reading.node.constant()->tensor;
  const Expr position = dot(reading.index, dense_strides(reading.node->shape));
  std::vector<int64_t> strides, extents;
  Expr offset = position;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    const std::optional<Expr> stride = stride_along(position, axis);
    if (!stride || !stride->is_constant()) return MaskKind::Unknown;
    strides.push_back(stride->constant());
    extents.push_back(axis < kQueryAxis && *stride == 0 ? 1 : shape[axis].range().max);
    offset = offset - *stride * Expr::axis(axis, shape[axis]);
    if (extents.back() > table.count()) return MaskKind::Unknown;
  }
  if (!offset.is_constant()) return MaskKind::Unknown;

  bool hides_nothing = true, causal = true;
  const int64_t count = table.count();
  for (int64_t plane = 0; plane < extents[0] * extents[1]; ++plane) {
    const int64_t start = offset.constant() + plane / extents[1] * strides[0] + plane % extents[1] * strides[1];
    for (int64_t query = 0; query < extents[kQueryAxis]; ++query) {
      for (int64_t key = 0; key < extents[kKeyAxis]; ++key) {
        const int64_t at = start + query * strides[kQueryAxis] + key * strides[kKeyAxis];
        if (at < 0 || at >= count) return MaskKind::Unknown;
        const double value = as_double(table.at(at));
        const bool is_bool = table.dtype == DType::Bool;
        const bool attends = is_bool ? (value != 0) != reading.inverted : value == 0;
        const bool hides = is_bool ? !attends : is_hiding(value, table.dtype);
        hides_nothing = hides_nothing && attends;
        causal = causal && (key <= query ? attends : hides);
        if (!hides_nothing && !causal) return MaskKind::Unknown;
      }
    }
  }
  return hides_nothing ? MaskKind::HidesNothing : MaskKind::Causal;
}

}  // namespace

MaskKind classify_mask(NodeRef mask) {
  const Reading reading = find_condition(mask);
  if (const std::optional<double> value = reading.node.fill_value()) {
    const bool attends = reading.node->dtype == DType::Bool ? (*value != 0) != reading.inverted : *value == 0;
    return attends ? MaskKind::HidesNothing : MaskKind::Unknown;
  }
  if (reading.node.is(Op::Less) || reading.node.is(Op::LessEqual)) return classify_comparison(reading, mask->shape);
  return reading.node.constant() ? classify_table(reading, mask->shape) : MaskKind::Unknown;
}

}  // namespace cupola
