#include <algorithm>

#include "passes/linear.hpp"
#include "passes/narrow_weights.hpp"
#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// One side of a sum: a view of a product, or of a product and its bias, that nothing else reads.
struct Term {
  NodeRef product;
  std::optional<NodeRef> bias;
};

bool only_mixes_channels(NodeRef conv, const Target& target) {
  const auto& attr = conv->as<ConvAttr>();
  const Shape& weight = conv.input(1)->shape;
  const std::vector<int64_t> none(attr.stride.size(), 0);
  return can_become_matmul(conv, target) && attr.groups == 1 && attr.pad_before == none && attr.pad_after == none &&
         element_count(weight) == weight.front() * weight.back();
}

std::optional<Term> as_term(NodeRef side, const std::vector<int>& uses, const Target& target) {
  Term term{side.source(), std::nullopt};
  if (uses[side.id()] != 1 || uses[term.product.id()] != 1) return std::nullopt;
  if (term.product.is(Op::Add)) {
    const NodeRef bias = term.product.input(1);
    const Expr columns = bias->rank() > 0 ? bias->shape.back() : 0;
    if (!bias.source().constant() || element_count(bias.source()->shape) != columns) return std::nullopt;
    if (bias.position() != Expr::axis(bias->rank() - 1, columns)) return std::nullopt;
    term = {term.product.input(0), bias.source()};
  }
  const NodeRef product = term.product;
  if (uses[product.id()] != 1 || !has_constant_weight(product) || uses[product.input(1).id()] != 1) return std::nullopt;
  return product.is(Prim::MatMul) || (product.is(Prim::Conv) && only_mixes_channels(product, target))
             ? std::optional(term)
             : std::nullopt;
}

bool have_one_precision(NodeRef a, NodeRef b, const Target& target) {
  const std::optional<QuantiseAttr> first = narrow_mark(a), second = narrow_mark(b);
  return first && second ? can_join(*first, *second) && !target.keeps_quantise : !first && !second;
}

// The product's first operand, with one row for each row of its result.
Value rows_of(Rewriter& rewriter, NodeRef product) {
  Value input = rewriter[product.input(0)];
  for (int axis = 1; product.is(Prim::Conv) && axis < product->rank() - 1; ++axis) {
    input = slice(input, axis, 0, product->shape[axis], product->as<ConvAttr>().stride[axis - 1]);
  }
  return reshape(input, {1, element_count(std::span(product->shape).first(product->shape.size() - 1)), input.size(-1)});
}

}  // namespace

Graph join_products(const Graph& graph, const Target& target) {
  const std::vector<int> uses = graph.use_counts();
  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeRef sum) -> Value {
    if (!sum.is(Op::Add)) return {};
    const std::optional<Term> left = as_term(sum.input(0), uses, target), right = as_term(sum.input(1), uses, target);
    if (!left || !right || sum.input(0).position() != sum.input(1).position()) return {};
    if (!have_one_precision(left->product, right->product, target)) return {};
    const Expr columns = left->product->shape.back();
    const Expr depth = left->product.input(1)->shape.back() + right->product.input(1)->shape.back();
    if (columns != right->product->shape.back() ||
        element_count(left->product->shape) != element_count(right->product->shape))
      return {};
    // The inputs may have to be copied side by side, which must cost less than storing one product did.
    if (!provably_less_equal(depth, columns)) return {};

    std::vector<Value> inputs, weights;
    Value bias;
    for (const Term& term : {*left, *right}) {
      inputs.push_back(rows_of(rewriter, term.product));
      weights.push_back(reshape(rewriter[term.product.input(1)], {1, columns, inputs.back().size(2)}));
      const Value own = term.bias ? reshape(rewriter[*term.bias], {columns}) : Value{};
      if (own) bias = bias ? bias + own : own;
    }
    const Value product = matmul(concat(inputs, 2), concat(weights, 2));
    return view(bias ? product + bias : product, sum->shape, unflatten(sum.input(0).position(), product.shape()));
  });
}

}  // namespace cupola
