#include "precision/constant_bounds.hpp"

#include <algorithm>
#include <cmath>

#include "lower/values.hpp"
#include "passes/rewriter.hpp"

namespace cupola::precision {
namespace {

using lowering::axis_range;
using lowering::widen;

bool needs_measuring(NodeRef x) {
  return !x.is(Prim::Fill) && !x.is(Prim::Index) && x->dtype != DType::Bool && element_count(x->shape) != 0;
}

bool has_weights(NodeRef x, const std::vector<bool>& constant) {
  return (x.is(Prim::MatMul) || x.is(Prim::Conv)) && constant[x->inputs[1]] && needs_measuring(x.input(1));
}

int column_axis(NodeRef product) { return product.is(Prim::Conv) ? 0 : 1; }  // of its weights

// A product, and where a constant has the scale for each of its weights.
struct ScaledProduct {
  NodeRef product;
  IndexMap scales;
};

std::optional<ScaledProduct> as_scaled_product(NodeRef x, const std::vector<bool>& constant) {
  if (!x.is(Op::Mul) || !constant[x.input(1).source().id()] || x.input(1).is(Prim::Fill)) return std::nullopt;
  const IndexMap axes = axes_of(x->shape);
  IndexMap index = axes;
  NodeRef product = x.input(0);
  for (; product.is(Prim::View) || (product.is(Prim::Cast) && is_float(product->dtype)); product = product.input(0)) {
    index = compose(product.index(), index);
  }
  if (!has_weights(product, constant)) return std::nullopt;
  const auto column = std::ranges::find(axes, index.back()) - axes.begin();
  if (column == x->rank() || x->shape[column] != product->shape.back()) return std::nullopt;
  IndexMap place(axes.size());
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (axis != column && depends_on_axis(x.input(1).index(), axis)) return std::nullopt;
  }
  place[column] = Expr::axis(column_axis(product), x->shape[column]);
  const IndexMap scales = compose(x.input(1).index(), place);
  const auto is_symbolic = [](const Expr& position) { return depends_on(position, Atom::Kind::Symbol); };
  return std::ranges::any_of(scales, is_symbolic) ? std::nullopt : std::optional(ScaledProduct{product, scales});
}

}  // namespace

ConstantBounds measure_constants(const Graph& graph, const std::vector<bool>& wanted, const Bench& bench) {
  const std::vector<bool> constant = constant_nodes(graph);
  ConstantBounds found;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const NodeRef x(graph, id);
    if (!wanted[id] || constant[id]) continue;
    if (has_weights(x, constant)) found.products[id] = {id};
    if (const auto scaled = as_scaled_product(x, constant)) found.products[id] = {scaled->product.id()};
    for (int i = 0; i < (has_weights(x, constant) ? 1 : std::ssize(x->inputs)); ++i) {
      if (constant[x->inputs[i]] && needs_measuring(x.input(i).source())) found.values[x.input(i).source().id()] = {};
    }
  }
  if (found.values.empty() && found.products.empty()) return found;

  Graph observing{graph.nodes};
  Builder builder(observing);
  for (const auto& [id, unused] : found.values) {
    const Value x = widen(builder.at(id));
    for (const Op op : {Op::Min, Op::Max}) builder.output("probe", reduce(op, x, axis_range(0, x.rank())));
  }
  for (const auto& [id, product] : found.products) {
    const NodeRef x(graph, id);
    Value weights = widen(builder.at(graph[product.node].inputs[1]));
    if (const auto scaled = as_scaled_product(x, constant)) {
      weights =
          weights * view(cast(builder.at(x.input(1).source().id()), weights.dtype()), weights.shape(), scaled->scales);
    }
    const std::vector<int> summed = axis_range(column_axis(NodeRef(graph, product.node)) + 1, weights.rank());
    for (const Value side : {weights, -weights}) {
      const Value above_zero = apply(Op::Max, {side, fill_like(side, 0.0)});
      const Value sums = reduce(Op::Add, above_zero, summed);
      builder.output("probe", reduce(Op::Max, sums, axis_range(0, sums.rank())));
    }
  }
  const Batch results =
      Trial(without_dead_nodes(std::move(observing)), {bench.settings, bench.progress, kHost}).run({});
  auto result = results.begin();
  const auto next = [&] { return as_double((result++)->at(0)); };
  for (auto& [id, bounds] : found.values) {
    bounds = {next(), next()};
    if (std::isnan(bounds.low) || std::isnan(bounds.high)) bounds = kUnknown;
  }
  for (auto& [id, product] : found.products) product.weights = {next(), next()};
  return found;
}

}  // namespace cupola::precision
