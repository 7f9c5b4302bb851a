// A graph after layout and fusion: buffers, and the groups that read and write them, in order.
#pragma once

#include <string>
#include <vector>

#include "fuse/group.hpp"

namespace cupola {

struct Buffer {
  enum class Kind : uint8_t { Input, Output, Constant, Temporary };
  Kind kind;
  DType dtype;
  Expr count;
  int index = -1;  // into Graph::inputs (dense in its `order`; an Update writes it) or Graph::outputs (row-major)
  Tensor constant = {};
};

// Several steps may write one buffer: the parts of a concatenation, or a copy and then a scatter.
struct Step {
  Group group;
  std::vector<int> buffers;          // for each slot
  std::vector<std::string> modules;  // where its work came from
};

struct Schedule {
  std::vector<Buffer> buffers;  // fusion leaves some that no step uses
  std::vector<Step> steps;
};

struct FuseOptions {
  bool tf32_matmul = false;
  bool tf32_conv = false;
  bool norm_cores = false;  // the backend takes NormMatMulCore; otherwise the norm is a step of its own
};

// Works on any verified graph, whether or not the passes have run.
Schedule fuse(const Graph& graph, const FuseOptions& options = {});

}  // namespace cupola
