#include "passes/narrow_products.hpp"

#include <algorithm>
#include <map>

#include "ir/error.hpp"
#include "passes/linear.hpp"
#include "passes/narrow_weights.hpp"
#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// As a literal it would give each layer a kernel of its own; and only a constant with a name stays one.
Value number(Builder& builder, double value) {
  const Tensor tensor = Tensor::allocate(DType::F32, {});
  tensor.set(0, value);
  return builder.constant(tensor, "scale");
}

Value seen_as(NodeRef old, Value source) { return view(source, old->shape, old.index()); }

bool have_one_grid(const QuantiseAttr& a, const QuantiseAttr& b) {
  return a.values == b.values && a.scale == b.scale && a.zero_point == b.zero_point;
}

// Work between a narrow product and the next rounding is done in F32, so that no kernel converts to halves and back.
// Each node keeps its own type too, for the readers that need that.
class Narrower {
 public:
  Narrower(const Graph& graph, const Target& target)
      : target_(target),
        uses_(graph.use_counts()),
        leads_(leading_to_quantise(graph, uses_)),
        wide_(graph.nodes.size()),
        bytes_(graph.nodes.size()) {}

  Value rewrite(Rewriter& rewriter, NodeRef old) {
    Value& wide = wide_[old.id()];
    if (old.is(Prim::View)) {
      if (const Value source = unrounded(old.input(0))) wide = seen_as(old, source);
      return {};
    }
    if (old.is(Prim::Cast)) {
      if (leads_[old.id()] && is_half(old->dtype) && old.input(0)->dtype == DType::F32) wide = rewriter[old.input(0)];
      return {};
    }
    if (old.is(Prim::Quantise)) {
      if (!old->as<QuantiseAttr>().values) return rewriter[old.input(0)];
      wide = round_trip(rewriter, old);
    } else if (old.is(Prim::Pointwise)) {
      wide = pointwise(rewriter, old);
    } else if (has_constant_weight(old)) {
      wide = product(rewriter, old);
    }
    return wide ? cast(wide, old->dtype) : Value{};
  }

 private:
  // A value that has several readers is stored, and so is better rounded.
  Value unrounded(NodeRef old) const {
    return uses_[old.id()] == 1 || old.is(Prim::Quantise) ? wide_[old.id()] : Value{};
  }

  Value widened(Rewriter& rewriter, NodeRef old) const {
    if (const Value wide = unrounded(old)) return wide;
    return old->dtype == DType::Bool ? rewriter[old] : cast(rewriter[old], DType::F32);
  }

  Value pointwise(Rewriter& rewriter, NodeRef old) {
    const auto offset = offsets_.find(old->inputs[0]);
    if (offset != offsets_.end() && old.is(Op::Add) && unrounded(old.input(0)) && old.input(1).source().constant()) {
      return offset->second.first + (offset->second.second + widened(rewriter, old.input(1)));
    }
    if (!is_half(old->dtype)) return {};
    bool widens = leads_[old.id()];
    for (int i = 0; i < std::ssize(old->inputs); ++i) widens = widens || unrounded(old.input(i));
    if (!widens) return {};
    std::vector<Value> operands;
    for (int i = 0; i < std::ssize(old->inputs); ++i) operands.push_back(widened(rewriter, old.input(i)));
    return apply(old->as<Op>(), operands);
  }

  Value round_trip(Rewriter& rewriter, NodeRef old) {
    const auto& attr = old->as<QuantiseAttr>();
    Value steps = cast(bytes_[old.id()] = round(rewriter, old.input(0), attr), DType::F32);
    if (attr.zero_point != 0) steps = steps - number(rewriter.builder(), attr.zero_point);
    return steps * number(rewriter.builder(), attr.scale);
  }

  Value round(Rewriter& rewriter, NodeRef x, const QuantiseAttr& attr) {
    Builder& builder = rewriter.builder();
    const NodeRef source = x.source();
    if (source.is(Prim::Reduce) && source->as<ReduceAttr>().op == Op::Max) {
      const NodeRef windows = source.input(0), pooled = windows.source();
      if (pooled.is(Prim::Quantise) && have_one_grid(pooled->as<QuantiseAttr>(), attr)) {
        const Value steps = cast(seen_as(windows, bytes_[pooled.id()]), DType::F32);
        return seen_as(x, saturate(reduce(Op::Max, steps, source->as<ReduceAttr>().axes), *attr.values));
      }
    }
    if (x.is(Prim::View) && leads_[source.id()] && element_count(x->shape) == element_count(source->shape)) {
      return seen_as(x, round(rewriter, source, attr));
    }
    const Value factor = number(builder, 1 / attr.scale);
    if (x.is(Prim::Attention) && leads_[x.id()] && target_.saturates_attention && attr.zero_point == 0) {
      std::vector<Value> operands;
      for (int i = 0; i < std::ssize(x->inputs); ++i) operands.push_back(rewriter[x.input(i)]);
      operands.push_back(reshape(factor, {1}));
      return builder.add(Prim::Attention, *attr.values, x->shape, operands, x->attr);
    }
    Value steps = widened(rewriter, x) * factor;
    if (attr.zero_point != 0) {
      steps = (attr.from_model ? apply(Op::Round, {steps}) : steps) + number(builder, attr.zero_point);
    }
    return saturate(steps, *attr.values);
  }

