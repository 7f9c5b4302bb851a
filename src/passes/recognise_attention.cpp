#include <algorithm>
#include <cmath>
#include <limits>

#include "passes/masks.hpp"
#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// Wider heads gain nothing over two matmuls.
constexpr int64_t kMostHeadSize = 256;
constexpr size_t kMostMasks = 3;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

struct Pattern {
  NodeRef scores;  // the first matmul
  Shape shape;     // of the softmax
  double scale = 1;
  std::optional<NodeRef> temperature;  // multiplies the scores too, and is the same for all of a query's keys
  std::vector<NodeRef> masks;  // floats that are added to the scores, or one Bool that selects them or `hidden_score`
  bool true_hides = false;
  double hidden_score = 0;
  bool is_safe = false;  // its softmax gives zeros for a row of -inf, as Attention does
};

// The source of `x`, or what that was widened from, if it is of this type.
std::optional<NodeRef> source_in(DType dtype, NodeRef x) {
  const NodeRef source = x.source();
  if (source->dtype == dtype) return source;
  const bool is_widened = source.is(Prim::Cast) && source->dtype == DType::F32 && source.input(0)->dtype == dtype;
  return is_widened ? std::optional(source.input(0)) : std::nullopt;
}

NodeRef past_views_and_casts(NodeRef x) {
  while (x.is(Prim::View) || (x.is(Prim::Cast) && is_float(x->dtype))) x = x.input(0);
  return x;
}

// It was divided by a root of a sum of its own squares, so it is at most 1.
bool is_normalised(NodeRef x) {
  x = past_views_and_casts(x);
  if (!x.is(Op::Div)) return false;
  NodeRef norm = past_views_and_casts(x.input(1));
  if (norm.is(Op::Max)) norm = past_views_and_casts(norm.input(0));
  if (!norm.is(Op::Sqrt)) return false;
  const NodeRef sum = past_views_and_casts(norm.input(0));
  if (!sum.is(Prim::Reduce) || sum->as<ReduceAttr>().op != Op::Add || !sum.input(0).is(Op::Mul)) return false;
  const NodeRef square = sum.input(0);
  return square->inputs[0] == square->inputs[1] &&
         past_views_and_casts(square.input(0)).id() == past_views_and_casts(x.input(0)).id();
}

// Walks back from the second matmul. Nothing outside the pattern may use a node in it.
class Matcher {
 public:
  explicit Matcher(const Graph& graph) : uses_(graph.use_counts()) {}

  std::optional<Pattern> match(NodeRef product) const {
    NodeRef weights = skip_conversions(product.input(0));
    const std::optional<NodeRef> tested = uses_[weights.id()] == 1 ? tested_maximum(weights) : std::nullopt;
    if (tested) weights = weights.input(2);
    const std::optional<NodeRef> logits = uses_[weights.id()] == 1 ? softmax_operand(weights) : std::nullopt;
    if (!logits) return std::nullopt;
    const NodeId maximum = weights.input(0).input(0).input(1).source().id();
    if (uses_[maximum] != (tested ? 2 : 1) || (tested && tested->id() != maximum)) return std::nullopt;

    Pattern pattern{.scores = *logits, .shape = weights->shape, .is_safe = tested.has_value()};
    // The maximum and the subtraction both use the logits.
    for (int users = 2; uses_[pattern.scores.id()] == users; users = 1) {
      if (pattern.scores.is(Prim::MatMul)) return fits(pattern, product) ? std::optional(pattern) : std::nullopt;
      if (!step_back(pattern)) break;
    }
    return std::nullopt;
  }

 private:
  static bool is_conversion(NodeRef x) {
    if (x.is(Prim::Cast)) {
      return is_float(x.input(0)->dtype) && is_float(x->dtype) && x->dtype != DType::F8E4M3;
    }
    return x.is(Prim::View) && x->rank() >= 2 && x.input(0)->rank() >= 2 && x.is_reshape() &&
           std::ranges::equal(std::span(x->shape).last(2), std::span(x.input(0)->shape).last(2));
  }

  NodeRef skip_conversions(NodeRef x) const {
    while (uses_[x.id()] == 1 && is_conversion(x)) x = x.input(0);
    return x;
  }

  // `spread` is `of` reduced along its last axis, and broadcast back.
  bool is_row_reduction(NodeRef spread, Op op, NodeRef of) const {
    const NodeRef reduced = spread.source();
    return reduced.is(Prim::Reduce) && reduced.input(0).id() == of.id() && reduced->as<ReduceAttr>().op == op &&
           reduced->as<ReduceAttr>().axes == std::vector{of->rank() - 1} && spread.index() == axes_of(reduced->shape) &&
           uses_[spread.id()] == 1;
  }

