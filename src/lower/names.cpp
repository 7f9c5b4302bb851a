#include "lower/names.hpp"

#include <algorithm>

namespace cupola {
namespace {

bool is_within(std::string_view name, std::string_view prefix) {
  return name.starts_with(prefix) && (name.size() == prefix.size() || name[prefix.size()] == '.');
}

}  // namespace

bool names_operator(std::string entry, const aten::Node& node) {
  constexpr std::string_view kPrefix = "torch.ops.";
  if (entry.starts_with(kPrefix)) entry.erase(0, kPrefix.size());
  if (const size_t colons = entry.find("::"); colons != std::string::npos) entry.replace(colons, 2, ".");
  aten::Node functional{.op = node.op, .overload = node.overload};
  if (functional.op.ends_with('_')) functional.op.pop_back();
  return is_within(display_name(node), entry) || is_within(display_name(functional), entry);
}

bool names_module(const std::string& entry, const aten::Node& node) {
  const auto is_class = [&](const std::string& type) { return type == entry || type.ends_with("." + entry); };
  return is_within(node.module, entry) || std::ranges::any_of(node.module_types, is_class);
}

}  // namespace cupola
