// Turns the nodes between stored values into scalar code.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "fuse/program.hpp"
#include "fuse/stages.hpp"

namespace cupola {

// Where a stored value lies.
struct Location {
  int buffer = -1;
  std::vector<Expr> strides;
};

// Writes one step's program. Nodes that have a location are loaded, and the others are computed in place.
class Inliner {
 public:
  Inliner(const Graph& graph, const std::vector<Location>& locations, Draft& step)
      : graph_(graph), locations_(locations), step_(step), writer_(step.program) {}

  ProgramWriter& writer() { return writer_; }
  // The instruction that gives one element of a node.
  int element(NodeId id, const IndexMap& position);

  // The index map of a gather or scatter at `position`. An index out of range is reported and replaced by 0.
  struct Resolved {
    IndexMap index;
    int in_range = -1;
  };
  Resolved resolve(const IndexMap& map, std::span<const NodeId> indices, const IndexMap& position);

 private:
  int compute(const Node& node, const IndexMap& position);
  int pointwise(const Node& node, const IndexMap& position);
  int gather(const Node& node, const IndexMap& position);
  int concat(const Node& node, const IndexMap& position);

  const Graph& graph_;
  const std::vector<Location>& locations_;
  Draft& step_;
  ProgramWriter writer_;
  std::multimap<NodeId, std::pair<IndexMap, int>> known_;
};

}  // namespace cupola
