#include "onnx/writer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <set>
#include <utility>

#include "ir/builder.hpp"
#include "ir/error.hpp"

namespace cupola::onnx {
namespace {

constexpr int kMostAxes = 8;  // TensorRT's

struct AttributeText {
  std::string operator()(const std::vector<int64_t>& values) const { return fmt::format("{}", fmt::join(values, ",")); }
  std::string operator()(const std::shared_ptr<Body>& body) const { return fmt::format("{}", body->outputs.at(0).id); }
  std::string operator()(const auto& value) const { return fmt::format("{}", value); }
};

void for_each_body(const Operation& operation, const std::function<void(Body&)>& visit) {
  for (const auto& [name, attribute] : operation.attributes) {
    if (const auto* body = std::get_if<std::shared_ptr<Body>>(&attribute)) visit(**body);
  }
}

void keep_needed(Body& body, std::set<int>& needed) {
  for (const Wire& output : body.outputs) needed.insert(output.id);
  std::vector<Operation> kept;
  for (auto operation = body.operations.rbegin(); operation != body.operations.rend(); ++operation) {
    if (std::ranges::none_of(operation->outputs, [&](const Wire& x) { return needed.contains(x.id); })) continue;
    if (operation->outputs[0].rank() > kMostAxes) {
      fail(ErrorKind::Unsupported, "cannot export a tensor of more than {} axes, which '{}' needs", kMostAxes,
           operation->module);
    }
    needed.insert(operation->inputs.begin(), operation->inputs.end());
    for_each_body(*operation, [&](Body& inner) { keep_needed(inner, needed); });
    kept.push_back(std::move(*operation));
  }
  body.operations.assign(kept.rbegin(), kept.rend());
}

class Namer {
 public:
  explicit Namer(std::map<int, std::string>& names) : names_(names) {}

  void name(int id, const std::string& wanted) {
    if (names_.contains(id)) return;
    std::string name = wanted;
    while (!taken_.insert(name).second) name = fmt::format("{}_{}", wanted, ++repeats_[wanted]);
    names_[id] = name;
  }

  void name_all(const Body& body) {
    for (const Wire& input : body.inputs) name(input.id, "argument");
    for (const Operation& operation : body.operations) {
      for (const Wire& output : operation.outputs) name(output.id, operation.module + "/" + operation.type);
      for_each_body(operation, [&](const Body& inner) { name_all(inner); });
    }
  }

