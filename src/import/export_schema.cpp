#include "import/export_schema.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "ir/error.hpp"
#include "platform/formats.hpp"

namespace cupola::aten {
namespace {

using nlohmann::json;

constexpr int kStridedLayout = 7, kDeepestSubgraph = 64;

Body read_nested_body(const json& graph, int depth);

double read_float(const json& value) {
  if (!value.is_string()) return value.get<double>();
  if (value == "NaN") return std::numeric_limits<double>::quiet_NaN();
  return (value == "-Infinity" ? -1 : 1) * std::numeric_limits<double>::infinity();
}

Argument read_memory_format(int code) {
  switch (code) {
    case 1: return {MemoryFormat::Contiguous};
    case 2: return {MemoryFormat::ChannelsLast};
    case 3: return {MemoryFormat::ChannelsLast3d};
    default: return {MemoryFormat::Preserve};
  }
}

Argument read_union(const json& tagged, int depth);

Argument read_tagged(const std::string& tag, const json& value, int depth) {
  static const std::map<std::string, std::string> element_tags = {{"as_tensors", "as_tensor"},
                                                                  {"as_ints", "as_int"},
                                                                  {"as_floats", "as_float"},
                                                                  {"as_strings", "as_string"},
                                                                  {"as_bools", "as_bool"},
                                                                  {"as_sym_ints", "as_sym_int"},
                                                                  {"as_sym_bools", "as_sym_bool"},
                                                                  {"as_sym_floats", "as_sym_float"},
                                                                  {"as_int_lists", "as_ints"},
                                                                  {"as_float_lists", "as_floats"},
                                                                  {"as_optional_tensors", "as_optional_tensor"},
                                                                  {"as_nested_tensors", "as_tensors"}};
  if (depth > kDeepestSubgraph) fail(ErrorKind::BadFile, "the exported program is nested too deeply");
  if (tag == "as_tensor") return {Ref{value.at("name").get<std::string>()}};
  if (tag == "as_name") return {Ref{value.get<std::string>()}};
  if (tag == "as_int") return {value.get<int64_t>()};
  if (tag == "as_float") return {read_float(value)};
  if (tag == "as_bool") return {value.get<bool>()};
  if (tag == "as_string") return {value.get<std::string>()};
  if (tag == "as_none" || tag == "as_device") return {};
  if (tag == "as_layout") return value == kStridedLayout ? Argument{} : Argument{Opaque{"a sparse layout"}};
  if (tag == "as_memory_format") return read_memory_format(value.get<int>());
  if (tag == "as_graph") return {std::make_shared<const Body>(read_nested_body(value.at("graph"), depth + 1))};
  if (tag == "as_scalar_type") {
    const auto dtype = dtype_of_code(value.get<int>());
    return dtype ? Argument{*dtype} : Argument{Opaque{"a complex, unsigned or 8-bit float type"}};
  }
  if (const auto found = element_tags.find(tag); found != element_tags.end()) {
    Argument::List list;
    for (const json& element : value) list.push_back(read_tagged(found->second, element, depth));
    return {std::move(list)};
  }
  if (tag.starts_with("as_sym_") || tag == "as_optional_tensor") return read_union(value, depth + 1);
  return {Opaque{fmt::format("an argument of kind '{}'", tag)}};
}

Argument read_union(const json& tagged, int depth) {
  if (!tagged.is_object() || tagged.size() != 1) fail(ErrorKind::BadFile, "the exported program has a bad argument");
  return read_tagged(tagged.begin().key(), tagged.begin().value(), depth);
}

// "torch.ops.aten.add.Tensor", "torch.ops.higher_order.cond", or a Python function on sizes such as "_operator.mul".
void read_target(std::string_view target, Node& node) {
  constexpr std::string_view kOperators = "torch.ops.";
  if (!target.starts_with(kOperators)) {
    node.op = fmt::format("operator::{}", target.substr(target.rfind('.') + 1));
    return;
  }
  target.remove_prefix(kOperators.size());
  const size_t first = target.find('.'), second = target.find('.', first + 1);
  node.op = fmt::format("{}::{}", target.substr(0, first), target.substr(first + 1, second - first - 1));
  if (second != target.npos && target.substr(second + 1) != "default") node.overload = target.substr(second + 1);
}

// The stack is "key,path,class;key,path,class", outermost first.
std::string innermost_module(const json& metadata) {
  const std::string stack = metadata.value("nn_module_stack", "");
  const std::string frame = stack.substr(stack.rfind(';') + 1);
  const size_t first = frame.find(','), last = frame.rfind(',');
  return first == last ? "" : frame.substr(first + 1, last - first - 1);
}

std::vector<std::string> module_types(const json& metadata) {
  const std::string stack = metadata.value("nn_module_stack", "");
  std::vector<std::string> types;
  for (size_t end = 0; end < stack.size();) {
    end = std::min(stack.find(';', end + 1), stack.size());
    const size_t begin = stack.rfind(',', end) + 1;
    types.push_back(stack.substr(begin, end - begin));
  }
  return types;
}

// PyTorch 2.11 can record an LSTM's final states with a fourth axis, which they do not have when the program runs.
void forget_wrong_state_types(Body& body) {
  for (const Node& node : body.nodes) {
    if (node.op != "aten::lstm") continue;
    for (const Argument& result : node.results) {
      const Ref* ref = std::get_if<Ref>(&result.value);
      const auto type = ref ? body.recorded_types.find(ref->name) : body.recorded_types.end();
      if (type != body.recorded_types.end() && type->second.shape.size() == 4) body.recorded_types.erase(type);
    }
  }
}

Body read_nested_body(const json& graph, int depth) {
  Body body;
  for (const json& entry : graph.at("nodes")) {
    Node& node = body.nodes.emplace_back();
    read_target(entry.at("target").get<std::string>(), node);
    const bool named = entry.contains("name") && entry["name"].is_string();
    node.name = named ? entry["name"].get<std::string>() : fmt::format("node_{}", body.nodes.size());
    node.module = innermost_module(entry.at("metadata"));
    node.module_types = module_types(entry.at("metadata"));
    for (const json& input : entry.at("inputs")) {
      node.arguments.push_back({input.at("name").get<std::string>(), read_union(input.at("arg"), depth)});
    }
    for (const json& output : entry.at("outputs")) node.results.push_back(read_union(output, depth));
  }
  for (const json& input : graph.at("inputs")) {
    const Argument parameter = read_union(input, depth);
    const Ref* ref = std::get_if<Ref>(&parameter.value);
    if (depth > 0) body.parameters.push_back(ref ? ref->name : "");
  }
  for (const json& output : graph.at("outputs")) body.results.push_back(read_union(output, depth));
  for (const auto& [name, meta] : graph.at("tensor_values").items()) {
    if (auto type = read_tensor_type(meta)) body.recorded_types.emplace(name, std::move(*type));
  }
  forget_wrong_state_types(body);
  return body;
}

std::optional<std::vector<int>> dense_order(const json& meta) {
  const json &sizes = meta.at("sizes"), &strides = meta.at("strides");
  std::vector<int> order(sizes.size()), long_axes;
  std::iota(order.begin(), order.end(), 0);
  const auto size = [&](int axis) { return hint_of(sizes.at(axis)).value_or(0); };
  const auto stride = [&](int axis) { return hint_of(strides.at(axis)).value_or(0); };
  if (std::any_of(order.begin(), order.end(), [&](int axis) { return size(axis) == 0; })) return order;
  // Axes of size 1 have arbitrary strides, so they keep their places.
  std::copy_if(order.begin(), order.end(), std::back_inserter(long_axes), [&](int axis) { return size(axis) != 1; });
  std::stable_sort(long_axes.begin(), long_axes.end(), [&](int a, int b) { return stride(a) > stride(b); });
  uint64_t expected = 1;
  for (auto place = order.rbegin(); place != order.rend(); ++place) {
    if (size(*place) == 1) continue;
    *place = long_axes.back();
    long_axes.pop_back();
    if (static_cast<uint64_t>(stride(*place)) != expected) return std::nullopt;
    expected *= static_cast<uint64_t>(size(*place));
  }
  return hint_of(meta.at("storage_offset")) == 0 ? std::optional(order) : std::nullopt;
}

}  // namespace

std::optional<DType> dtype_of_code(int code) {
  switch (code) {
    case 1: return DType::U8;
    case 2: return DType::I8;
    case 3: return DType::I16;
    case 4: return DType::I32;
    case 5: return DType::I64;
    case 6: return DType::F16;
    case 7: return DType::F32;
    case 8: return DType::F64;
    case 12: return DType::Bool;
    case 13: return DType::BF16;
    case 29: return DType::F8E4M3;
    default: return std::nullopt;
  }
}

DType dtype_of_tensor(const json& meta, std::string_view owner) {
  const auto dtype = dtype_of_code(meta.at("dtype").get<int>());
  if (!dtype) fail(ErrorKind::Unsupported, "'{}' has a complex, unsigned or 8-bit float type that Cupola lacks", owner);
  if (meta.at("layout") != kStridedLayout) fail(ErrorKind::Unsupported, "'{}' is a sparse tensor", owner);
  return *dtype;
}

std::optional<int64_t> hint_of(const json& size) {
  if (size.contains("as_int")) return size["as_int"].get<int64_t>();
  const json hint = size.at("as_expr").value("hint", json());
  return hint.contains("as_int") ? std::optional(hint["as_int"].get<int64_t>()) : std::nullopt;
}

std::optional<TensorType> read_tensor_type(const json& meta) {
  const auto dtype = dtype_of_code(meta.at("dtype").get<int>());
  if (!dtype || meta.at("layout") != kStridedLayout) return std::nullopt;
  if (meta.at("sizes").size() > kMostTensorAxes) {
    fail(ErrorKind::Unsupported, "a tensor has more than {} axes", kMostTensorAxes);
  }
  TensorType type{*dtype, {}, dense_order(meta), meta.at("device").at("type") == "cuda"};
  for (const json& size : meta.at("sizes")) {
    if (size.contains("as_expr")) type.traced[type.shape.size()] = {size["as_expr"].at("expr_str"), hint_of(size)};
    type.shape.push_back(size.contains("as_int") ? hint_of(size) : std::nullopt);
  }
  return type;
}

Argument read_argument(const json& argument) { return read_union(argument, 0); }

Body read_body(const json& graph) { return read_nested_body(graph, 0); }

}  // namespace cupola::aten
