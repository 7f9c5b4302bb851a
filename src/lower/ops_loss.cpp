// Distances between vectors, and the losses that models return beside their results.
#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

Value last_axis_norm(Value x, double order) {
  return remove_axes(vector_norm(x, order, {x.rank() - 1}), {x.rank() - 1});
}

Value all_distances(Value a, Value b, double order) {
  const auto [rows, columns] = broadcast(unsqueeze(a, -2), unsqueeze(b, -3));
  return last_axis_norm(rows - columns, order);
}

// The distances above the diagonal, row by row. Those below go to one spare element.
Value pair_distances(Call& c, Value x) {
  const Expr count = x.size(0), pairs = floor_div(count * (count - 1), 2);
  const Expr row = Expr::axis(0, count), column = Expr::axis(1, count);
  const Expr place = row * count - floor_div(row * (row + 1), 2) + column - row - 1;
  const Value index = where(less(positions(c.builder(), {count, count}, 0), positions(c.builder(), {count, count}, 1)),
                            c.builder().index({count, count}, place), size_value(c.builder(), pairs, DType::I64));
  const Value packed = scatter(c.builder().fill(x.dtype(), {pairs + 1}, 0.0), all_distances(x, x, c.real("p", 2)),
                               {Expr::value(0, pairs + 1)}, {index});
  return slice(packed, 0, 0, pairs);
}

Value difference(Call& c, Value x) {
  const auto [a, b] = broadcast(x, c.operand("other", x.dtype()));
  return a - b;
}

Value pairwise_distance(Call& c, Value x) {
  const Value distance = last_axis_norm(difference(c, x) + c.real("eps", 1e-6), c.real("p", 2));
  return c.flag("keepdim") ? unsqueeze(distance, -1) : distance;
}

Value cosine_similarity(Call& c, Value x) {
  const auto [a, b] = broadcast(at_least_1d(x), c.operand("other", x.dtype()));
  const int axis = c.axis(a.rank(), 1);
  const auto unit = [&](Value vector) { return vector / maximum(vector_norm(vector, 2, {axis}), c.real("eps", 1e-8)); };
  return remove_axes(sum(unit(a) * unit(b), {axis}), {axis});
}

enum Reduction : uint8_t { kNone, kMean, kSum };

Value total(Value x) { return reshape(sum(flattened(x), {0}), {}); }

// `weights`, where given, is what the mean divides by.
Value reduced(Call& c, Value losses, Value weights = {}) {
  const int64_t reduction = c.integer("reduction", kMean);
  if (reduction != kMean) return reduction == kNone ? losses : total(losses);
  return total(losses) /
         (weights ? total(weights) : size_value(c.builder(), element_count(losses.shape()), losses.dtype()));
}

Value huber(Call& c, Value x) {
  const Value gap = magnitude(difference(c, x));
  const double delta = c.real("delta", 1), scale = c.op() == "huber_loss" ? delta : 1;
  return reduced(c, where(less(gap, delta), square(gap) * (0.5 * scale / delta), (gap - 0.5 * delta) * scale));
}

Value negative_log_likelihood(Call& c, Value log_probabilities) {
  const Value target = c.tensor("target");
  if (is_float(target.dtype()) || !c.is_default("label_smoothing", 0)) {
    fail(ErrorKind::Unsupported, "it is supported for class numbers without smoothing only");
  }
  const int axis = log_probabilities.rank() > 1 ? 1 : 0;
  const Value counts = differs(cast(target, DType::I64), c.integer("ignore_index", -100)),
              classes = where(counts, target, 0);
  Shape shape = log_probabilities.shape();
  shape.at(axis) = 1;
  const Value picked = reshape(take_along(log_probabilities, axis, reshape(classes, shape)), target.shape());
  const Value weights =
      c.has("weight") ? index_select(c.operand("weight", picked.dtype()), 0, classes) : fill_like(picked, 1.0);
  return reduced(c, where(counts, -picked * weights, 0.0), where(counts, weights, 0.0));
}

Value binary_cross_entropy(Call& c, Value x) {
  const Value target = conform(c.operand("target", x.dtype()), x.shape());
  const bool logits = c.op().ends_with("logits");
  Value if_true = logits ? log_sigmoid(x) : maximum(logarithm(x), -100);
  const Value if_false = logits ? log_sigmoid(-x) : maximum(unary(Op::Log1p, -x), -100);
  if (c.has("pos_weight")) if_true = if_true * expand(c.operand("pos_weight", x.dtype()), x.shape());
  const Value losses = (target - 1) * if_false - target * if_true;
  return reduced(c, c.has("weight") ? losses * expand(c.operand("weight", x.dtype()), x.shape()) : losses);
}

constexpr Operator kOperators[] = {
    {"cdist _cdist_forward", "self|x1,other|x2,p,compute_mode", Form::Float,
     [](Call& c, Value x) { return all_distances(x, c.operand("other", x.dtype()), c.real("p", 2)); }},
    {"pdist _pdist_forward", "self,p", Form::Float, pair_distances},
    {"dist", "self,other,p", Form::Float,
     [](Call& c, Value x) { return last_axis_norm(flattened(difference(c, x)), c.real("p", 2)); }},
    {"pairwise_distance", "self|x1,other|x2,p,eps,keepdim", Form::Float, pairwise_distance},
    {"cosine_similarity", "self|x1,other|x2,dim,eps", Form::Float, cosine_similarity},
    {"mse_loss", "self,other|target,reduction", Form::Float,
     [](Call& c, Value x) { return reduced(c, square(difference(c, x))); }},
    {"l1_loss", "self,other|target,reduction", Form::Float,
     [](Call& c, Value x) { return reduced(c, magnitude(difference(c, x))); }},
    {"huber_loss smooth_l1_loss", "self,other|target,reduction,delta|beta", Form::Float, huber},
    {"binary_cross_entropy", "self,target,weight,reduction", Form::Float, binary_cross_entropy},
    {"binary_cross_entropy_with_logits", "self,target,weight,pos_weight,reduction", Form::Float, binary_cross_entropy},
    {"nll_loss nll_loss2d nll_loss_nd", "self,target,weight,reduction,ignore_index", Form::Float,
     negative_log_likelihood},
    {"cross_entropy_loss", "self,target,weight,reduction,ignore_index,label_smoothing", Form::Float,
     [](Call& c, Value x) { return negative_log_likelihood(c, log_softmax(x, x.rank() > 1 ? 1 : 0)); }},
};

}  // namespace

Operators loss_operators() { return kOperators; }

}  // namespace cupola::lowering
