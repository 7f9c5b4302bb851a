#include <algorithm>
#include <map>

#include "passes/masks.hpp"
#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

constexpr int kHeadAxis = 2;

// `x` with another source of the same shape.
Value with_source(Value x, NodeRef source) { return view(x.builder->at(source.id()), x.shape(), NodeRef(x).index()); }

Value absorb_scale(Value x, AttentionAttr& attr) {
  while (const std::optional<Scaled> scaled = as_scaled(NodeRef(x).source())) {
    attr.scale *= scaled->factor;
    x = with_source(x, scaled->value);
  }
  return x;
}

// One head of each run of `repeats`, where the heads of each run are the same.
Value without_repeats(Value x, const Expr& repeats) {
  const std::optional<Expr> heads = exact_div(x.size(kHeadAxis), repeats);
  if (!heads || !repeats.is_constant() || repeats.constant() <= 1) return {};
  const IndexMap index = NodeRef(x).index();
  IndexMap first_of_run = axes_of(x.shape());
  first_of_run[kHeadAxis] = floor_div(first_of_run[kHeadAxis], repeats) * repeats;
  return compose(index, first_of_run) == index ? slice(x, kHeadAxis, 0, *heads, repeats) : Value{};
}

void group_heads(Value& k, Value& v) {
  std::vector<Expr> guesses = divisors_of_axis(NodeRef(k).index(), kHeadAxis);
  guesses.insert(guesses.begin(), k.size(kHeadAxis));
  for (const Expr& repeats : guesses) {
    const Value fewer_k = without_repeats(k, repeats), fewer_v = without_repeats(v, repeats);
    if (!fewer_k || !fewer_v) continue;
    k = fewer_k;
    v = fewer_v;
    return;
  }
}

// What is left of the mask once `attr` says all that it can.
Value absorb_mask(Value mask, AttentionAttr& attr) {
  const auto absorbs = [&](Value part) {
    const MaskKind kind = classify_mask(part);
    attr.causal = attr.causal || kind == MaskKind::Causal;
    return kind != MaskKind::Unknown;
  };
  if (absorbs(mask)) return {};
  for (const int side : {0, 1}) {
    const NodeRef both = NodeRef(mask).source();
    if (both.is(Op::And) && absorbs(with_source(mask, both.input(side)))) {
      return absorb_mask(with_source(mask, both.input(1 - side)), attr);
    }
  }
  return mask;
}

}  // namespace

Graph simplify_attention(const Graph& graph) {
  // Layers share their mask, and reading a large one takes time.
  std::map<NodeId, std::pair<Value, bool>> absorbed;
  return Rewriter::run_on_copies(graph, [&](Value x) -> Value {
    if (x.node().prim != Prim::Attention) return {};
    AttentionAttr attr = x.node().as<AttentionAttr>();
    Value mask;
    if (x.node().inputs.size() == 4) {
      const auto [entry, is_new] = absorbed.try_emplace(operand(x, 3).id);
      auto& [rest, causal] = entry->second;
      if (is_new) {
        AttentionAttr learned;
        rest = absorb_mask(operand(x, 3), learned);
        causal = learned.causal;
      }
      mask = rest;
      attr.causal = attr.causal || causal;
    }
    const Value q = absorb_scale(operand(x, 0), attr);
    Value k = absorb_scale(operand(x, 1), attr), v = operand(x, 2);
    group_heads(k, v);
    attr.causal = attr.causal && k.size(1) != 1;  // every query sees the first key
    return attention(q, k, v, mask, attr);
  });
}

}  // namespace cupola
