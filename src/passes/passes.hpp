// The passes, one to a file. Each keeps the graph's results; optimise.cpp gives their order.
#pragma once

#include "passes/optimise.hpp"

namespace cupola {

// Removes dead code, repeated nodes and exact identities, and turns known indices into index arithmetic.
Graph simplify(const Graph& graph);

// Where constants or attention masks are computed on broadcast operands, computes once and broadcasts the result.
Graph hoist_broadcasts(const Graph& graph);

// Evaluates what depends on no input and no symbol. Views stay views, but weight operands become dense constants.
Graph fold_constants(Graph graph, const Evaluator& evaluator);

// Makes one view of a concatenation of a tensor's evenly spaced slices, as where pixels move into channels.
Graph rejoin_slices(const Graph& graph);

// Replaces matmul, scale, mask, softmax and matmul by Attention.
Graph recognise_attention(const Graph& graph);

// Drops masks that hide nothing, and turns causal masks, scales and repeated heads into attributes and shapes.
Graph simplify_attention(const Graph& graph);

// Makes a 2-D convolution of a 3-D one that acts on each frame apart, or only along time.
Graph flatten_convs(const Graph& graph);

// Makes matmuls of 1x1 convolutions and of batches that share a weight, and has them read their rows in order.
Graph normalise_matmuls(const Graph& graph, const Target& target);

// Makes the zeros that a model puts round a convolution's input part of the convolution's own padding.
Graph fold_padding(const Graph& graph, const Target& target);

// Folds constant scales and shifts of each column of a MatMul or Conv into its weights and one bias.
Graph fold_scales(const Graph& graph);

// Replaces a 3x3 convolution of an image that was doubled by repeating its pixels, with 4/9 of the products.
Graph fold_upsampling(const Graph& graph);

// Makes one matmul of those that multiply the same input by constant weights.
Graph merge_matmuls(const Graph& graph, const Target& target);

// Makes one matmul, on inputs side by side, of two whose results are only added: a block's end and its shortcut.
Graph join_products(const Graph& graph, const Target& target);

// Where only some rows of a result are read, such as one token's, computes only those, as far back as rows stay apart.
Graph narrow_rows(const Graph& graph);

// Where only some queries of an attention are read, attends from only those.
Graph narrow_queries(const Graph& graph);

// Moves a layer or RMS norm into the matmuls that read it, and its scale and shift into their weights and bias.
Graph fold_norms(const Graph& graph);

// Replaces each Quantise by pointwise work and a Saturate, and the products that it marks by narrow ones.
Graph narrow_products(const Graph& graph, const Target& target);

// Moves the constant factors in front of a Saturate back into earlier ones, through sums and ReLUs.
Graph fold_factors(const Graph& graph);

// Rearranges and pads products and attention whose depth is too narrow or ragged for the target's matrix units.
Graph align_depth(const Graph& graph, const Target& target);

}  // namespace cupola
