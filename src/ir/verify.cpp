// Checks graphs against the rules in graph.hpp. Engine files pass through here too, so it assumes nothing.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "ir/error.hpp"
#include "ir/graph.hpp"
#include "ir/plugin.hpp"

namespace cupola {
namespace {

bool accepts(OpDomain domain, DType dtype) {
  switch (domain) {
    case OpDomain::Number: return dtype != DType::Bool;
    case OpDomain::Float: return is_float(dtype);
    case OpDomain::Integer: return is_integer(dtype);
    case OpDomain::Bits: return !is_float(dtype);
    default: return true;
  }
}

class NodeVerifier {
 public:
  NodeVerifier(const Graph& graph, const Node& node) : graph_(graph), node_(node) {}

  void run() const {
    for (const NodeId input : node_.inputs) require(input >= 0 && input < graph_.size(), "an operand does not exist");
    for (const Expr& size : node_.shape) {
      require(size.range().max >= 0, "a size is negative");
      variables(size, {}, 0);
    }
    switch (node_.prim) {
      case Prim::Input: return operands(0, 0);
      case Prim::Constant: return constant();
      case Prim::Fill: attr<Scalar>(); return operands(0, 0);
      case Prim::Index: return index();
      case Prim::Pointwise: return pointwise();
      case Prim::Cast: operands(1, 1); return shape_is(in(0).shape);
      case Prim::Quantise: return quantise();
      case Prim::Saturate: return saturate();
      case Prim::View: operands(1, 1); return indexed(attr<IndexMap>(), node_.shape, 1);
      case Prim::Gather: operands(1, kMany); return indexed(attr<IndexMap>(), node_.shape, 1);
      case Prim::Scatter: return scatter();
      case Prim::Concat: return concat();
      case Prim::Reduce: return reduce();
      case Prim::Scan: return scan();
      case Prim::Sort: return sort();
      case Prim::MatMul: return matmul();
      case Prim::Conv: return conv();
      case Prim::Attention: return attention();
      case Prim::Loop: return loop();
      case Prim::Plugin: return plugin();
      case Prim::Moments: return moments();
      case Prim::NormMatMul: matmul(); return normalises();
    }
    require(false, "it is no known primitive");
  }

 private:
  static constexpr size_t kMany = SIZE_MAX;

  void require(bool holds, std::string_view fault) const {
    if (holds) return;
    std::string operands;
    for (const NodeId id : node_.inputs) {
      if (id < 0 || id >= graph_.size()) continue;
      operands += fmt::format(" {}{}", name_of(graph_[id].dtype), to_string(std::span(graph_[id].shape)));
    }
    fail(ErrorKind::Internal, "invalid {} of{} to {}{}: {}", name_of(node_.prim), operands, name_of(node_.dtype),
         to_string(std::span(node_.shape)), fault);
  }

  template <class T>
  const T& attr() const {
    require(std::holds_alternative<T>(node_.attr), "it has the wrong kind of attribute");
    return node_.as<T>();
  }

  const Node& in(size_t i) const { return graph_[node_.inputs[i]]; }
  void operands(size_t least, size_t most) const {
    require(node_.inputs.size() >= least && node_.inputs.size() <= most, "it has the wrong number of operands");
  }
  void shape_is(const Shape& shape) const {
    require(node_.shape == shape, "its shape does not follow from its operands");
  }
  void axis(int axis) const { require(axis >= 0 && axis < node_.rank(), "an axis is out of range"); }
  void same_type(size_t count) const {
    for (size_t i = 0; i < count; ++i) require(in(i).dtype == node_.dtype, "its types differ");
  }
  void combines(Op op) const {
    require(op == Op::Add || op == Op::Mul || op == Op::Min || op == Op::Max, "it cannot combine with this operation");
    require(accepts(info(op).domain, node_.dtype), "its operation does not take this type");
  }

  void variables(const Expr& expr, const Shape& domain, size_t values) const {
    for_each_atom(expr, [&](const Atom& atom) {
      const auto id = static_cast<size_t>(atom.id);
      if (atom.kind == Atom::Kind::Symbol) require(id < graph_.symbols.size(), "it uses an unknown symbol");
      if (atom.kind == Atom::Kind::Value) require(id < values, "it uses an index operand that it lacks");
      if (atom.kind != Atom::Kind::Axis) return;
      require(id < domain.size() && atom.a == domain[id], "an index uses an axis that is not one of its own");
    });
  }