 private:
  std::map<int, std::string>& names_;
  std::set<std::string> taken_;
  std::map<std::string, int> repeats_;
};

// Each output must be the result of an operation of its own body, and no other output.
void set_outputs(Body& body, std::vector<Wire> outputs, int& next_id) {
  std::set<int> free;
  for (const Operation& operation : body.operations) {
    for (const Wire& result : operation.outputs) free.insert(result.id);
  }
  for (Wire& output : outputs) {
    if (free.erase(output.id) > 0) continue;
    const int source = std::exchange(output.id, next_id++);
    Operation copy{"Identity", {source}, {}, {}, {}};
    if (output.dtype == DType::U8) {  // which only a cast may give
      copy = *std::ranges::find(body.operations, source, [](const Operation& each) { return each.outputs[0].id; });
    }
    copy.outputs = {output};
    body.operations.push_back(std::move(copy));
  }
  body.outputs = std::move(outputs);
}

}  // namespace

Order in_order(int rank) {
  Order order(static_cast<size_t>(rank));
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Shape permuted(const Shape& shape, const Order& order) {
  Shape result;
  for (const int axis : order) result.push_back(shape[axis]);
  return result;
}

bool is_fixed(const Shape& shape) { return std::ranges::all_of(shape, &Expr::is_constant); }

Writer::Writer(const Graph& graph, Evaluator evaluator)
    : graph_(graph), evaluator_(std::move(evaluator)), hints_(graph.size_hints()) {
  for (const Symbol& symbol : graph.symbols) model_.symbols.push_back(symbol.name);
  for (const GraphInput& input : graph.inputs) {
    model_.main.inputs.push_back(fresh(graph[input.node].dtype, graph[input.node].shape));
  }
  find_symbols();
}

Model Writer::finish(const std::vector<Wire>& outputs, const std::vector<std::string>& names) {
  Body& main = model_.main;
  set_outputs(main, outputs, next_id_);
  std::set<int> needed;
  keep_needed(main, needed);
  std::erase_if(model_.weights, [&](const auto& entry) { return !needed.contains(entry.first); });

  Namer namer(model_.names);
  auto name = names.begin();
  for (const Wire& input : main.inputs) namer.name(input.id, *name++);
  for (const Wire& output : main.outputs) namer.name(output.id, *name++);
  for (const auto& [id, unused] : model_.weights) {
    namer.name(id, weight_names_[id].empty() ? "constant" : weight_names_[id]);
  }
  namer.name_all(main);
  return std::move(model_);
}

std::vector<Wire> Writer::add_several(const std::string& type, const std::vector<Wire>& inputs,
                                      std::vector<Wire> results, Attributes attributes) {
  std::vector<int> ids;
  for (const Wire& input : inputs) ids.push_back(input.id);
  std::string key = fmt::format("{} {} {}", type, fmt::join(ids, ","), to_string(std::span(results[0].shape)));
  for (const auto& [name, value] : attributes) key += fmt::format(" {}={}", name, std::visit(AttributeText(), value));
  const auto [entry, is_new] = operations_.try_emplace(key);
  if (!is_new) return entry->second;
  for (Wire& result : results) result.id = next_id_++;
  if (results[0].dtype == DType::BF16) model_.opset = 22;
  body_->operations.push_back({type, std::move(ids), results, std::move(attributes), module_});
  return entry->second = results;
}

Wire Writer::add(const std::string& type, const std::vector<Wire>& inputs, DType dtype, Shape shape,
                 Attributes attributes) {
  return add_several(type, inputs, {{-1, dtype, std::move(shape)}}, std::move(attributes))[0];
}

Wire Writer::apply(const std::string& type, const std::vector<Wire>& inputs, Attributes attributes) {
  Shape shape;
  for (const Wire& input : inputs) shape = broadcast_shapes(shape, input.shape);
  return add(type, inputs, inputs.back().dtype, shape, std::move(attributes));
}

Wire Writer::compare(const std::string& type, const Wire& a, const Wire& b) {
  return add(type, {a, b}, DType::Bool, broadcast_shapes(a.shape, b.shape));
}

std::shared_ptr<Body> Writer::subgraph(std::vector<Wire> inputs,
                                       const std::function<std::vector<Wire>(const std::vector<Wire>&)>& fill) {
  auto body = std::make_shared<Body>();
  for (Wire& input : inputs) input.id = next_id_++;
  body->inputs = inputs;
  auto in_scope = operations_;
  Body* const outer = std::exchange(body_, body.get());
  const std::vector<Wire> outputs = fill(inputs);
  set_outputs(*body, outputs, next_id_);
  body_ = outer;
  operations_ = std::move(in_scope);
  return body;
}

Wire Writer::weight(const std::string& key, Weight described, const std::string& name) {
  const auto [entry, is_new] =
      weights_.try_emplace(fmt::format("{} {} {}", name_of(described.dtype), fmt::join(described.shape, ","), key));
  if (!is_new) return entry->second;
  entry->second = fresh(described.dtype, {described.shape.begin(), described.shape.end()});
  model_.weights.emplace(entry->second.id, std::move(described));
  weight_names_[entry->second.id] = name;
  return entry->second;
}

Wire Writer::constant(const Tensor& tensor, const std::string& name) {
  return weight(fmt::format("at {}", fmt::ptr(tensor.data.get())),
                {tensor.dtype, tensor.shape, [tensor] { return tensor; }}, name);
}

Wire Writer::list(DType dtype, const std::vector<Scalar>& values, std::vector<int64_t> shape) {
  const Tensor tensor = Tensor::allocate(dtype, shape);
  for (int64_t i = 0; i < std::ssize(values); ++i) tensor.set(i, values[i]);
  const std::string bytes(reinterpret_cast<const char*>(tensor.data.get()), tensor.bytes());
  return weight("of " + bytes, {dtype, std::move(shape), [tensor] { return tensor; }}, {});
}

Wire Writer::folded_view(const Wire& weight, const Shape& shape, const IndexMap& index) {
  if (shape == weight.shape && index == axes_of(shape)) return weight;
  const bool is_reshape = element_count(shape) == element_count(weight.shape) &&
                          dot(index, dense_strides(weight.shape)) == dot(axes_of(shape), dense_strides(shape));
  const auto make = [=, source = model_.weights.at(weight.id).make, evaluator = evaluator_]() -> Tensor {
    const Tensor tensor = source();
    if (is_reshape) return {tensor.dtype, evaluate(shape, {}), tensor.data};
    Graph graph;
    Builder builder(graph);
    builder.output("view", view(builder.constant(tensor), shape, index));
    return evaluator(graph).at(0);
  };
  return this->weight(fmt::format("view of {} {}", weight.id, to_string(std::span(index))),
                      {weight.dtype, evaluate(shape, {}), make}, std::string(weight_names_[weight.id]));
}

Wire Writer::cast(const Wire& x, DType dtype) {
  if (x.dtype == dtype) return x;
  if (x.dtype != DType::U8 || !is_weight(x)) return add("Cast", {x}, dtype, x.shape, {{"to", type_code(dtype)}});
  const auto make = [dtype, source = model_.weights.at(x.id).make, evaluator = evaluator_] {
    Graph graph;
    Builder builder(graph);
    builder.output("cast", cupola::cast(builder.constant(source()), dtype));
    return evaluator(graph).at(0);
  };
  return weight(fmt::format("cast of {}", x.id), {dtype, evaluate(x.shape, {}), make},
                std::string(weight_names_[x.id]));
}

Wire Writer::reshape(const Wire& x, const Shape& shape) {
  if (x.shape == shape) return x;
  if (const auto earlier = reshaped_from_.find(x.id); earlier != reshaped_from_.end()) {
    return reshape(earlier->second, shape);
  }
  if (is_weight(x) && is_fixed(shape) && element_count(shape) != 0) {
    return folded_view(x, shape, unflatten(dot(axes_of(shape), dense_strides(shape)), x.shape));
  }
  // Where it can, it keeps a size with 0 and infers one with -1, so that no size has to be computed.
  Shape brief = shape;
  bool may_be_empty = false;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis].is_constant()) continue;
    const bool is_kept = axis < x.shape.size() && x.shape[axis] == shape[axis];
    brief[axis] = is_kept ? 0 : -1;
    may_be_empty |= is_kept && shape[axis].range().min < 1;
  }
  const bool is_clear = std::ranges::count(brief, Expr(-1)) <= (may_be_empty ? 0 : 1) && element_count(shape) != 0;
  const Wire result = is_clear ? add("Reshape", {x, sizes(brief)}, x.dtype, shape)
                               : add("Reshape", {x, sizes(shape)}, x.dtype, shape, {{"allowzero", int64_t{1}}});
  reshaped_from_[result.id] = x;
  return result;
}

