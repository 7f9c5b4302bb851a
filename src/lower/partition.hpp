// Divides a program between engines and PyTorch.
//
// Nodes keep their order, so a write happens when eager's does. Only whole tensors pass between steps, never views:
// each step takes its own views of them, so a write shows through every view, whichever side makes it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lower/lower.hpp"

namespace cupola {

struct PartitionOptions {
  int64_t min_block_size = 1;
  std::vector<std::string> torch_executed_ops, torch_executed_modules;
  bool require_full_compilation = false;
  // The model goes on in PyTorch, which may depend on the layout and the aliasing of the results.
  bool is_fragment = false;
  // For a backend that lacks some primitives: why it cannot run the nodes from `first` on, or nothing.
  std::string (*obstacle)(const Graph& graph, NodeId first) = nullptr;
};

struct PartitionStep {
  enum class Kind : uint8_t { Check, Engine, PyTorch };
  struct Output {
    std::string value;
    std::vector<int> order;  // axis i of the engine's output is axis order[i] of the value
  };

  Kind kind;
  std::vector<std::string> nodes;   // for PyTorch to run
  aten::Program program;            // of a check or an engine
  std::vector<std::string> inputs;  // the values that the program's tensor inputs are
  std::vector<Output> outputs;
};

struct Partition {
  std::vector<PartitionStep> steps;            // none where one engine takes the program as it is
  std::map<std::string, std::string> aliases;  // the result of an in-place operator is its target
  std::vector<std::string> written;            // inputs and weights
  std::vector<UnsupportedNode> left;
  std::vector<std::string> unmatched;  // entries of torch_executed_ops and torch_executed_modules
  int compiled_operators = 0, left_operators = 0;
  bool is_only_small = false;  // nothing but its size keeps the program in PyTorch
};

Partition partition(const aten::Program& program, const PartitionOptions& options);

// Throws Unsupported where the options ask that some node run in PyTorch.
void refuse_torch_executed(const aten::Program& program, const PartitionOptions& options);

// What stays in PyTorch, where and why. Empty where nothing does.
std::string summarise(const Partition& partition);

}  // namespace cupola
