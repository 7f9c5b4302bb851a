// From the ATen graph to the primitive graph.
#pragma once

#include <string>
#include <vector>

#include "import/aten_graph.hpp"
#include "ir/graph.hpp"

namespace cupola {

// Throws Unsupported, listing what `unsupported` finds, where the program cannot be lowered whole.
Graph lower(const aten::Program& program);

struct UnsupportedNode {
  std::string node;  // aten::Node::name
  std::string op;    // "aten.nonzero.default"
  std::string module;
  std::string reason;
};

// Every node that cannot be lowered. A node that merely uses the result of one is listed only if its operator is
// unknown.
std::vector<UnsupportedNode> unsupported(const aten::Program& program);

// One indented line for each operator and reason, each after a line break.
std::string describe(const std::vector<UnsupportedNode>& failures);

struct OperatorFamily {
  std::string name;
  std::vector<std::string> operators;  // "aten::add"; in-place and out= forms are implied
};

std::vector<OperatorFamily> supported_operators();

}  // namespace cupola