  void constant() const {
    operands(0, 0);
    const Tensor& tensor = attr<ConstantAttr>().tensor;
    require(tensor.dtype == node_.dtype && (tensor.data || tensor.count() == 0), "its tensor does not match");
    shape_is(Shape(tensor.shape.begin(), tensor.shape.end()));
  }

  void index() const {
    operands(0, 0);
    require(node_.dtype == DType::I64, "it must be int64");
    variables(attr<Expr>(), node_.shape, 0);
  }

  void pointwise() const {
    const Op op = attr<Op>();
    const auto arity = static_cast<size_t>(info(op).arity);
    operands(arity, arity);
    const DType dtype = in(arity - 1).dtype;
    require(accepts(info(op).domain, dtype), fmt::format("{} does not take this type", info(op).name));
    require(node_.dtype == (is_comparison(op) ? DType::Bool : dtype), "its result has the wrong type");
    for (size_t i = 0; i < arity; ++i) {
      shape_is(in(i).shape);
      require(in(i).dtype == (op == Op::Select && i == 0 ? DType::Bool : dtype), "its types differ");
    }
  }

  void quantise() const {
    operands(1, 1);
    same_type(1);
    shape_is(in(0).shape);
    const auto& [values, scale, zero_point, weights, from_model] = attr<QuantiseAttr>();
    require(is_half(node_.dtype) || node_.dtype == DType::F32, "it does not take this type");
    require(scale > 0 && std::isnormal(scale) && std::isnormal(1 / scale), "its scale is out of range");
    require(!values || is_quantised(*values), "its values must have 8 bits");
    const bool integers = values && is_integer(*values);
    require(zero_point == (integers ? as_int(round_to(*values, int64_t{zero_point})) : 0),
            "its zero point is out of range");
    const WeightFormat fitting = !values ? WeightFormat::Int4 : integers ? WeightFormat::Int8 : WeightFormat::Fp8;
    require(weights == fitting || weights == (values ? WeightFormat::Float : WeightFormat::Int8),
            "its weights do not go with its values");
  }

  void saturate() const {
    operands(1, 1);
    shape_is(in(0).shape);
    require(in(0).dtype == DType::F32 && is_quantised(node_.dtype), "it needs float32, and gives 8 bits");
  }

  void product_types() const {
    const DType a = in(0).dtype, b = in(1).dtype;
    if (node_.dtype != DType::F32 || b == DType::F32) return same_type(2);
    const bool weights_only = node_.prim == Prim::MatMul && (is_half(a) || a == DType::F32) &&
                              b == (node_.inputs.size() == 3 ? DType::U8 : DType::I8);
    require(weights_only || (is_quantised(a) && b == (a == DType::F8E4M3 ? a : DType::I8)), "its types do not fit");
  }

  void indexed(const IndexMap& index, const Shape& domain, size_t data_operands) const {
    same_type(data_operands);
    require(index.size() == in(0).shape.size(), "it needs one index for each axis");
    for (const Expr& position : index) variables(position, domain, node_.inputs.size() - data_operands);
    for (size_t i = data_operands; i < node_.inputs.size(); ++i) {
      require(is_integer(in(i).dtype) && in(i).shape == domain, "an index operand has the wrong type or shape");
    }
  }

  void scatter() const {
    operands(2, kMany);
    shape_is(in(0).shape);
    indexed(attr<ScatterAttr>().index, in(1).shape, 2);
    if (const auto op = attr<ScatterAttr>().combine) combines(*op);
  }

  void concat() const {
    operands(1, kMany);
    const int along = attr<AxisAttr>().axis;
    axis(along);
    same_type(node_.inputs.size());
    Expr total = 0;
    for (size_t i = 0; i < node_.inputs.size(); ++i) {
      Shape shape = in(i).shape;
      require(in(i).rank() == node_.rank(), "its ranks differ");
      total = total + std::exchange(shape[along], node_.shape[along]);
      shape_is(shape);
    }
    require(total == node_.shape[along], "its parts do not add up");
  }

  void reduce() const {
    operands(1, 1);
    same_type(1);
    const auto& [op, axes] = attr<ReduceAttr>();
    combines(op);
    require(in(0).rank() == node_.rank(), "its rank must stay");
    require(std::adjacent_find(axes.begin(), axes.end(), std::greater_equal()) == axes.end(), "its axes must ascend");
    Shape shape = in(0).shape;
    for (const int reduced : axes) {
      axis(reduced);
      shape[reduced] = 1;
    }
    shape_is(shape);
  }

