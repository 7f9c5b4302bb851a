// Every pass builds a new graph from the old one, node by node.
#pragma once

#include <functional>
#include <vector>

#include "ir/builder.hpp"
#include "passes/match.hpp"

namespace cupola {

class Rewriter {
 public:
  // Gives what stands for a node of the old graph, with its type and shape; or Value{}, to keep the node.
  using Rule = std::function<Value(Rewriter&, NodeRef old)>;

  // New nodes belong to the module of the node that they replace. The result has no dead nodes.
  static Graph run(const Graph& graph, const Rule& rule);
  // For rules that look at a node whose operands are already rewritten.
  static Graph run_on_copies(const Graph& graph, const std::function<Value(Value)>& rule);

  Builder& builder() { return builder_; }
  // What stands for an earlier node of the old graph.
  Value operator[](NodeRef old) { return builder_.at(new_ids_[old.id()]); }

 private:
  explicit Rewriter(const Graph& graph) : old_(graph) {}
  Value copy(NodeRef old);

  const Graph& old_;
  Graph new_;
  Builder builder_{new_};
  std::vector<NodeId> new_ids_;
};

// Inputs always stay.
Graph without_dead_nodes(Graph graph);

}  // namespace cupola
