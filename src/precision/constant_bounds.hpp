// Measures what a graph computes from constants alone, which is far tighter than reasoning about it.
#pragma once

#include <map>
#include <vector>

#include "precision/bounds.hpp"
#include "precision/trial.hpp"

namespace cupola::precision {

struct Product {
  NodeId node;
  WeightSums weights;
};

struct ConstantBounds {
  std::map<NodeId, Bounds> values;
  // By product, and by each node that scales a product's columns, as a batch norm does. The sums include the scales,
  // since the largest scale usually goes with the smallest weights.
  std::map<NodeId, Product> products;
};

// Of the constants that the `wanted` nodes read.
ConstantBounds measure_constants(const Graph& graph, const std::vector<bool>& wanted, const Bench& bench);

}  // namespace cupola::precision