  void scan() const {
    operands(1, 1);
    same_type(1);
    shape_is(in(0).shape);
    axis(attr<ScanAttr>().axis);
    combines(attr<ScanAttr>().op);
  }

  void sort() const {
    operands(1, 1);
    shape_is(in(0).shape);
    axis(attr<SortAttr>().axis);
    require(node_.dtype == DType::I64, "it must be int64");
  }

  void matmul() const {
    operands(2, 3);
    product_types();
    const Shape& a = in(0).shape;
    Shape b = in(1).shape;
    if (node_.inputs.size() == 3) {
      require(b.size() == 3 && in(1).dtype == DType::U8 && in(2).dtype == in(0).dtype && is_float(in(0).dtype),
              "only four-bit weights have scales");
      b[2] = b[2] * 2;
      require(exact_div(b[2], kWeightGroup) && in(2).shape == Shape{1, b[1], floor_div(b[2], kWeightGroup)},
              "its scales do not fit its weights");
    }
    require(node_.dtype != DType::Bool, "it does not take bool");
    require(a.size() == 3 && b.size() == 3 && a[0] == b[0] && a[2] == b[2], "it needs [B, M, K] and [B, N, K]");
    shape_is({a[0], a[1], b[1]});
  }

  void normalises() const {
    attr<NormAttr>();
    require(is_half(in(0).dtype) && in(0).rank() == 3 && in(0).shape[0] == 1, "it needs one matrix of halves");
    require(in(0).shape[2].is_constant() && in(0).shape[2] != 0, "its rows need a fixed length");
  }

  void moments() const {
    operands(1, 1);
    normalises();
    require(node_.dtype == DType::F32, "it must be float32");
    shape_is({1, in(0).shape[1], 2});
  }

  void conv() const {
    operands(2, 2);
    product_types();
    const auto& conv = attr<ConvAttr>();
    const Shape &x = in(0).shape, &weight = in(1).shape;
    const size_t spatial = conv.stride.size();
    require((spatial == 2 || spatial == 3) && x.size() == spatial + 2 && weight.size() == x.size(),
            "it needs two or three spatial axes");
    const auto all_at_least = [&](const std::vector<int64_t>& values, int64_t least) {
      return values.size() == spatial && *std::min_element(values.begin(), values.end()) >= least;
    };
    require(all_at_least(conv.stride, 1) && all_at_least(conv.dilation, 1) && all_at_least(conv.pad_before, 0) &&
                all_at_least(conv.pad_after, 0),
            "a stride, dilation or padding is out of range");
    require(conv.groups >= 1 && x.back() == weight.back() * conv.groups && exact_div(weight[0], conv.groups),
            "its channels do not fit its groups");
    shape_is(conv_shape(x, weight, conv));
  }

  void attention() const {
    const size_t factors = is_quantised(node_.dtype) ? 1 : 0;
    operands(3 + factors, 4 + factors);
    const DType dtype = in(0).dtype;
    const Node& last = in(node_.inputs.size() - 1);
    require(in(1).dtype == dtype && in(2).dtype == dtype, "its types differ");
    require(factors > 0 ? last.dtype == DType::F32 && last.shape == Shape{1} : node_.dtype == dtype,
            "its result has the wrong type");
    attr<AttentionAttr>();
    const Shape &q = in(0).shape, &k = in(1).shape, &v = in(2).shape;
    require(is_half(dtype) || dtype == DType::F32, "it does not take this type");
    require(q.size() == 4 && k.size() == 4 && v.size() == 4, "its operands need four axes");
    require(k == Shape{q[0], v[1], v[2], q[3]} && v[0] == q[0] && exact_div(q[2], k[2]), "its operands do not fit");
    shape_is({q[0], q[1], q[2], v[3]});
    if (node_.inputs.size() == 3 + factors) return;
    require(in(3).shape == Shape{q[0], q[2], q[1], k[1]}, "its mask has the wrong shape");
    require(in(3).dtype == DType::Bool || in(3).dtype == dtype || in(3).dtype == DType::F32,
            "its mask has the wrong type");
  }

  void plugin() const {
    const auto& [call, use, result] = attr<PluginAttr>();
    require(call && call->plugin && static_cast<size_t>(result) < call->results.size(), "it has no such result");
    require(call->arguments.size() == call->plugin->parameters.size(), "it has the wrong number of arguments");
    operands(count_tensors(call->arguments), count_tensors(call->arguments));
    for_each_size(*call, [&](const Expr& size) { variables(size, {}, 0); });
    require(call->results[result].dtype == node_.dtype, "its types differ");
    shape_is(call->results[result].shape);
  }

