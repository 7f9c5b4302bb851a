// Runs a frozen graph on example inputs. What is the same for all inputs is folded, and the rest is written down.
#pragma once

#include <torch/csrc/jit/ir/alias_analysis.h>

#include "term.hpp"

namespace cupola::bridge {

class Evaluator {
 public:
  // `self` is the module, where nothing but this method can change its attributes, and otherwise None.
  Evaluator(const std::shared_ptr<jit::Graph>& source, c10::IValue self, Specialised& out)
      : aliases_(source), self_(std::move(self)), out_(out) {}

  Terms run(jit::Block* block, const Terms& arguments);

 private:
  TermRef term_of(jit::Value* value) const;
  Terms evaluate(jit::Node* node, const Terms& inputs);

  // control_flow.cpp
  Terms branch(jit::Node* node, const TermRef& condition);
  Terms loop(jit::Node* node, Terms inputs);
  Terms keep_loop(jit::Node* node, const Terms& inputs);
  jit::Node* start_control_flow(jit::Node* node, const Terms& inputs);
  Terms run_inside(jit::Block* source, jit::Block* target, const Terms& arguments);
  void require(const TermRef& condition, bool expected, jit::Node* source, const std::string& meaning);

  // folding.cpp. Each gives nothing for a node that it cannot fold.
  std::optional<Terms> fold_container(jit::Node* node, const Terms& inputs);
  TermRef fold_query(jit::Node* node, const Terms& inputs);
  TermRef number_in_result(jit::Node* node, const Terms& inputs);
  TermRef size_of(const TermRef& tensor, int64_t axis);
  TermRef compute(c10::Symbol op, const Terms& numbers);

  // evaluator.cpp
  TermRef attribute(jit::Node* node, const Term& owner);
  void refuse_writes_to_attributes(jit::Node* node, const Terms& inputs) const;
  void require_same_rank(jit::Node* node, const Terms& inputs);
  Terms apply(jit::Node* node, const Terms& inputs);
  std::optional<jit::Stack> run_on_examples(jit::Node* node, const Terms& inputs) const;
  TermRef unpack(jit::Value* list, const c10::IValue& example, Varies varies);

  jit::AliasDb aliases_;
  c10::IValue self_;
  std::vector<std::pair<std::string, at::Tensor>> unfrozen_;  // attributes that were read as constants
  Specialised& out_;
  std::unordered_map<jit::Value*, TermRef> terms_;
  int depth_ = 0;  // of blocks that may not run
};

}  // namespace cupola::bridge
