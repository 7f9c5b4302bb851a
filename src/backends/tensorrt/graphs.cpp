#include "backends/tensorrt/graphs.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "backends/cuda/driver.hpp"
#include "ir/builder.hpp"
#include "onnx/export.hpp"
#include "passes/match.hpp"

namespace cupola::tensorrt {
namespace {

using Argument = PluginArgument::Kind;

constexpr size_t kAlignment = 256;

// Its first argument is the inputs. Where the second is true, it gives only the dynamic sizes of the outputs.
class PlanPlugin final : public Plugin {
 public:
  // For each of the plan's tensors, its place among the launch's.
  PlanPlugin(std::shared_ptr<const Executor> executor, std::vector<size_t> places)
      : executor_(std::move(executor)), places_(std::move(places)) {
    name = kPluginName;
    parameters = {"inputs", "sizes_only"};
    runs_on_cuda = executor_ != nullptr;
  }

  // With some workspace, an empty tensor too has an address.
  size_t workspace_bytes(const PluginLaunch& /*launch*/) const override { return kAlignment; }

  void run(const PluginLaunch& launch) const override {
    const std::span<const PlanTensor> described = executor_->tensors();
    const bool sizes_only = launch.call.arguments[1].integer != 0;
    std::vector<PluginTensor> tensors;
    for (size_t i = 0; i < described.size(); ++i) {
      tensors.push_back(sizes_only && !described[i].is_input ? PluginTensor{} : launch.tensors[places_[i]]);
      if (reinterpret_cast<uintptr_t>(tensors.back().data) % kAlignment != 0) {
        fail(ErrorKind::Internal, "'{}' is not aligned as TensorRT needs", described[i].name);
      }
    }
    if (!sizes_only) return executor_->enqueue(tensors, launch.stream);
    executor_->infer_shapes(tensors);
    std::vector<int64_t> sizes;
    for (size_t i = 0; i < described.size(); ++i) {
      for (size_t axis = 0; !described[i].is_input && axis < described[i].shape.size(); ++axis) {
        if (described[i].shape[axis] < 0) sizes.push_back(tensors[i].shape[axis]);
      }
    }
    // The driver has read pageable memory by the time that it returns.
    CUPOLA_CU(cuMemcpyHtoDAsync, cuda::to_address(launch.tensors.back().data), sizes.data(),
              sizes.size() * sizeof(int64_t), static_cast<CUstream>(launch.stream));
  }

