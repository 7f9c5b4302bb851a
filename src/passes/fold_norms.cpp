#include <cmath>
#include <map>

#include "passes/linear.hpp"
#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// (x - mean) * factor * scale + shift, along the last axis.
struct Norm {
  NodeRef x, factor;
  std::optional<NodeRef> mean;
  NormAttr attr;
  std::optional<NodeRef> scale, shift;  // Constants of one row's length
};

// Where `x` applies `op` to a value and a constant that varies only along the rows: those two.
std::optional<std::pair<NodeRef, NodeRef>> with_row_constant(NodeRef x, Op op) {
  for (int side = 0; x.is(op) && side < 2; ++side) {
    const NodeRef term = x.input(side), constant = term.source();
    const Expr length = x->shape.back();
    if (constant.constant() && element_count(constant->shape) == length &&
        term.position() == Expr::axis(x->rank() - 1, length)) {
      return std::pair(x.input(1 - side), constant);
    }
  }
  return std::nullopt;
}

// The value whose rows `x` averages.
std::optional<NodeRef> averaged(NodeRef x) {
  const std::optional<Scaled> scaled = as_scaled(x);
  if (!scaled || !scaled->value.is(Prim::Reduce)) return std::nullopt;
  const auto& [op, axes] = scaled->value->as<ReduceAttr>();
  const NodeRef rows = scaled->value.input(0);
  if (op != Op::Add || axes != std::vector{rows->rank() - 1} || !rows->shape.back().is_constant()) return std::nullopt;
  return std::abs(scaled->factor * static_cast<double>(rows->shape.back().constant()) - 1) < 1e-7 ? std::optional(rows)
                                                                                                  : std::nullopt;
}

// The value that `x` repeats along each row.
std::optional<NodeRef> repeated(NodeRef x) {
  Shape shape = x->shape;
  shape.back() = 1;
  return x.is(Prim::View) && x.source()->shape == shape && x.index() == axes_of(shape) ? std::optional(x.source())
                                                                                       : std::nullopt;
}

std::optional<Norm> match_core(NodeRef centred, NodeRef spread) {
  const std::optional<NodeRef> factor = repeated(spread);
  if (!factor || !factor->is(Op::Rsqrt) || !factor->input(0).is(Op::Add)) return std::nullopt;
  const std::optional<NodeRef> squares = averaged(factor->input(0).input(0));
  const std::optional<double> epsilon = factor->input(0).input(1).fill_value();
  if (!epsilon || !squares || !squares->is(Op::Mul) || (*squares)->inputs != std::vector(2, centred.id()))
    return std::nullopt;
  const std::optional<NodeRef> mean = centred.is(Op::Sub) ? repeated(centred.input(1)) : std::nullopt;
  const NodeRef wide = mean ? centred.input(0) : centred;
  if (mean && (!averaged(*mean) || averaged(*mean)->id() != wide.id())) return std::nullopt;
  if (!wide.is(Prim::Cast) || wide->dtype != DType::F32) return std::nullopt;
  return Norm{wide.input(0), *factor, mean, {*epsilon, mean.has_value()}};
}

std::optional<Norm> match_norm(NodeRef rows) {
  const Expr length = rows->shape.back();
  const auto unwrapped = [&](NodeRef x) {
    while ((x.is(Prim::Cast) && (x.input(0)->dtype == rows->dtype || x.input(0)->dtype == DType::F32)) ||
           (x.is(Prim::View) && x.is_reshape() && x.source()->shape.back() == length)) {
      x = x.input(0);
    }
    return x;
  };
  NodeRef x = unwrapped(rows);
  const auto shifted = with_row_constant(x, Op::Add);
  if (shifted) x = unwrapped(shifted->first);
  const auto scaled = with_row_constant(x, Op::Mul);
  if (scaled) x = unwrapped(scaled->first);
  if (!x.is(Op::Mul)) return std::nullopt;
  std::optional<Norm> norm = match_core(x.input(0), x.input(1));
  if (!norm) norm = match_core(x.input(1), x.input(0));
  if (!norm || norm->x->dtype != rows->dtype) return std::nullopt;
  if (scaled) norm->scale = scaled->second;
  if (shifted) norm->shift = shifted->second;
  return norm;
}

// Scaled, the weights must neither overflow nor all sink towards the subnormals.
bool survives_scaling(const Tensor& weight, const Tensor& scale) {
  const double most = largest_magnitude(scale);
  return most >= 1.0 / 16 && std::isfinite(as_double(round_to(weight.dtype, most * largest_magnitude(weight))));
}

Value rows_of(Value x) {
  const Shape shape = x.shape();
  return reshape(x, {1, element_count(std::span(shape).first(shape.size() - 1)), shape.back()});
}

Value fold_into(Rewriter& rewriter, NodeRef product, Value rows, const Norm& norm) {
  const Value weight = rewriter[product.input(1)];
  const auto wide = [&](NodeRef constant) { return cast(reshape(rewriter[constant], {weight.size(2)}), DType::F32); };
  const std::vector operands = {
      rows, norm.scale ? cast(cast(weight, DType::F32) * wide(*norm.scale), weight.dtype()) : weight};
  const Value result = rewriter.builder().add(Prim::NormMatMul, product->dtype, product->shape, operands, norm.attr);
  if (!norm.shift) return result;
  const Value bias = reduce(Op::Add, cast(weight, DType::F32) * wide(*norm.shift), {2});
  return cast(cast(result, DType::F32) + reshape(bias, {weight.size(1)}), result.dtype());
}

}  // namespace

Graph fold_norms(const Graph& graph) {
  const auto weight_uses = constant_uses(graph);
  std::map<NodeId, Norm> norms;  // by the product, the mean and the factor
  for (NodeId id = 0; id < graph.size(); ++id) {
    const NodeRef product(graph, id);
    if (!product.is(Prim::MatMul) || !is_half(product->dtype) || !has_constant_weight(product)) continue;
    const Tensor& weight = product.input(1).constant()->tensor;
    const std::optional<Norm> norm = weight.shape[2] % 8 == 0 ? match_norm(product.input(0)) : std::nullopt;
    if (!norm) continue;
    // A scaled copy of a shared weight would take memory.
    if (norm->scale &&
        (weight_uses.at(weight.data.get()) > 1 || !survives_scaling(weight, norm->scale->constant()->tensor)))
      continue;
    for (const NodeId part : {id, norm->factor.id(), norm->mean.value_or(norm->factor).id()})
      norms.emplace(part, *norm);
  }

  // The norm's other readers, such as a residual, compute it from the moments that the product finds.
  std::map<NodeId, Value> rows, moments;
  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeRef old) -> Value {
    const auto entry = norms.find(old.id());
    if (entry == norms.end()) return {};
    const Norm& norm = entry->second;
    Value &matrix = rows[norm.x.id()], &found = moments[norm.factor.id()];
    if (!matrix) matrix = rows_of(rewriter[norm.x]);
    if (old.is(Prim::MatMul)) return fold_into(rewriter, old, matrix, norm);
    if (!found)
      found = rewriter.builder().add(Prim::Moments, DType::F32, {1, matrix.size(1), 2}, std::vector{matrix}, norm.attr);
    return reshape(slice(found, 2, old.id() == norm.factor.id() ? 1 : 0, 1), old->shape);
  });
}

}  // namespace cupola
