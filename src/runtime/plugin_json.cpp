#include "runtime/plugin_json.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>

#include "backends/tensorrt/graphs.hpp"
#include "ir/plugin.hpp"
#include "platform/formats.hpp"

namespace cupola {
namespace {

using Json = nlohmann::json;
using Kind = PluginArgument::Kind;
using WriteSize = std::function<Json(const Expr&)>;
using ReadSize = std::function<Expr(const Json&)>;

constexpr std::array<std::string_view, 9> kKinds = {"absent", "none", "tensor", "bool", "int",
                                                    "float",  "text", "dtype",  "list"};
constexpr int kDeepestList = 16;

void require(bool holds, std::string_view fault) {
  if (!holds) fail(ErrorKind::BadFile, "{}", fault);
}

// Each argument is its kind, and then its value if it has one.
Json write_arguments(std::span<const PluginArgument> arguments, const WriteSize& write_size) {
  Json list = Json::array();
  for (const auto& [kind, integer, real, text, dtype, items] : arguments) {
    Json json = Json::array({kKinds.at(static_cast<size_t>(kind))});
    if (kind == Kind::Bool || kind == Kind::Integer) json.push_back(write_size(integer));
    if (kind == Kind::Float) json.push_back(std::bit_cast<uint64_t>(real));
    if (kind == Kind::Text) json.push_back(text);
    if (kind == Kind::Type) json.push_back(name_of(dtype));
    if (kind == Kind::List) json.push_back(write_arguments(items, write_size));
    list.push_back(std::move(json));
  }
  return list;
}

DType read_dtype(const Json& json) {
  const std::optional<DType> dtype = dtype_named(json.get<std::string>());
  if (!dtype) fail(ErrorKind::BadFile, "a plugin uses a type that this version of Cupola does not know");
  return *dtype;
}

std::vector<PluginArgument> read_arguments(const Json& list, const ReadSize& read_size, int depth) {
  require(depth <= kDeepestList, "a plugin's arguments are nested too deeply");
  std::vector<PluginArgument> arguments;
  for (const Json& json : list) {
    const auto found = std::ranges::find(kKinds, json.at(0).get<std::string>());
    require(found != kKinds.end(), "a plugin's argument is of no known kind");
    auto& [kind, integer, real, text, dtype, items] = arguments.emplace_back();
    kind = static_cast<Kind>(found - kKinds.begin());
    if (kind == Kind::Bool || kind == Kind::Integer) integer = read_size(json.at(1));
    if (kind == Kind::Float) real = std::bit_cast<double>(json.at(1).get<uint64_t>());
    if (kind == Kind::Text) text = json.at(1).get<std::string>();
    if (kind == Kind::Type) dtype = read_dtype(json.at(1));
    if (kind == Kind::List) items = read_arguments(json.at(1), read_size, depth + 1);
  }
  return arguments;
}

std::shared_ptr<const Plugin> find_plugin(const Json& json) {
  const auto name = json.at("name").get<std::string>();
  if (name == tensorrt::kPluginName) return tensorrt::empty_plugin();
  auto plugin = std::dynamic_pointer_cast<const Plugin>(find_extension(name));
  if (!plugin) {
    fail(ErrorKind::Unavailable,
         "it needs the plugin '{}', which is not registered. Register it before loading the engine: import the Python "
         "module that does so, or give its library to load_extensions or to the command's --custom-converters",
         name);
  }
  const auto version = json.at("version").get<int>();
  const auto parameters = json.at("parameters").get<std::vector<std::string>>();
  if (plugin->version != version || plugin->parameters != parameters) {
    fail(ErrorKind::Unavailable,
         "it needs version {} of the plugin {}({}), but version {} with ({}) is registered. Register that one, or "
         "compile the model again",
         version, name, fmt::join(parameters, ", "), plugin->version, fmt::join(plugin->parameters, ", "));
  }
  return plugin;
}

}  // namespace

Json plugin_to_json(const PluginAttr& attr, const WriteSize& write_size) {
  const auto& [plugin, arguments, results] = *attr.call;
  Json json = {{"name", plugin->name}, {"version", plugin->version}, {"use", attr.use}, {"result", attr.result}};
  json["parameters"] = plugin->parameters;
  json["arguments"] = write_arguments(arguments, write_size);
  for (const auto& [dtype, shape] : results) {
    Json sizes = Json::array();
    for (const Expr& size : shape) sizes.push_back(write_size(size));
    json["results"].push_back({{"dtype", name_of(dtype)}, {"shape", std::move(sizes)}});
  }
  return json;
}

PluginAttr plugin_from_json(const Json& json, const ReadSize& read_size) {
  PluginCall call{find_plugin(json), read_arguments(json.at("arguments"), read_size, 0), {}};
  for (const Json& result : json.at("results")) {
    require(result.at("shape").size() <= kMostTensorAxes, "a tensor has too many axes");
    call.results.push_back({read_dtype(result.at("dtype")), {}});
    for (const Json& size : result.at("shape")) call.results.back().shape.push_back(read_size(size));
  }
  return {std::make_shared<const PluginCall>(std::move(call)), json.at("use"), json.at("result")};
}

}  // namespace cupola
