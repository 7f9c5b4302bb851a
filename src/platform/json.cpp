#include "platform/json.hpp"

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace cupola {

nlohmann::json parse_json(std::string_view text) {
  using Json = nlohmann::json;
  if (text.size() > kLargestJson) throw Json::out_of_range::create(408, "it is larger than 1 GiB", nullptr);
  // Parsing and destruction do not recurse. The parser's own callback could count, but takes quadratic time.
  Json root = Json::parse(text);
  std::vector<std::pair<const Json*, int>> pending = {{&root, 1}};
  while (!pending.empty()) {
    const auto [value, depth] = pending.back();
    pending.pop_back();
    if (depth > kDeepestJson) {
      const std::string fault = "it is nested more than " + std::to_string(kDeepestJson) + " levels deep";
      throw Json::out_of_range::create(408, fault, nullptr);
    }
    for (const Json& child : *value) {
      if (child.is_structured()) pending.emplace_back(&child, depth + 1);
    }
  }
  return root;
}

}  // namespace cupola
