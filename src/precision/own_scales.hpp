// Models that round their own activations, with PyTorch's fake-quantise or quantise and dequantise operators.
#pragma once

#include "ir/graph.hpp"

namespace cupola::precision {

// Makes a Quantise of each such rounding to eight bits with one constant scale.
Graph recognise_own_scales(const Graph& graph);

// Whether the model rounds the weights of this product too, or stores them in eight bits.
bool has_rounded_weights(const Graph& graph, NodeId product);

}  // namespace cupola::precision