Wire Writer::transpose(const Wire& x, const Order& order) {
  Order moved = order;
  std::erase_if(moved, [&](int axis) { return x.shape[axis] == 1; });
  if (std::ranges::is_sorted(moved)) return reshape(x, permuted(x.shape, order));
  return add("Transpose", {x}, x.dtype, permuted(x.shape, order),
             {{"perm", std::vector<int64_t>(order.begin(), order.end())}});
}

Wire Writer::expand(const Wire& x, const Shape& shape) {
  return x.shape == shape ? x : add("Expand", {x, sizes(shape)}, x.dtype, shape);
}

// A negative step reads forwards and then reverses, since a negative end would count from the back.
Wire Writer::slice(const Wire& x, const std::vector<Cut>& cuts) {
  Shape shape, starts, ends, axes, steps, reversed;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto& [start, count, step] = cuts[axis];
    const Expr first = step > 0 ? start : start + (count - 1) * step;
    shape.push_back(count);
    if (step < 0) reversed.emplace_back(axis);
    if (first == 0 && count == x.shape[axis] && std::abs(step) == 1) continue;
    starts.push_back(first);
    ends.push_back(first + count * std::abs(step));
    axes.emplace_back(axis);
    steps.emplace_back(std::abs(step));
  }
  const Wire cut =
      axes.empty() ? x : add("Slice", {x, sizes(starts), sizes(ends), sizes(axes), sizes(steps)}, x.dtype, shape);
  if (reversed.empty()) return cut;
  const Wire back = sizes(Shape(reversed.size(), -1));
  const Wire past_front = sizes(Shape(reversed.size(), -int64_t{std::numeric_limits<int32_t>::max()}));
  return add("Slice", {cut, back, past_front, sizes(reversed), back}, x.dtype, shape);
}

Wire Writer::concat(const std::vector<Wire>& parts, int axis) {
  if (parts.size() == 1) return parts[0];
  Shape shape = parts[0].shape;
  shape[axis] = 0;
  for (const Wire& part : parts) shape[axis] = shape[axis] + part.shape[axis];
  return add("Concat", parts, parts[0].dtype, shape, {{"axis", int64_t{axis}}});
}

Wire Writer::reduce(const std::string& type, const Wire& x, const std::vector<int>& axes) {
  Shape shape = x.shape;
  for (const int axis : axes) shape[axis] = 1;
  return shape == x.shape ? x : add(type, {x, sizes({axes.begin(), axes.end()})}, x.dtype, shape);
}

}  // namespace cupola::onnx