  // m, where `x` is 0 in the rows whose m is -inf.
  static std::optional<NodeRef> tested_maximum(NodeRef x) {
    if (!x.is(Op::Select) || x.input(1).fill_value() != 0.0) return std::nullopt;
    const NodeRef test = x.input(0).source();
    if (!test.is(Op::Equal) || test.input(1).fill_value() != -kInfinity) return std::nullopt;
    return x.input(0).index() == axes_of(test->shape) ? std::optional(test.input(0)) : std::nullopt;
  }

  // x, where `weights` is exp(x - max x) / sum exp(x - max x).
  std::optional<NodeRef> softmax_operand(NodeRef weights) const {
    if (!weights.is(Op::Div)) return std::nullopt;
    const NodeRef exp = weights.input(0);
    if (!exp.is(Op::Exp) || uses_[exp.id()] != 2 || !is_row_reduction(weights.input(1), Op::Add, exp))
      return std::nullopt;
    const NodeRef shifted = exp.input(0);
    if (!shifted.is(Op::Sub) || uses_[shifted.id()] != 1) return std::nullopt;
    return is_row_reduction(shifted.input(1), Op::Max, shifted.input(0)) ? std::optional(shifted.input(0))
                                                                         : std::nullopt;
  }

  bool leads_to_matmul(NodeRef x, size_t sums = kMostMasks) const {
    for (x = skip_conversions(x); as_scaled(x);) x = skip_conversions(as_scaled(x)->value);
    if ((!x.is(Op::Add) && !x.is(Op::Mul)) || sums == 0) return x.is(Prim::MatMul);
    return leads_to_matmul(x.input(0), sums - 1) || leads_to_matmul(x.input(1), sums - 1);
  }

  bool step_back(Pattern& pattern) const {
    const NodeRef x = pattern.scores;
    if (is_conversion(x)) {
      pattern.scores = x.input(0);
      return true;
    }
    if (const std::optional<Scaled> scaled = as_scaled(x)) {
      pattern.scale *= scaled->factor;
      pattern.scores = scaled->value;
      return true;
    }
    if (pattern.temperature || (!x.is(Op::Mul) && !x.is(Op::Add) && !x.is(Op::Select))) return false;
    const int side = leads_to_matmul(x.input(0)) ? 0 : 1;
    if (x.is(Op::Mul)) {
      pattern.scores = x.input(side);
      pattern.temperature = x.input(1 - side);
      return !depends_on_axis(pattern.temperature->index(), x->rank() - 1);
    }
    // Nothing may scale a mask.
    if (pattern.masks.size() == kMostMasks || pattern.hidden_score != 0 || pattern.scale != 1) return false;
    if (x.is(Op::Add)) {
      pattern.scores = x.input(side);
      pattern.masks.push_back(x.input(1 - side));
      return true;
    }
    if (!pattern.masks.empty()) return false;
    pattern.true_hides = x.input(1).is(Prim::Fill);
    pattern.hidden_score = x.input(pattern.true_hides ? 1 : 2).fill_value().value_or(0);
    pattern.hidden_score = as_double(round_to(x->dtype, pattern.hidden_score));
    pattern.scores = x.input(pattern.true_hides ? 2 : 1);
    pattern.masks.push_back(x.input(0));
    return is_hiding(pattern.hidden_score, x->dtype);
  }

  static bool fits(const Pattern& pattern, NodeRef product) {
    const NodeRef scores = pattern.scores;
    const DType dtype = product->dtype;
    // Attention sums in F32, so it loses nothing by taking what the model widens as it was.
    if (!source_in(dtype, scores.input(0)) || !source_in(dtype, scores.input(1))) return false;
    // The temperature goes into the queries, which must neither overflow nor lose bits that matter.
    if (pattern.temperature && (!source_in(dtype, *pattern.temperature) || !is_normalised(scores.input(0)) ||
                                !is_normalised(scores.input(1)))) {
      return false;
    }
    for (const NodeRef term : pattern.masks) {
      // A sum of masks could overflow a narrower type.
      const bool suits = term->dtype == dtype || (pattern.masks.size() == 1 && source_in(dtype, term));
      if (term->dtype != DType::Bool && !suits) return false;
    }
    const auto is_head_size = [](const Expr& size) {
      return size.is_constant() && size.constant() > 0 && size.constant() <= kMostHeadSize;
    };
    return (is_half(dtype) || dtype == DType::F32) && scores->shape == product.input(0)->shape &&
           scores->shape[2] != 0 && is_head_size(scores.input(0)->shape[2]) && is_head_size(product->shape[2]);
  }

