// Matrix products, convolutions, pooling and attention, in the forms that TensorRT fuses.
#include <algorithm>
#include <cmath>
#include <limits>

#include "onnx/translator.hpp"
#include "onnx/views.hpp"
#include "passes/linear.hpp"
#include "passes/narrow_weights.hpp"

namespace cupola::onnx {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

Order channels_first(int rank) {
  Order order = in_order(rank);
  std::rotate(order.begin() + 1, order.end() - 1, order.end());
  return order;
}

std::vector<int64_t> joined(std::vector<int64_t> a, const std::vector<int64_t>& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

// It has the type of the values that it scales, and must not round to zero there.
Scalar scale_in(DType dtype, double scale) { return dtype == DType::F16 ? std::max(scale, 0x1p-24) : scale; }

// A table of biases does not.
bool may_hide_keys(NodeRef mask) {
  const ConstantAttr* table = mask.source().constant();
  if (table == nullptr || mask->dtype == DType::Bool) return true;
  return !std::isfinite(largest_magnitude(table->tensor));
}

// Gives every column a positive scale. False where a weight has no negative.
bool make_scales_positive(const Tensor& values, const Tensor& scales) {
  const int64_t depth = values.count() / scales.count();
  for (int64_t column = 0; column < scales.count(); ++column) {
    if (as_double(scales.at(column)) > 0) continue;
    scales.set(column, -as_double(scales.at(column)));
    for (int64_t i = column * depth; i < (column + 1) * depth; ++i) {
      if (as_int(values.at(i)) == -128) return false;
      values.set(i, -as_int(values.at(i)));
    }
  }
  return true;
}

// The narrow values and the scale of each column. Empty where the weights stay float.
std::vector<Tensor> narrowed(NodeRef product, const Evaluator& evaluator) {
  const std::optional<QuantiseAttr> mark = narrow_mark(product);
  if (!mark) return {};
  Graph graph;
  Builder builder(graph);
  const Value weight = builder.constant(product.input(1).constant()->tensor);
  const std::optional<NarrowWeights> narrow =
      mark->from_model ? exact_int8_weights(weight) : narrow_weights(weight, mark->weights, product->dtype);
  if (!narrow) return {};
  builder.output("values", narrow->values);
  builder.output("scales", narrow->scales);
  const std::vector<Tensor> results = evaluator(graph);
  return make_scales_positive(results[0], results[1]) ? results : std::vector<Tensor>();
}

}  // namespace

Translator::Held Translator::quantise(NodeRef node) {
  const auto& attr = node->as<QuantiseAttr>();
  if (!attr.values) return held_[node->inputs[0]];
  const Order order = best_order(node->inputs);
  const Wire x = compact(node.input(0), order), scale = writer_.scalar(x.dtype, scale_in(x.dtype, attr.scale));
  const Wire zero = writer_.scalar(*attr.values, int64_t{0});
  const Wire steps = writer_.add("QuantizeLinear", {x, scale, zero}, *attr.values, x.shape);
  return hold(node, writer_.add("DequantizeLinear", {steps, scale, zero}, x.dtype, x.shape), order);
}

Wire Translator::weights(NodeRef product, const Shape& shape, const IndexMap& index, int column_axis) {
  const auto [entry, is_new] = narrow_.try_emplace(product.id());
  if (is_new) entry->second = narrowed(product, evaluator_);
  if (entry->second.empty()) return whole_view(product.input(1), shape, index);
  const Tensor &values = entry->second[0], &scales = entry->second[1];
  std::vector<Scalar> steps;
  for (int64_t i = 0; i < scales.count(); ++i) steps.push_back(scale_in(product->dtype, as_double(scales.at(i))));
  const Wire stored = writer_.folded_view(writer_.constant(values, product.input(1).constant()->name), shape, index);
  const Wire zeros = writer_.list(values.dtype, std::vector<Scalar>(steps.size()), scales.shape);
  return writer_.add("DequantizeLinear", {stored, writer_.list(product->dtype, steps, scales.shape), zeros},
                     product->dtype, shape, {{"axis", int64_t{column_axis}}});
}

std::optional<Translator::Held> Translator::product_with_bias(NodeRef sum) {
  if (!sum.is(Op::Add)) return std::nullopt;
  const NodeRef product = sum.input(0), bias = sum.input(1);
  if (!product.is(Prim::Conv) && !product.is(Prim::MatMul)) return std::nullopt;
  if (users_[product.id()].size() != 1 || !bias.source().constant()) return std::nullopt;
  for (int axis = 0; axis + 1 < sum->rank(); ++axis) {
    if (depends_on_axis(bias.index(), axis)) return std::nullopt;
  }
  IndexMap by_column(sum->shape.size());
  by_column.back() = Expr::axis(0, sum->shape.back());
  const Wire vector = whole_view(bias, {sum->shape.back()}, by_column);
  return product.is(Prim::Conv) ? conv(product, vector) : matmul(product, vector);
}

// The axes that a linear layer's rows had in the model, which spares a reshape on each side.
Shape Translator::rows_of(NodeRef product) const {
  const auto leading = [](const Shape& shape) { return Shape(shape.begin(), shape.end() - 1); };
  NodeId last = product.id();
  for (int step = 0; step < 2 && users_[last].size() == 1 && users_[last][0] != kNoNode; ++step) {
    const NodeRef user(graph_, last = users_[last][0]);
    if (user.is(Prim::View) && user.is_reshape() && user->rank() > 1 && user->shape.back() == product->shape[2]) {
      return leading(user->shape);
    }
    if (!user.is(Op::Add)) break;
  }
  const Shape& given = held_[product->inputs[0]].base.shape;
  const bool is_rows = given.size() > 1 && product.input(0).is_reshape() && given == product.input(0).source()->shape &&
                       given.back() == product.input(0)->shape[2];
  return is_rows ? leading(given) : Shape{product->shape[1]};
}

Translator::Held Translator::matmul(NodeRef node, const Wire& bias) {
  const NodeRef a = node.input(0), b = node.input(1);
  const Expr depth = a->shape[2], columns = node->shape[2];
  const auto with_bias = [&](const Wire& x) { return bias ? writer_.apply("Add", {x, bias}) : x; };
  if (depth == 0) return hold(node, with_bias(writer_.reshape(writer_.scalar(node->dtype, 0.0), {1, 1, 1})));
  if (node->shape[0] != 1) {
    return hold(node, with_bias(writer_.add("MatMul", {whole(a), whole(b, {0, 2, 1})}, node->dtype, node->shape)));
  }
  Shape given = rows_of(node), result = given;
  const Expr row = dot(axes_of(given), dense_strides(given));
  given.push_back(depth);
  result.push_back(columns);
  const Wire rows = whole_view(a, given, {0, row, axes_of(given).back()});
  if (rows.rank() == 2 && b.constant() != nullptr) {
    std::vector inputs = {rows, weights(node, {columns, depth}, {0, Expr::axis(0, columns), Expr::axis(1, depth)}, 0)};
    if (bias) inputs.push_back(bias);
    return hold_reshaped(node, writer_.add("Gemm", inputs, node->dtype, result, {{"transB", int64_t{1}}}));
  }
  const Wire matrix = weights(node, {depth, columns}, {0, Expr::axis(1, columns), Expr::axis(0, depth)}, 1);
  return hold_reshaped(node, with_bias(writer_.add("MatMul", {rows, matrix}, node->dtype, result)));
}

Translator::Held Translator::conv(NodeRef node, const Wire& bias) {
  const auto& attr = node->as<ConvAttr>();
  const Order order = channels_first(node->rank());
  const Shape filter = permuted(node.input(1)->shape, order);
  IndexMap index = axes_of(filter);
  std::rotate(index.begin() + 1, index.begin() + 2, index.end());
  std::vector inputs = {whole(node.input(0), order), weights(node, filter, index, 0)};
  if (bias) inputs.push_back(bias);
  const Attributes attributes = {{"kernel_shape", evaluate(std::span(filter).subspan(2), {})},
                                 {"strides", attr.stride},
                                 {"dilations", attr.dilation},
                                 {"pads", joined(attr.pad_before, attr.pad_after)},
                                 {"group", attr.groups}};
  return hold(node, writer_.add("Conv", inputs, node->dtype, permuted(node->shape, order), attributes), order);
}

Translator::Held Translator::pool(NodeRef reduce, const Pooling& pooling, bool is_mean) {
  const bool sums = reduce->as<ReduceAttr>().op == Op::Add;
  Attributes attributes = {
      {"kernel_shape", pooling.kernel}, {"strides", pooling.strides}, {"pads", joined(pooling.before, pooling.after)}};
  if (sums) attributes["count_include_pad"] = int64_t{1};
  const Wire image = writer_.cast(whole_view(pooling.source, pooling.image, pooling.index), reduce->dtype);
  Wire result = writer_.add(sums ? "AveragePool" : "MaxPool", {image}, reduce->dtype, pooling.result, attributes);
  if (sums && !is_mean) {
    const Expr taps = element_count(Shape(pooling.kernel.begin(), pooling.kernel.end()));
    result = writer_.apply("Mul", {result, writer_.scalar(result.dtype, taps.constant())});
  }
  return hold_reshaped(reduce, result);
}

Translator::Held Translator::attention(NodeRef node) {
  const auto [scale, causal] = node->as<AttentionAttr>();
  const DType dtype = node->dtype;
  const Order by_head = {0, 2, 1, 3};
  const Expr heads = node->shape[2];
  const auto for_each_head = [&](NodeRef x, const Order& order) {
    Shape shape = x->shape;
    shape[2] = heads;
    shape = permuted(shape, order);
    IndexMap index;
    for (int axis = 0; axis < 4; ++axis) index.push_back(axes_of(shape)[place_of(axis, order)]);
    index[2] = floor_div(index[2], floor_div(heads, x->shape[2]));
    return whole_view(x, shape, index);
  };
  // Scaling first keeps the scores of halves finite.
  Wire queries = whole(node.input(0), by_head);
  if (scale != 1) queries = writer_.apply("Mul", {queries, writer_.scalar(dtype, scale)});
  const Shape pairs = {node->shape[0], heads, node->shape[1], node.input(1)->shape[1]};
  Wire scores = writer_.add("MatMul", {queries, for_each_head(node.input(1), {0, 2, 3, 1})}, dtype, pairs);

  const Wire given = node->inputs.size() > 3 ? compact(node.input(3), in_order(4)) : Wire();
  const bool is_additive = given && given.dtype != DType::Bool;
  // The lowest half, as a mask, would overflow when a score is added to it.
  const DType wide = is_additive ? DType::F32 : dtype;
  const Wire hidden = writer_.scalar(wide, kHidden), shown = writer_.scalar(wide, 0.0);
  Wire mask;
  if (given) mask = is_additive ? writer_.cast(given, wide) : writer_.apply("Where", {given, shown, hidden});
  if (causal) {
    const IndexMap at = axes_of(pairs);
    const Wire seen = writer_.compare("LessOrEqual", writer_.positions(at[3], pairs), writer_.positions(at[2], pairs));
    mask = writer_.apply("Where", {seen, mask ? mask : shown, hidden});
  }
  if (mask) scores = writer_.apply("Add", {writer_.cast(scores, wide), mask});
  const Wire weights = writer_.cast(writer_.apply("Softmax", {scores}, {{"axis", int64_t{3}}}), dtype);
  Wire result =
      writer_.add("MatMul", {weights, for_each_head(node.input(2), by_head)}, dtype, permuted(node->shape, by_head));
  // Softmax gives NaN for a row that sees no key. Mending that afterwards leaves the pattern that TensorRT fuses.
  if (given && (causal || may_hide_keys(node.input(3)))) {
    const Wire is_blind = writer_.compare("Equal", writer_.reduce("ReduceMax", mask, {3}), hidden);
    result = writer_.apply("Where", {is_blind, writer_.scalar(dtype, 0.0), result});
  }
  return hold(node, result, by_head);
}

}  // namespace cupola::onnx
