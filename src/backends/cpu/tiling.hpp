// Fixes a program's sizes, and chooses the two axes that its tiles span.
#pragma once

#include <cstdint>
#include <vector>

#include "fuse/group.hpp"

namespace cupola::cpu {

// Vectors run along a tile's columns. Either axis may be outer or inner, or -1 for none.
struct Tiling {
  int row_axis = -1, column_axis = -1;
  int64_t rows = 1, columns = 1;
};

// The program with numbers for its symbols.
Program with_sizes(const Program& program, Sizes sizes);
// Joins neighbouring axes that every index treats as one. The first of each pair is left with extent 1.
void merge_axes(Program& program);
// True where two iterations may write one element, so that they must run in order.
bool writes_may_collide(const Program& program);
Tiling choose_tiling(const Program& program);

// The axes that an index varies along, given those of the instructions that it may name.
uint32_t axes_in(const Expr& index, const std::vector<Placement>& placements);

}  // namespace cupola::cpu
