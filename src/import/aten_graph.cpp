#include "import/aten_graph.hpp"

namespace cupola::aten {

std::string display_name(const Node& node) {
  std::string name = node.op;
  if (const size_t colons = name.find("::"); colons != std::string::npos) name.replace(colons, 2, ".");
  if (node.op.starts_with("operator::") || node.op.starts_with("higher_order::")) return name;
  return name + "." + (node.overload.empty() ? "default" : node.overload);
}

}  // namespace cupola::aten
