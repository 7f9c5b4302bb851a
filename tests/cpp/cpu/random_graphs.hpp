// Graphs that mix views, reductions and indexing at random, on whole numbers so that every result is exact.
#pragma once

#include "cases/cases.hpp"

namespace cupola::testing {

void define_random_graph(Model& model, uint32_t seed);
// Branching layers with gates, rotary embeddings, caches and excitations, in forms that fuse and forms that nearly do.
void define_random_layers(Model& model, uint32_t seed);
// With a bias, an ending and a NaN. Unlike the others, its results are not exact.
void define_random_convolution(Model& model, uint32_t seed);

}  // namespace cupola::testing
