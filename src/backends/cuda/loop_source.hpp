// The CUDA source of a loop nest.
#pragma once

#include <string>

#include "fuse/group.hpp"

namespace cupola::cuda {

// How a nest is spread over threads. The counts of threads are powers of two.
struct LoopMapping {
  int vector_axis = -1;  // each thread takes `width` neighbours along it; `width` divides its extent
  int width = 1;
  int threads = 128;
  int sharers = 1;  // threads that share the inner axes of one outer position
  // Sharers are neighbouring threads where memory runs along an inner axis. Otherwise outer positions are.
  bool sharers_adjacent = true;
  bool may_unroll = true;  // unrolled rows run faster, and take longer to compile
  int blocks = 1;          // of a cluster, whose sharers all share the same positions
  // Unless this is 0, so many blocks must fit a multiprocessor, and constants are read only when they are needed.
  int resident_blocks = 0;
  // Blocks stay, keep their constants, and ask for the next positions' memory before they work on the present ones.
  bool streams = false;

  int all_sharers() const { return sharers * blocks; }
  // The extents of the loops, with the vector axis counted in vectors.
  Shape loops_of(const Program& program) const;
};

// Defines the kernel "loops", which takes an Operands, for ceil(outer positions * sharers / threads) clusters.
// Where the mapping streams, fewer will do.
std::string loop_source(const Group& group, const LoopMapping& mapping);

}  // namespace cupola::cuda