  void loop() const {
    const auto& [body, sequences] = attr<LoopAttr>();
    require(body && body->updates.empty() && body->symbols.size() <= graph_.symbols.size(), "its body is not valid");
    const auto is_barred = [](const Node& node) { return node.prim == Prim::Constant || node.prim == Prim::Loop; };
    require(std::ranges::none_of(body->nodes, is_barred), "its body holds a constant or a loop");
    verify(*body);
    const size_t states = body->outputs.size();
    require(states >= 1 && sequences >= 1 && states + sequences <= body->inputs.size() && node_.rank() >= 2,
            "it needs a state and a sequence");
    operands(body->inputs.size(), body->inputs.size());
    same_type(states);
    Expr width = 0;
    for (size_t i = 0; i < node_.inputs.size(); ++i) {
      const Node& parameter = (*body)[body->inputs[i].node];
      Shape shape = parameter.shape;
      if (i >= states && i < states + sequences) shape.insert(shape.begin(), node_.shape[0] - 1);
      require(in(i).dtype == parameter.dtype && in(i).shape == shape, "an operand does not fit its body");
      if (i >= states) continue;
      const Node& next = (*body)[body->outputs[i].node];
      require(next.dtype == node_.dtype && next.shape == shape && !shape.empty(), "a state changes its type or shape");
      width = width + std::exchange(shape.back(), node_.shape.back());
      shape.insert(shape.begin(), node_.shape[0]);
      shape_is(shape);
    }
    require(width == node_.shape.back(), "its states do not add up");
  }

  const Graph& graph_;
  const Node& node_;
};

void require(bool holds, std::string_view fault) {
  if (!holds) fail(ErrorKind::Internal, "invalid graph: {}", fault);
}

void verify_count(const Graph& graph, const GraphOutput& count) {
  require(static_cast<size_t>(*count.symbol) < graph.symbols.size() &&
              std::ranges::count(graph.outputs, count.symbol, &GraphOutput::symbol) == 1,
          "a count has no symbol of its own");
  require(graph[count.node].dtype == DType::I64 && graph[count.node].shape.empty(), "a count is not one int64");
  for (NodeId id = 0; id < graph.size(); ++id) {
    const bool is_early = id <= count.node || graph[id].prim == Prim::Input;
    require(!is_early || !uses_symbol(graph[id], *count.symbol), "a size is used before it is counted");
  }
}

void verify_input(const Graph& graph, const GraphInput& input) {
  require(input.node >= 0 && input.node < graph.size() && graph[input.node].prim == Prim::Input,
          "an input has no node");
  const Node& node = graph[input.node];
  std::vector<int> axes(node.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  require(input.order.empty() || std::is_permutation(axes.begin(), axes.end(), input.order.begin(), input.order.end()),
          "an input's order is not one of its axes");
  const auto& state = input.initial_state;
  require(!state || (state->dtype == node.dtype && Shape(state->shape.begin(), state->shape.end()) == node.shape),
          "a state does not match its first value");
}

}  // namespace

void verify(const Graph& graph, const Node& node) { NodeVerifier(graph, node).run(); }

void verify(const Graph& graph) {
  std::vector<int> listed(graph.nodes.size());
  for (const GraphInput& input : graph.inputs) {
    verify_input(graph, input);
    ++listed[input.node];
  }
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId input : graph[id].inputs) require(input < id, "a node comes before its operand");
    require(graph[id].prim != Prim::Input || listed[id] == 1, "an input node is not listed once");
    verify(graph, graph[id]);
  }
  for (const GraphOutput& output : graph.outputs) {
    require(output.node >= 0 && output.node < graph.size(), "an output has no node");
    if (output.symbol) verify_count(graph, output);
  }
  require(std::ranges::is_partitioned(graph.outputs, [](const GraphOutput& output) { return !output.symbol; }),
          "an output comes after a count");
  for (const auto& [input, node] : graph.updates) {
    require(static_cast<size_t>(input) < graph.inputs.size() && node >= 0 && node < graph.size(),
            "an update has no node");
    const Node& target = graph[graph.inputs[input].node];
    require(target.dtype == graph[node].dtype && target.shape == graph[node].shape, "an update does not fit its input");
  }
}

}  // namespace cupola
