#include "ir/plugin.hpp"

#include <fmt/format.h>

namespace cupola {
namespace {

using Kind = PluginArgument::Kind;

void for_each_integer(std::span<const PluginArgument> arguments, const std::function<void(const Expr&)>& visit) {
  for (const PluginArgument& argument : arguments) {
    visit(argument.integer);
    for_each_integer(argument.items, visit);
  }
}

std::string text_of(std::span<const PluginArgument> arguments) {
  std::vector<std::string> words;
  for (const PluginArgument& argument : arguments) {
    switch (argument.kind) {
      case Kind::Absent: words.emplace_back("default"); break;
      case Kind::None: words.emplace_back("none"); break;
      case Kind::Tensor: words.emplace_back("tensor"); break;
      case Kind::Bool: words.push_back("bool " + to_string(argument.integer)); break;
      case Kind::Integer: words.push_back(to_string(argument.integer)); break;
      case Kind::Float: words.push_back(fmt::format("float {}", argument.real)); break;
      case Kind::Text: words.push_back(fmt::format("{:?}", argument.text)); break;
      case Kind::Type: words.emplace_back(name_of(argument.dtype)); break;
      case Kind::List: words.push_back(text_of(argument.items)); break;
    }
  }
  return fmt::format("({})", fmt::join(words, ", "));
}

}  // namespace

size_t count_tensors(std::span<const PluginArgument> arguments) {
  size_t count = 0;
  for (const PluginArgument& argument : arguments) {
    count += argument.kind == Kind::Tensor ? 1 : count_tensors(argument.items);
  }
  return count;
}

void for_each_size(const PluginCall& call, const std::function<void(const Expr&)>& visit) {
  for_each_integer(call.arguments, visit);
  for (const PluginResult& result : call.results) {
    for (const Expr& size : result.shape) visit(size);
  }
}

std::string to_string(const PluginCall& call) {
  std::string text =
      fmt::format("{} version {} {} ->", call.plugin->name, call.plugin->version, text_of(call.arguments));
  for (const auto& [dtype, shape] : call.results) {
    text += fmt::format(" {}{}", name_of(dtype), to_string(std::span(shape)));
  }
  return text;
}

}  // namespace cupola
