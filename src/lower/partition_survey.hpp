// What the partitioner learns by lowering a program one node at a time: where each node can run, and what aliases what.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "import/aten_graph.hpp"

namespace cupola::lowering {

struct SurveyedNode {
  enum class Role : uint8_t {
    Compiled,
    Repeated,  // a view or a size, which costs nothing: every step that needs it computes it again
    Deferred,  // an assertion that depends on data: PyTorch checks it at its next turn
    Dropped,   // an assertion that the program's guards cover
    PyTorch,
  };

  Role role = Role::Compiled;
  std::string reason;  // why it runs in PyTorch
  std::vector<std::string> reads, results;
  int operators = 0;  // how many it holds that do work
  bool writes = false;
};

struct SurveyedValue {
  struct Type {
    DType dtype;
    Shape shape;
    std::optional<std::vector<int>> order;  // absent unless it is dense in eager
  };

  int producer = -1;         // its node; none for an input or a weight
  std::optional<Type> type;  // of a tensor that an engine can hold
  bool may_change = false;
};

struct Survey {
  std::vector<SurveyedNode> nodes;
  std::map<std::string, SurveyedValue> values;
  std::map<std::string, std::string> aliases;  // `reads` has these resolved
  std::vector<std::string> written;            // inputs and weights
  std::vector<Symbol> symbols;                 // the program's, then those that depend on data
  std::vector<Guard> guards;

  const std::string& resolve(const std::string& value) const;
};

// `requested` gives the user's reason to run a node in PyTorch, or nothing. It is told whether the node does work.
// `obstacle` is as in PartitionOptions.
Survey survey(const aten::Program& program, const std::function<std::string(const aten::Node&, bool)>& requested,
              std::string (*obstacle)(const Graph&, NodeId) = nullptr);

// Whether `size` depends on a symbol after the first `count`.
bool uses_later_symbol(const Expr& size, size_t count);

}  // namespace cupola::lowering
