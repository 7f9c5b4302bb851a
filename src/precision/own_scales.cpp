#include "precision/own_scales.hpp"

#include <cmath>

#include "passes/rewriter.hpp"
#include "precision/trial.hpp"

namespace cupola::precision {
namespace {

// The value of all its elements, where that is plain to see.
std::optional<double> sole_value(NodeRef x) {
  if (x.is(Prim::View) || x.is(Prim::Cast)) return sole_value(x.input(0));
  const ConstantAttr* constant = x.constant();
  return constant != nullptr && constant->tensor.count() == 1 ? as_double(constant->tensor.at(0)) : x.fill_value();
}

// Walks back along first operands.
struct Chain {
  NodeRef at;

  // Steps over op(next, number), and gives the number.
  std::optional<double> take(Op op) {
    const std::optional<double> number = at.is(op) ? sole_value(at.input(1)) : std::nullopt;
    if (number) at = at.input(0);
    return number;
  }
};

// (clip(round(x * (1 / scale)) + zero, low, high) - zero) * scale, with integers in the middle or without.
Value recognise(Rewriter& rewriter, NodeRef old) {
  Chain chain{old};
  const std::optional<double> scale = chain.take(Op::Mul), zero = chain.take(Op::Sub);
  if (!scale || !zero || old->dtype != DType::F32) return {};
  std::optional<DType> stored;
  if (chain.at.is(Prim::Cast) && chain.at.input(0).is(Prim::Cast)) {
    stored = chain.at.input(0)->dtype;
    chain.at = chain.at.input(0).input(0);
  }
  const std::optional<double> high = chain.take(Op::Min), low = chain.take(Op::Max), added = chain.take(Op::Add);
  if (!high || !low || added != zero || !chain.at.is(Op::Round) || !chain.at.input(0).is(Op::Mul)) return {};
  const NodeRef scaled = chain.at.input(0), inverse = scaled.input(1).source();
  if (!inverse.is(Op::Div) || sole_value(inverse.input(0)) != 1.0 || sole_value(inverse.input(1)) != scale) return {};

  const DType values = stored.value_or(*low < 0 ? DType::I8 : DType::U8);
  const double least = values == DType::I8 ? -128 : 0, most = least + 255;
  const auto is_step = [&](double number) { return number == std::round(number) && number >= least && number <= most; };
  const auto step = static_cast<float>(*scale);
  if (!is_integer(values) || !is_quantised(values) || !is_step(*low) || !is_step(*high) || !is_step(*zero)) return {};
  if (step <= 0 || !std::isnormal(step) || !std::isnormal(1 / step) || scaled->dtype != DType::F32) return {};

  Value x = rewriter[scaled.input(0)];
  if (*low > least) x = apply(Op::Max, {x, fill_like(x, (*low - *zero) * *scale)});
  if (*high < most) x = apply(Op::Min, {x, fill_like(x, (*high - *zero) * *scale)});
  return quantise(x, {values, step, static_cast<int>(*zero), WeightFormat::Int8, true});
}

// A max pool or a ReLU of rounded values gives rounded values, and so does a cast, as nearly as it can.
Value keep_rounded(Value x) {
  const NodeRef node = x;
  const bool pools = node.is(Prim::Reduce) && node->as<ReduceAttr>().op == Op::Max;
  const bool rectifies = node.is(Op::Max) && node.input(1).fill_value() == 0.0;
  if (!pools && !rectifies && !(node.is(Prim::Cast) && is_half(node->dtype))) return {};
  const NodeRef source = node.input(0).source();
  if (!source.is(Prim::Quantise)) return {};
  const QuantiseAttr attr = source->as<QuantiseAttr>();
  return quantise(x, attr);
}

}  // namespace

Graph recognise_own_scales(const Graph& graph) {
  const std::vector<bool> constant = constant_nodes(graph);
  const Graph recognised = Rewriter::run(
      graph, [&](Rewriter& rewriter, NodeRef old) { return constant[old.id()] ? Value{} : recognise(rewriter, old); });
  return Rewriter::run_on_copies(recognised, keep_rounded);
}

bool has_rounded_weights(const Graph& graph, NodeId product) {
  for (NodeRef x = NodeRef(graph, product).input(1);; x = x.input(0)) {
    if (x.is(Op::Round) || is_quantised(x->dtype)) return true;
    if (x->inputs.empty()) return false;
  }
}

}  // namespace cupola::precision