  std::vector<int> uses_;
};

// Any split of the matmuls' batch into batches and heads is right. The model's own lets q, k and v be read in place.
Expr count_heads(const Pattern& pattern) {
  const NodeRef q = pattern.scores.input(0);
  std::vector<Expr> guesses = divisors_of_axis(q.index(), 0);
  if (pattern.shape.size() > 3) guesses.insert(guesses.begin(), pattern.shape[pattern.shape.size() - 3]);
  if (!q.is_reshape()) guesses.push_back(q->shape[0]);
  for (const Expr& heads : guesses) {
    if (heads.is_constant() && exact_div(q->shape[0], heads)) return heads;
  }
  return 1;
}

// The mask's reduction along the keys, made once for each of its distinct rows.
Value reduce_keys(Op op, Value mask) {
  const IndexMap index = NodeRef(mask).index();
  Shape distinct = mask.shape();
  for (int axis = 0; axis < 3; ++axis) {
    if (distinct[axis].range().min > 0 && !depends_on_axis(index, axis)) distinct[axis] = 1;
  }
  return reduce(op, view(mask, distinct, axes_of(distinct)), {3});
}

// From 2^15 up, an F16 is a multiple of 32, so a mask that low rounds a score away or to 32. Attention adds in F32,
// which has that spacing from 2^28 up: the mask is moved there.
Value rounding_as_halves(Value mask) {
  const Value wide = cast(mask, DType::F32);
  const Value moved = select(apply(Op::Equal, {mask, fill_like(mask, -kInfinity)}), fill_like(wide, -kInfinity),
                             wide + fill_like(wide, 0x1p16 - 0x1p29));
  return select(apply(Op::LessEqual, {mask, fill_like(mask, -0x1p15)}), moved, wide);
}

// Attention gives zeros for a row that is all hidden. A softmax gives NaN if its scores are -inf, and equal weights if
// they are all one finite number. A query of NaNs, or of zeros, that sees every key gives the same.
void keep_hidden_rows(const Pattern& pattern, Value& q, Value& mask) {
  const Value best = reduce_keys(Op::Max, mask);
  if (mask.dtype() == DType::Bool) {
    if (pattern.is_safe && std::isinf(pattern.hidden_score)) return;
    const Value hidden = apply(Op::Not, {best});
    q = select(permute(hidden, {0, 2, 1, 3}), fill_like(q, std::isinf(pattern.hidden_score) ? kNaN : 0), q);
    mask = apply(Op::Or, {mask, hidden});
    return;
  }
  if (!pattern.is_safe)
    mask = select(apply(Op::Equal, {best, fill_like(best, -kInfinity)}), fill_like(mask, kNaN), mask);
  if (pattern.masks[0]->dtype == DType::F16) mask = rounding_as_halves(mask);
}

Value build_attention(Rewriter& rewriter, const Pattern& pattern, NodeRef product) {
  const Expr heads = count_heads(pattern), batches = *exact_div(product->shape[0], heads);
  const auto split = [&](NodeRef old) {
    const NodeRef source = old->dtype == DType::Bool ? old.source() : *source_in(product->dtype, old);
    const Value x = view(rewriter[source], old->shape, old.index());
    return reshape(x, {batches, heads, x.size(-2), x.size(-1)});
  };
  Value q = permute(split(pattern.scores.input(0)), {0, 2, 1, 3});
  if (pattern.temperature) q = q * permute(slice(split(*pattern.temperature), 3, 0, 1), {0, 2, 1, 3});
  const Value k = permute(split(pattern.scores.input(1)), {0, 2, 1, 3});
  const Value v = permute(split(product.input(1)), {0, 3, 1, 2});
  Value mask;
  for (const NodeRef term : pattern.masks) mask = mask ? split(term) + mask : split(term);
  if (mask) {
    if (pattern.true_hides) mask = apply(Op::Not, {mask});
    if (classify_mask(mask) == MaskKind::Unknown) keep_hidden_rows(pattern, q, mask);
  }
  return reshape(permute(attention(q, k, v, mask, {pattern.scale}), {0, 2, 1, 3}), product->shape);
}

}  // namespace

Graph recognise_attention(const Graph& graph) {
  const Matcher matcher(graph);
  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeRef old) {
    const std::optional<Pattern> pattern = old.is(Prim::MatMul) ? matcher.match(old) : std::nullopt;
    return pattern ? build_attention(rewriter, *pattern, old) : Value{};
  });
}

}  // namespace cupola
