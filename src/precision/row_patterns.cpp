#include "precision/row_patterns.hpp"

#include <algorithm>
#include <cmath>

namespace cupola::precision {
namespace {

NodeRef before_casts(NodeRef x) {
  return x.is(Prim::Cast) && is_float(x.input(0)->dtype) ? before_casts(x.input(0)) : x;
}

NodeRef before_widening(NodeRef x) {
  const bool widens = x.is(Prim::Cast) && is_float(x.input(0)->dtype) && size_of(x->dtype) > size_of(x.input(0)->dtype);
  return widens ? before_widening(x.input(0)) : x;
}

// Each element of `spread` is the result of a reduction for its own row.
bool stays_in_its_row(NodeRef spread) {
  const auto stays = [](const Expr& position, const Expr& axis) { return position == 0 || position == axis; };
  return std::ranges::equal(spread.index(), axes_of(spread->shape), stays);
}

Expr term_count(NodeRef reduce) {
  Expr count = 1;
  for (const int axis : reduce->as<ReduceAttr>().axes) count = count * reduce.input(0)->shape[axis];
  return count;
}

NodeRef before_centring(NodeRef x) {
  if (!x.is(Op::Sub) || !stays_in_its_row(x.input(1))) return x;
  const std::optional<NodeRef> sum = averaged_sum(x.input(1).source());
  return sum && sum->input(0).id() == x->inputs[0] ? x.input(0) : x;
}

// Walks back from a norm's divisor to the sum in it.
class Divisor {
 public:
  explicit Divisor(NodeRef last) : at_(last) {}

  bool takes(Op root) {
    if (root == Op::Sqrt) {
      skip_floors();
    } else {
      skip_casts();
    }
    if (!at_.is(root)) return false;
    at_ = at_.input(0);
    return true;
  }

  std::optional<Norm> norm_of(NodeRef values) {
    skip_floors();
    double terms = 1;
    if (const std::optional<NodeRef> sum = averaged_sum(at_)) {
      terms = most_terms(*sum);
      at_ = *sum;
    } else if (const std::optional<Scaled> scaled = as_scaled(at_)) {
      terms = 1 / scaled->factor;
      at_ = scaled->value;
    }
    skip_casts();
    if (!at_.is(Prim::Reduce) || at_->as<ReduceAttr>().op != Op::Add) return std::nullopt;
    const NodeRef square = before_widening(at_.input(0));
    if (!square.is(Op::Mul) || square->inputs[0] != square->inputs[1]) return std::nullopt;
    if (before_widening(square.input(0)).id() != before_widening(values).id()) return std::nullopt;
    // A row of zeros must not be divided by zero.
    if (floor_ <= (has_float16_ ? 1e-7 : 1e-37)) return std::nullopt;
    return Norm{values, before_widening(before_centring(before_widening(values))), at_, std::sqrt(terms)};
  }

 private:
  void skip_casts() {
    for (;; at_ = at_.input(0)) {
      has_float16_ = has_float16_ || at_->dtype == DType::F16;
      if (!at_.is(Prim::Cast) || !is_float(at_.input(0)->dtype)) return;
    }
  }

  void skip_floors() {
    for (skip_casts(); at_.is(Op::Add) || at_.is(Op::Max); skip_casts()) {
      const int side = at_.input(0).is(Prim::Fill) ? 0 : 1;
      const double floor = at_.input(side).fill_value().value_or(-1);
      if (floor < 0) return;
      floor_ = std::max(floor_, floor);
      at_ = at_.input(1 - side);
    }
  }

  NodeRef at_;
  double floor_ = 0;
  bool has_float16_ = false;
};

}  // namespace

std::optional<Norm> as_norm(NodeRef x) {
  if (!is_float(x->dtype) || (!x.is(Op::Mul) && !x.is(Op::Div))) return std::nullopt;
  for (int side = x.is(Op::Mul) ? 0 : 1; side < 2; ++side) {
    Divisor divisor(x.input(side).source());
    if (!divisor.takes(x.is(Op::Mul) ? Op::Rsqrt : Op::Sqrt) || !stays_in_its_row(x.input(side))) continue;
    if (const std::optional<Norm> norm = divisor.norm_of(x.input(1 - side))) return norm;
  }
  return std::nullopt;
}

std::optional<NodeRef> averaged_sum(NodeRef x) {
  if (!x.is(Op::Div) || !is_float(x->dtype)) return std::nullopt;
  const NodeRef sum = x.input(0), divisor = x.input(1).source();
  if (!sum.is(Prim::Reduce) || sum->as<ReduceAttr>().op != Op::Add) return std::nullopt;
  const Expr count = term_count(sum);
  const bool is_count = count.is_constant() ? divisor.fill_value() == static_cast<double>(count.constant())
                                            : divisor.is(Prim::Cast) && divisor.input(0).is(Prim::Index) &&
                                                  divisor.input(0)->as<Expr>() == count;
  return is_count && count.range().min > 0 ? std::optional(sum) : std::nullopt;
}

double most_terms(NodeRef reduce) { return largest_size(term_count(reduce)); }

// A size with no stated limit has that of memory.
double largest_size(const Expr& size) { return std::min(static_cast<double>(size.range().max), 0x1p40); }

std::optional<NodeRef> subtracted_maximum(NodeRef x) {
  if (!x.is(Op::Sub)) return std::nullopt;
  const NodeRef spread = before_casts(x.input(1)), largest = before_casts(spread.source());
  if (!largest.is(Prim::Reduce) || largest->as<ReduceAttr>().op != Op::Max) return std::nullopt;
  if (before_casts(largest.input(0)).id() != before_casts(x.input(0)).id()) return std::nullopt;
  return stays_in_its_row(spread) ? std::optional(largest) : std::nullopt;
}

bool is_softmax_divisor(NodeRef sum) {
  const NodeRef terms = before_casts(sum.input(0));
  const std::optional<NodeRef> largest =
      terms.is(Op::Exp) ? subtracted_maximum(before_casts(terms.input(0))) : std::nullopt;
  return largest && (*largest)->as<ReduceAttr>().axes == sum->as<ReduceAttr>().axes;
}

}  // namespace cupola::precision