 private:
  std::shared_ptr<const Executor> executor_;
  std::vector<size_t> places_;
};

std::vector<Value> call_plugin(Builder& builder, const std::shared_ptr<const Plugin>& plugin, bool sizes_only,
                               const std::vector<PluginResult>& results) {
  std::vector<Value> inputs, values;
  for (const GraphInput& input : builder.graph().inputs) inputs.push_back(builder.at(input.node));
  const PluginArgument list{.kind = Argument::List,
                            .items = std::vector(inputs.size(), PluginArgument{.kind = Argument::Tensor})};
  const auto call = std::make_shared<const PluginCall>(
      PluginCall{plugin, {list, {.kind = Argument::Bool, .integer = sizes_only ? 1 : 0}}, results});
  for (const auto& [dtype, shape] : results) {
    values.push_back(
        builder.add(Prim::Plugin, dtype, shape, inputs, PluginAttr{call, 0, static_cast<int>(values.size())}));
  }
  return values;
}

// The I64 values of so many counts.
std::vector<Value> call_for_sizes(Builder& builder, const std::shared_ptr<const Plugin>& plugin, int64_t count) {
  std::vector<Value> sizes;
  const Value all = count > 0 ? call_plugin(builder, plugin, true, {{DType::I64, {count}}})[0] : Value{};
  for (int64_t i = 0; i < count; ++i) sizes.push_back(view(all, {}, {i}));
  return sizes;
}

// `x`, by way of an index that is out of range where the flag is set.
Value checked(Value x, Value flag) {
  Shape longer = x.shape();
  longer.emplace_back(1);
  IndexMap index = axes_of(x.shape());
  index.push_back(Expr::value(0, 1));
  return gather(reshape(x, longer), x.shape(), index, {flag});
}

bool is_flag(const PlanTensor& tensor) {
  return tensor.name == kIndexFlag && !tensor.is_input && tensor.dtype == DType::I32 && tensor.shape == Dimensions{1};
}

}  // namespace

Graph with_index_flag(const Graph& graph) {
  Graph result{{}, graph.symbols, graph.guards, graph.inputs, graph.outputs, graph.updates};
  Builder builder(result);
  std::vector<NodeId> new_ids;
  std::vector<bool> varies;  // from call to call
  Value flag;
  for (const Node& node : graph.nodes) {
    builder.set_module(node.module);
    const bool reads = std::ranges::any_of(node.inputs, [&](NodeId input) { return varies[input]; });
    varies.push_back(reads || node.prim == Prim::Input || !is_static(node));
    std::vector<Value> operands;
    for (const NodeId input : node.inputs) operands.push_back(builder.at(new_ids[input]));
    const auto* scatter = std::get_if<ScatterAttr>(&node.attr);
    const IndexMap index = scatter != nullptr          ? scatter->index
                           : node.prim == Prim::Gather ? node.as<IndexMap>()
                                                       : IndexMap();
    std::map<int, Expr> extents;
    for (const Expr& position : index) {
      for_each_atom(position, [&](const Atom& atom) {
        if (atom.kind == Atom::Kind::Value) extents.emplace(atom.id, atom.a);
      });
    }
    for (const auto& [id, extent] : extents) {
      const int position = id + (scatter != nullptr ? 2 : 1);
      if (!varies[node.inputs[position]] && extent.is_constant()) continue;  // the passes fold it
      Value& given = operands[position];
      const Value at = cast(given, DType::I64), zero = fill_like(at, int64_t{0});
      const Value outside =
          apply(Op::Or, {apply(Op::Less, {at, zero}), apply(Op::LessEqual, {builder.index({}, extent), at})});
      given = select(outside, zero, at);
      std::vector<int> axes(at.shape().size());
      std::iota(axes.begin(), axes.end(), 0);
      const Value any = reshape(reduce(Op::Max, cast(outside, DType::I32), axes), {1});
      flag = apply(Op::Max, {flag ? flag : fill_like(any, int64_t{0}), any});
    }
    new_ids.push_back(builder.add(node.prim, node.dtype, node.shape, operands, node.attr).id);
  }
  for (GraphInput& input : result.inputs) input.node = new_ids[input.node];
  for (GraphOutput& output : result.outputs) output.node = new_ids[output.node];
  for (Update& update : result.updates) update.node = new_ids[update.node];
  if (!flag) return result;
  if (std::ranges::count(onnx::port_names(graph, {}), kIndexFlag) > 0) {
    fail(ErrorKind::InvalidArgument, "the TensorRT backend needs the name '{}' for an output of its own", kIndexFlag);
  }
  builder.output(std::string(kIndexFlag), flag);
  return result;
}

std::shared_ptr<const Plugin> empty_plugin() { return std::make_shared<PlanPlugin>(nullptr, std::vector<size_t>()); }

Graph outline_of(std::span<const PlanTensor> tensors) {
  Graph graph;
  Builder builder(graph);
  int64_t unknown = 0;
  for (const auto& [name, is_input, dtype, sizes, range] : tensors) {
    if (!is_input) unknown += std::ranges::count(sizes, -1);
    if (!is_input) continue;
    Shape shape(sizes.begin(), sizes.end());
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      if (sizes[axis] >= 0) continue;
      shape[axis] =
          builder.symbol({fmt::format("{}_{}", name, axis), range.min[axis], range.max[axis], range.opt[axis]});
    }
    builder.input(name, dtype, shape);
  }
  const std::shared_ptr<const Plugin> plugin = empty_plugin();
  const std::vector<Value> counts = call_for_sizes(builder, plugin, unknown);
  auto count = counts.begin();
  std::vector<PluginResult> results;
  std::vector<std::string> names;
  for (const PlanTensor& tensor : tensors) {
    if (tensor.is_input || is_flag(tensor)) continue;
    Shape shape(tensor.shape.begin(), tensor.shape.end());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == -1) shape[axis] = builder.count(*count++, {fmt::format("{}_{}", tensor.name, axis)});
    }
    results.push_back({tensor.dtype, shape});
    names.push_back(tensor.name);
  }
  const std::vector<Value> values = call_plugin(builder, plugin, false, results);
  for (size_t i = 0; i < values.size(); ++i) builder.output(names[i], values[i]);
  return graph;
}

