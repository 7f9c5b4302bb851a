// Tells whether two exports of a model differ only in how they are written.
#pragma once

#include "ir/graph.hpp"

namespace cupola {

// True only where the two give the same outputs and updates for all inputs and weights. They must share symbols.
bool compute_the_same(const Graph& a, const Graph& b);

}  // namespace cupola
