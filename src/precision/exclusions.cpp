#include <algorithm>
#include <regex>

#include "ir/error.hpp"
#include "lower/names.hpp"
#include "platform/log.hpp"
#include "precision/autocast.hpp"
#include "precision/precision.hpp"

namespace cupola::precision {
namespace {

using Test = std::function<bool(const aten::Node&)>;

Test node_test(const std::string& entry) {
  try {
    return [entry, pattern = std::regex(entry)](const aten::Node& node) {
      return names_module(entry, node) || std::regex_match(node.module, pattern) ||
             std::regex_search(node.name, pattern, std::regex_constants::match_continuous);
    };
  } catch (const std::regex_error&) {
    fail(ErrorKind::InvalidArgument, "autocast_excluded_nodes: '{}' is not a regular expression", entry);
  }
}

// Whether it marked any.
bool mark(aten::Body& body, const Test& test) {
  bool found = false;
  for (aten::Node& node : body.nodes) {
    for (aten::NamedArgument& named : node.arguments) {
      auto* inner = std::get_if<aten::Argument::Subgraph>(&named.argument.value);
      if (inner == nullptr) continue;
      const auto copy = std::make_shared<aten::Body>(**inner);
      found |= mark(*copy, test);
      *inner = copy;
    }
    aten::Node plain{node.name, node.op, node.overload, {}, {}, node.module, node.module_types};
    plain.module = unmarked(node.module);
    if (!test(plain)) continue;
    node.module = plain.module + std::string(kExcludedMark);
    found = true;
  }
  return found;
}

}  // namespace

aten::Program mark_exclusions(aten::Program program, const Settings& settings) {
  const auto exclude = [&](const std::string& entry, const Test& test) {
    if (!mark(program.body, test))
      log(LogLevel::Warning, fmt::format("'{}' is excluded from autocast, but names nothing here", entry));
  };
  for (const std::string& entry : settings.list("autocast_excluded_nodes")) exclude(entry, node_test(entry));
  for (const std::string& entry : settings.list("autocast_excluded_ops")) {
    exclude(entry, [&](const aten::Node& node) { return names_operator(entry, node); });
  }
  return program;
}

}  // namespace cupola::precision
