// A plugin's use in the engine file. The file holds its name, and never its code or a path to that.
#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>

#include "ir/graph.hpp"

namespace cupola {

nlohmann::json plugin_to_json(const PluginAttr& attr, const std::function<nlohmann::json(const Expr&)>& write_size);
// Throws Unavailable unless a plugin of that name, version and parameters is registered.
PluginAttr plugin_from_json(const nlohmann::json& json, const std::function<Expr(const nlohmann::json&)>& read_size);

}  // namespace cupola
