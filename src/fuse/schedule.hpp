// A graph after layout and fusion: buffers, and the groups that read and write them, in order.
#pragma once

#include <string>
#include <vector>

#include "fuse/group.hpp"

namespace cupola {

struct Buffer {
  // In trip t of a loop, a Slice is the elements of the temporary `index` from (t + lead) * slice_stride onwards.
  enum class Kind : uint8_t { Input, Output, Constant, Temporary, Slice };
  Kind kind;
  DType dtype;
  Expr count;
  int index = -1;  // into Graph::inputs (dense in its `order`; an Update writes it) or Graph::outputs (row-major)
  Tensor constant = {};
  int lead = 0;
};

// The elements from one slice to the next, which keep each at a multiple of 16 bytes.
Expr slice_stride(DType dtype, const Expr& count);
// The buffer that `id` is a slice of, or else `id`.
int whole_buffer(std::span<const Buffer> buffers, int id);

// Several steps may write one buffer: the parts of a concatenation, or a copy and then a scatter.
struct Step {
  Group group;
  std::vector<int> buffers;          // for each slot
  std::vector<std::string> modules;  // where its work came from
  int loop = -1;  // into Schedule::trips. A loop's steps are neighbours, and each trip runs them all in order
  int phase = 0;
  int wave = -1;  // neighbours with the same one, unless it is -1, are independent, and may run at the same time
};

// When this phase has run, the output buffer with this index holds the symbol's value. Only later phases use that.
struct Count {
  int phase, output, symbol;
};

struct Schedule {
  std::vector<Buffer> buffers;  // fusion leaves some that no step uses
  std::vector<Step> steps;
  std::vector<Expr> trips;  // for each loop
  // In order of phase. The caller's outputs are written in the last one. A value that outlives its phase is in an
  // Output buffer too, whose index comes after those of the graph.
  std::vector<Count> counts;

  int last_phase() const { return counts.empty() ? 0 : counts.back().phase + 1; }
};

struct FuseOptions {
  bool tf32_matmul = false;
  bool tf32_conv = false;
  bool norm_cores = false;   // the backend takes NormMatMulCore; otherwise the norm is a step of its own
  bool pairs = false;        // it takes products with a pair_distance
  bool stages = false;       // it takes every Join but recurrences, and products whose stores have conditions
  bool waves = false;        // it runs small steps side by side
  bool images = false;       // a Conv for which is_image holds may have its channels apart
  bool recurrences = false;  // it takes groups with trips
};

// Whether it is a plain 2-D convolution of up to four channels.
bool is_image(const Shape& x, const ConvAttr& conv);

// Works on any verified graph, whether or not the passes have run.
Schedule fuse(const Graph& graph, const FuseOptions& options = {});

}  // namespace cupola
