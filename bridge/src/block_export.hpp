// One block of a specialised graph, in the form in which torch.export gives a program to the core.
#pragma once

#include <map>

#include "term.hpp"

namespace cupola::bridge {

struct BlockExport {
  Program program{nullptr};
  std::vector<jit::Value*> inputs, outputs;   // its tensors, in the order of an engine that runs it whole
  std::map<std::string, jit::Value*> values;  // by their names in the program
  std::map<std::string, jit::Node*> nodes;
};

BlockExport export_block(const Specialised& method, jit::Block* block);

// The node that takes apart the list of tensors that `node` gives, if any. The program has the two as one.
jit::Node* unpacker_of(jit::Node* node);

// The operators on tensors in `block` that the core has no lowering for.
std::set<std::string> unknown_operators(jit::Block* block);

}  // namespace cupola::bridge
