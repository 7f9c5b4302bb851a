#pragma once

#include "ir/graph.hpp"

namespace cupola {

// The part of normalise_matmuls that leaves convolutions as they are.
Graph order_matmul_rows(const Graph& graph);

}  // namespace cupola