bool is_outline(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return node.prim == Prim::Plugin && node.as<PluginAttr>().call->plugin->name == kPluginName;
  });
}

Graph graph_around(const Graph& graph, std::shared_ptr<const Executor> executor,
                   const std::vector<std::string>& names) {
  Graph result{.symbols = graph.symbols, .guards = graph.guards, .assertions = graph.assertions};
  Builder builder(result);
  std::vector<PluginResult> ports;
  for (GraphInput input : graph.inputs) {
    const Node& node = graph[input.node];
    ports.push_back({node.dtype, node.shape});
    input.node = builder.add(Prim::Input, node.dtype, node.shape, {}).id;
    result.inputs.push_back(std::move(input));
  }
  const auto counts = std::ranges::partition_point(graph.outputs, [](const GraphOutput& each) { return !each.symbol; });
  const std::span outputs(graph.outputs.begin(), counts);
  for (const GraphOutput& output : outputs) ports.push_back({graph[output.node].dtype, graph[output.node].shape});
  for (const Update& update : graph.updates) ports.push_back({graph[update.node].dtype, graph[update.node].shape});

  // TensorRT may drop an input that nothing reads, but no output.
  std::vector<size_t> places;
  const size_t expected = ports.size();
  size_t missing = expected - graph.inputs.size();
  for (const PlanTensor& tensor : executor->tensors()) {
    const auto place = static_cast<size_t>(std::ranges::find(names, tensor.name) - names.begin());
    if (place == names.size() && is_flag(tensor)) ports.push_back({DType::I32, {1}});
    if (names.size() != expected || place >= ports.size() || ports[place].dtype != tensor.dtype ||
        tensor.is_input != (place < graph.inputs.size())) {
      fail(ErrorKind::BadFile, "the TensorRT plan's tensor '{}' is not one of the model's", tensor.name);
    }
    if (!tensor.is_input && place < expected) --missing;
    places.push_back(place);
  }
  if (missing != 0) fail(ErrorKind::BadFile, "the TensorRT plan lacks one of the model's outputs");

  const auto plugin = std::make_shared<const PlanPlugin>(std::move(executor), std::move(places));
  const std::vector<Value> sizes = call_for_sizes(builder, plugin, graph.outputs.end() - counts);
  std::vector<Value> values =
      call_plugin(builder, plugin, false, {ports.begin() + std::ssize(graph.inputs), ports.end()});
  if (ports.size() > expected) {
    const Value flag = reshape(values.back(), {});
    for (Value& value : std::span(values).first(outputs.empty() ? 1 : outputs.size())) value = checked(value, flag);
  }
  auto value = values.begin();
  for (const GraphOutput& output : outputs) builder.output(output.name, *value++);
  for (const Update& update : graph.updates) result.updates.push_back({update.input, value++->id});
  for (size_t i = 0; i < sizes.size(); ++i) result.outputs.push_back({counts[i].name, sizes[i].id, counts[i].symbol});
  return result;
}

}  // namespace cupola::tensorrt
