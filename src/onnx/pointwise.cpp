// Pointwise primitives, and the operators that end in one.
#include <algorithm>
#include <cctype>

#include "onnx/translator.hpp"

namespace cupola::onnx {
namespace {

// Most have the name that we give them, with a capital.
std::string operator_for(Op op) {
  if (op == Op::Select) return "Where";
  std::string name(info(op).name);
  name[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(name[0])));
  return name;
}

Wire apply_op(Writer& writer, Op op, const std::vector<Wire>& x) {
  switch (op) {
    case Op::Rsqrt: return writer.apply("Reciprocal", {writer.apply("Sqrt", x)});
    case Op::Rem: return writer.apply("Mod", x, {{"fmod", int64_t{1}}});
    case Op::Equal: return writer.compare("Equal", x[0], x[1]);
    case Op::NotEqual: return writer.apply("Not", {writer.compare("Equal", x[0], x[1])});
    case Op::Less: return writer.compare("Less", x[0], x[1]);
    case Op::LessEqual: return writer.compare("LessOrEqual", x[0], x[1]);
    default: return writer.apply(operator_for(op), x);
  }
}

}  // namespace

Translator::Held Translator::pointwise(NodeRef node) {
  if (const std::optional<NodeRef> sum = match_mean(node)) {
    const Held mean = reduce(*sum, true);
    return {mean.base, compose(mean.index, node.input(0).index())};
  }
  if (const std::optional<Softmax> softmax = match_softmax(node)) {
    const Order order = best_order({softmax->x.id()});
    const Wire x = whole(softmax->x, order);
    const Attributes along = {{"axis", int64_t{place_of(softmax->axis, order)}}};
    return hold(node, writer_.apply(softmax->is_logarithm ? "LogSoftmax" : "Softmax", {x}, along), order);
  }
  if (const std::optional<Padding> padding = node->dtype != DType::Bool ? match_padding(node) : std::nullopt) {
    return pad(node, *padding);
  }
  if (const std::optional<Norm> norm = match_norm(node)) return normalise(node, *norm);
  if (const std::optional<Held> found = product_with_bias(node)) return *found;
  if (const std::optional<Held> found = activation(node)) return *found;
  const Order order = best_order(node->inputs);
  return hold(node, apply_op(writer_, node->as<Op>(), operands(node, 0, order)), order);
}

std::optional<Translator::Held> Translator::activation(NodeRef node) {
  if (!is_float(node->dtype) || node->inputs.size() < 2) return std::nullopt;
  const auto on = [&](NodeRef x, const char* type, std::vector<Wire> more = {}, Attributes attributes = {}) {
    const Order order = best_order({x.id()});
    more.insert(more.begin(), compact(x, order));
    return hold(node, writer_.apply(type, more, std::move(attributes)), order);
  };
  const auto is_fill = [](NodeRef x) { return x.is(Prim::Fill); };
  const NodeRef first = node.input(0), second = node.input(1);
  if (node.is(Op::Max) && second.fill_value() == 0.0) return on(first, "Relu");
  if (node.is(Op::Min) && is_fill(second) && first.is(Op::Max) && is_fill(first.input(1)) &&
      first.input(1).fill_value() <= second.fill_value()) {
    return on(first.input(0), "Clip", {held_[first->inputs[1]].base, held_[second.id()].base});
  }
  if (node.is(Op::Select) && first.is(Op::Less) && first.input(0).fill_value() == 0.0 &&
      first.input(1).id() == second.id()) {
    const std::optional<Scaled> negative = as_scaled(node.input(2));
    if (negative && negative->value.id() == second.id()) {
      return on(second, "LeakyRelu", {}, {{"alpha", static_cast<float>(negative->factor)}});
    }
  }
  return std::nullopt;
}

Translator::Held Translator::normalise(NodeRef node, const Norm& norm) {
  const Shape& shape = node->shape;
  const Shape row(shape.begin() + norm.first, shape.end());
  const auto filled = [&](const Shape& sizes, double value) {
    return writer_.list(node->dtype, std::vector<Scalar>(element_count(sizes).constant(), value), evaluate(sizes, {}));
  };
  // A group or instance norm, whose scale and shift are by channel and follow it.
  if (!norm.scale && !norm.shift && (row.size() > 1 || !is_fixed(row))) {
    Shape groups(shape.begin(), shape.begin() + norm.first);
    const Expr channels = groups.empty() || !groups.back().is_constant() ? 1 : groups.back();
    const Wire x =
        writer_.reshape(whole(norm.x), {*exact_div(element_count(groups), channels), channels, element_count(row)});
    return hold_reshaped(node, writer_.add("InstanceNormalization", {x, filled({channels}, 1), filled({channels}, 0)},
                                           x.dtype, x.shape, {{"epsilon", norm.epsilon}}));
  }
  IndexMap first_row = axes_of(row);
  first_row.insert(first_row.begin(), norm.first, 0);
  const Wire scale = norm.scale ? whole_view(*norm.scale, row, first_row) : filled(row, 1);
  const Wire shift = norm.shift ? whole_view(*norm.shift, row, first_row) : filled(row, 0);
  return hold(node, writer_.add("LayerNormalization", {whole(norm.x), scale, shift}, node->dtype, shape,
                                {{"axis", int64_t{norm.first}}, {"epsilon", norm.epsilon}}));
}

Translator::Held Translator::pad(NodeRef node, const Padding& padding) {
  IndexMap index = axes_of(padding.inside);
  Shape amounts = padding.before;
  for (int axis = 0; axis < node->rank(); ++axis) {
    index[axis] = index[axis] + padding.before[axis];
    amounts.push_back(node->shape[axis] - padding.before[axis] - padding.inside[axis]);
  }
  const Wire inside = whole_view(node.input(1), padding.inside, index);
  return hold(node, writer_.add("Pad", {inside, writer_.sizes(amounts), held_[node->inputs[2]].base}, inside.dtype,
                                node->shape));
}

}  // namespace cupola::onnx