  void require_support(const QuantiseAttr& mark, NodeRef product) const {
    if (!mark.values || (mark.weights == WeightFormat::Fp8 ? target_.multiplies_fp8 : target_.multiplies_int8)) return;
    fail(ErrorKind::Unavailable, "'{}' is in {}, which this device cannot multiply", product->module,
         name_of(mark.weights));
  }

  Value product(Rewriter& rewriter, NodeRef old) {
    if (old.is(Prim::MatMul) && old.input(0).is(Prim::Concat)) return joined_product(rewriter, old);
    const std::optional<QuantiseAttr> mark = narrow_mark(old);
    if (!mark) return {};
    require_support(*mark, old);
    Builder& builder = rewriter.builder();
    const Value weight = rewriter[old.input(1)];
    const std::optional<NarrowWeights> narrow =
        mark->from_model ? exact_int8_weights(weight) : narrow_weights(weight, mark->weights, old->dtype);
    if (!narrow) return {};

    const NodeRef left = old.input(0);
    std::vector operands{mark->values ? seen_as(left, bytes_[left.source().id()]) : rewriter[left], narrow->values};
    Attr attr = old->attr;
    if (mark->weights == WeightFormat::Int4) operands.push_back(narrow->scales);
    if (mark->zero_point != 0 && old.is(Prim::Conv)) pad_with(operands[0], std::get<ConvAttr>(attr), mark->zero_point);
    const Value sums = builder.add(old->prim, DType::F32, old->shape, operands, attr);
    if (mark->weights == WeightFormat::Int4) return sums;

    const Value scales = narrow->scales * number(builder, mark->values ? mark->scale : 1);
    if (mark->zero_point == 0) return sums * scales;
    const Expr columns = old->shape.back();
    const Value rows = reshape(narrow->values, {columns, floor_div(element_count(weight.shape()), columns)});
    const Value totals = reshape(reduce(Op::Add, cast(rows, DType::F32), {1}), {columns});
    const Value scaled = sums * scales, offset = totals * scales * number(builder, -mark->zero_point);
    offsets_.emplace(old.id(), std::pair(scaled, offset));
    return scaled + offset;
  }

  // What stands for zero must fill the padding, where a Conv would put the integer 0.
  static void pad_with(Value& x, ConvAttr& attr, int64_t zero_point) {
    const Shape before = {0, attr.pad_before[0], attr.pad_before[1], 0};
    const Shape after = {0, attr.pad_after[0], attr.pad_after[1], 0};
    x = pad(x, before, after, zero_point);
    attr.pad_before = attr.pad_after = {0, 0};
  }

  // Inputs side by side, as join_products leaves them, have a scale each. The weights take those up.
  Value joined_product(Rewriter& rewriter, NodeRef old) {
    const NodeRef joined = old.input(0);
    const auto* first = std::get_if<QuantiseAttr>(&joined.input(0).source()->attr);
    if (first == nullptr || joined->as<AxisAttr>().axis != 2 || !suits_format(old, first->weights)) return {};
    Builder& builder = rewriter.builder();
    std::vector<Value> parts, scales;
    for (int i = 0; i < std::ssize(joined->inputs); ++i) {
      const NodeRef part = joined.input(i);
      const auto* mark = std::get_if<QuantiseAttr>(&part.source()->attr);
      if (mark == nullptr || !can_join(*first, *mark)) return {};
      parts.push_back(seen_as(part, bytes_[part.source().id()]));
      scales.push_back(broadcast_to(number(builder, mark->scale), {part->shape[2]}));
    }
    require_support(*first, old);
    const Value weight = cast(rewriter[old.input(1)], DType::F32) * concat(scales, 0);
    const NarrowWeights narrow = narrow_weights(weight, first->weights, old->dtype);
    return builder.add(Prim::MatMul, DType::F32, old->shape, std::vector{concat(parts, 2), narrow.values}) *
           narrow.scales;
  }

  const Target& target_;
  std::vector<int> uses_;
  std::vector<bool> leads_;
  // By old node: its value in F32, where that needs no conversion; and for a Quantise, its 8-bit values.
  std::vector<Value> wide_, bytes_;
  // For a product with a zero point: its scaled sums, and the constant that is added to them, which a bias can join.
  std::map<NodeId, std::pair<Value, Value>> offsets_;
};

}  // namespace

std::vector<bool> leading_to_quantise(const Graph& graph, const std::vector<int>& uses) {
  std::vector<bool> leads(graph.nodes.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    const bool rounds = node.prim == Prim::Quantise && node.as<QuantiseAttr>().values;
    if (!rounds && !(leads[id] && (node.prim == Prim::View || node.prim == Prim::Pointwise))) continue;
    for (const NodeId input : node.inputs) leads[input] = uses[input] == 1;
  }
  return leads;
}

Graph narrow_products(const Graph& graph, const Target& target) {
  Narrower narrower(graph, target);
  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeRef old) { return narrower.rewrite(rewriter, old); });
}

}  // namespace cupola
