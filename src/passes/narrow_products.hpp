#pragma once

#include <vector>

#include "ir/graph.hpp"

namespace cupola {

// The nodes whose one use is to be quantised, after nothing but pointwise work. narrow_products leaves them in F32.
std::vector<bool> leading_to_quantise(const Graph& graph, const std::vector<int>& uses);

}  // namespace cupola
