// Runs ATen nodes on symbolic tensors, which builds the primitive graph.
#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include "lower/lower.hpp"
#include "lower/table.hpp"

namespace cupola::lowering {

void for_each_ref(const aten::Argument& argument, const std::function<void(const std::string&)>& visit);

// The names of one body.
struct Scope {
  const aten::Body& body;
  std::unordered_map<std::string, Item> items;
  std::set<std::string> lost;  // the results of nodes that could not be lowered

  // The order of a value's axes in eager's memory: the recorded one, or else `otherwise`.
  std::optional<std::vector<int>> order_of(const std::string& name, std::vector<int> otherwise = {}) const;
  Item evaluate(const aten::Argument& argument) const;
};

struct Converter;

class Interpreter {
 public:
  Interpreter(Builder& builder, std::string device) : builder_(builder), device_(std::move(device)) {}

  // A node that fails is noted, and the rest still run, so that one pass finds every fault.
  void run(Scope& scope);
  const std::vector<UnsupportedNode>& failures() const { return failures_; }
  // The count of calls that random operators draw from, as an Input node. Empty where there are none.
  Value random_state() const { return random_state_; }
  // The conditions, on the contents of tensors, that the model asserts. Each is a 0-d Bool.
  const std::vector<Value>& assertions() const { return assertions_; }

 private:
  void run_operator(const aten::Node& node, Scope& scope);
  void run_region(const aten::Node& node, Scope& scope);
  // The results of torch.cond, or nothing where a node of a branch could not be lowered.
  std::optional<Item> run_branches(const aten::Node& node, const Scope& scope);
  Item run_converter(const Converter& converter, const aten::Node& node, const Scope& scope);
  Value next_random_key();

  Builder& builder_;
  std::string device_;
  std::optional<DType> autocast_;
  Value random_state_;
  int64_t random_uses_ = 0;
  std::vector<Value> assertions_;
  std::vector<UnsupportedNode> failures_;
};

}  // namespace cupola::lowering
