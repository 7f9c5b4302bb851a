// Scaled dot-product attention, under all of its names. The fused variants give their first result only.
#include <cmath>

#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

// For the types and sizes that the Attention primitive does not take. All are [batch, heads, length, width].
Value spelled_out(Value q, Value k, Value v, Value mask, bool causal, Value scale) {
  const Expr sharing = divide_evenly(*q.builder, q.size(1), k.size(1));
  const auto for_each_head = [&](Value x) {
    return widen(remap_axis(x, 1, q.size(1), [&](const Expr& head) { return floor_div(head, sharing); }));
  };
  Value scores = product(widen(q), transpose(for_each_head(k), 2, 3)) * scale;
  if (mask)
    scores = mask.dtype() == DType::Bool ? where(mask, scores, -kInfinity) : scores + cast(mask, scores.dtype());
  if (causal) {
    const Value seen = at_most(positions(*q.builder, scores.shape(), 3), positions(*q.builder, scores.shape(), 2));
    scores = where(seen, scores, -kInfinity);
  }
  return cast(product(safe_softmax(scores, 3), for_each_head(v)), q.dtype());
}

Value scaled_dot_product_attention(Call& c) {
  if (c.real("dropout_p", 0) > 0) refuse_training();
  Builder& builder = c.builder();
  Value q = c.tensor("query"), k = c.tensor("key"), v = c.tensor("value"), mask = c.optional_tensor("mask");
  const int rank = std::max({q.rank(), k.rank(), v.rank()});
  const auto with_heads = [](Value x) { return x.rank() < 3 ? unsqueeze(x, 0) : x; };
  const auto batch_of = [](Value x) { return sizes_between(x, 0, x.rank() - 3); };
  q = with_heads(q), k = with_heads(k), v = with_heads(v);
  const Shape batch = common_shape(builder, batch_of(q), common_shape(builder, batch_of(k), batch_of(v)));
  const Expr keys = common_shape(builder, {k.size(-2)}, {v.size(-2)})[0], queries = q.size(-2), width = q.size(-1);
  Expr key_heads = common_shape(builder, {k.size(-3)}, {v.size(-3)})[0];
  const Expr heads = q.size(-3) == 1 ? key_heads : q.size(-3);
  if (!exact_div(heads, key_heads)) key_heads = heads;
  const auto flat = [&](Value x, const Shape& sizes) {
    return reshape(expand(x, joined(batch, sizes)), joined({element_count(batch)}, sizes));
  };
  q = flat(q, {heads, queries, width});
  k = flat(k, {key_heads, keys, width});
  v = flat(v, {key_heads, keys, v.size(-1)});
  if (mask) mask = flat(mask, {heads, queries, keys});

  const DType wide = compute_type(q.dtype());
  const Value scale = c.has("scale") ? c.operand("scale", wide) : unary(Op::Rsqrt, size_value(builder, width, wide));
  const bool is_known = c.has("scale") ? scale.node().prim == Prim::Fill : width.is_constant();
  const bool mask_fits = !mask || mask.dtype() == DType::Bool || mask.dtype() == q.dtype() || mask.dtype() == wide;
  Value result;
  if (wide == DType::F32 && is_known && mask_fits && width != 0 && keys != 0) {
    const AttentionAttr attr{c.has("scale") ? c.real("scale") : 1 / std::sqrt(width.constant()), c.flag("is_causal")};
    result = transpose(attention(transpose(q, 1, 2), transpose(k, 1, 2), transpose(v, 1, 2), mask, attr), 1, 2);
  } else {
    result = spelled_out(q, k, v, mask, c.flag("is_causal"), scale);
  }
  return reshape(result, joined(rank > 2 ? joined(batch, {heads}) : Shape{}, {queries, v.size(-1)}));
}

// Flash attention lines its causal mask up with the last key, not the first.
Value flash_attention(Call& c) {
  if (c.flag("is_causal")) require_equal(c.builder(), c.tensor("query").size(-2), c.tensor("key").size(-2));
  return scaled_dot_product_attention(c);
}

constexpr Operator kOperators[] = {
    {"scaled_dot_product_attention _scaled_dot_product_attention_math",
     "query,key,value,mask|attn_mask,dropout_p,is_causal,scale,enable_gqa", scaled_dot_product_attention},
    {"_scaled_dot_product_flash_attention", "query,key,value,dropout_p,is_causal,return_debug_mask,scale",
     flash_attention},
    {"_scaled_dot_product_flash_attention_for_cpu", "query,key,value,dropout_p,is_causal,mask|attn_mask,scale",
     scaled_dot_product_attention},
    {"_scaled_dot_product_efficient_attention",
     "query,key,value,mask|attn_bias,compute_log_sumexp,dropout_p,is_causal,scale", scaled_dot_product_attention},
    {"_scaled_dot_product_cudnn_attention",
     "query,key,value,mask|attn_bias,compute_log_sumexp,dropout_p,is_causal,return_debug_mask,scale",
     scaled_dot_product_attention},
};

}  // namespace

Operators attention_operators() { return kOperators; }

}  // namespace cupola::lowering
