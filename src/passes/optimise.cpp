#include "passes/optimise.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "passes/passes.hpp"
#include "platform/log.hpp"
#include "platform/stopwatch.hpp"

namespace cupola {

Graph optimise(const Graph& original, const Target& target, const Evaluator& evaluator) {
  const Stopwatch stopwatch;
  const auto fold = [&](Graph graph) {
    graph = hoist_broadcasts(graph);
    return simplify(fold_constants(std::move(graph), evaluator));
  };

  // Later passes look for patterns, which need constants to be constants and equal nodes to be one.
  Graph graph = fold(simplify(original));

  // Attention comes before scales are folded, so that it takes its own scale and the weights need not change.
  graph = fold(simplify(recognise_attention(rejoin_slices(graph))));
  graph = simplify_attention(graph);

  // Folding leaves each matmul with at most one bias, which merging can then join.
  // A convolution that becomes a matmul copies its patches anyway, and pads them as it does.
  graph = fold(fold_padding(normalise_matmuls(flatten_convs(graph), target), target));
  graph = fold(fold_scales(graph));
  // A target without matrix units saves as much by Winograd's method.
  if (target.depth_alignment_bytes > 0) graph = fold_upsampling(graph);
  graph = narrow_queries(simplify(narrow_rows(graph)));
  graph = fold(merge_matmuls(simplify(join_products(graph, target)), target));
  if (target.normalises_in_matmul) {
    graph = fold_norms(graph);  // apart, so that the fold holds the only copy of the merged weights, and can free them
    graph = fold(fold_scales(fold(std::move(graph))));
  }

  // Weights are final by now, so each column's scale suits what it will be multiplied by.
  if (!target.keeps_quantise && std::ranges::count(graph.nodes, Prim::Quantise, &Node::prim) > 0) {
    graph = fold(fold_factors(fold(simplify(narrow_products(graph, target)))));
  }

  // Nothing may simplify after this: it arranges for certain tensors to be stored.
  graph = fold_constants(align_depth(graph, target), evaluator);
  verify(graph);
  log(LogLevel::Debug,
      fmt::format("optimised {} nodes to {} in {:.2f} s", original.size(), graph.size(), stopwatch.seconds()));
  return graph;
}

}  // namespace cupola
