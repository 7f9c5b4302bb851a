#include "ir/alternatives.hpp"

#include <algorithm>

namespace cupola {
namespace {

bool is_written(const Graph& graph, size_t input) {
  return std::ranges::count(graph.updates, static_cast<int>(input), &Update::input) > 0;
}

}  // namespace

bool admits(std::span<const Symbol> symbols, std::span<const Guard> guards, Sizes sizes) {
  const auto is_within = [](const Symbol& symbol, int64_t size) { return size >= symbol.min && size <= symbol.max; };
  return std::ranges::equal(symbols, sizes, is_within) &&
         std::ranges::all_of(guards, [&](const Guard& guard) { return evaluate(guard.must_be_zero, sizes) == 0; });
}

bool have_one_signature(const Graph& a, const Graph& b, Sizes sizes) {
  const auto same_size = [&](const Expr& x, const Expr& y) { return evaluate(x, sizes) == evaluate(y, sizes); };
  const auto same_tensor = [&](NodeId x, NodeId y) {
    return a[x].dtype == b[y].dtype && std::ranges::equal(a[x].shape, b[y].shape, same_size);
  };
  const auto same_input = [&](const GraphInput& x, const GraphInput& y) {
    const size_t position = &x - a.inputs.data();
    return same_tensor(x.node, y.node) && x.order == y.order &&
           x.initial_state.has_value() == y.initial_state.has_value() &&
           (x.initial_state || is_written(a, position) == is_written(b, position));
  };
  const auto same_output = [&](const GraphOutput& x, const GraphOutput& y) {
    return !x.symbol && !y.symbol && same_tensor(x.node, y.node);
  };
  return std::ranges::equal(a.inputs, b.inputs, same_input) && std::ranges::equal(a.outputs, b.outputs, same_output);
}

std::optional<size_t> alternative_for(const Graph& graph, Sizes sizes) {
  if (graph.alternatives.empty() || admits(graph.symbols, graph.guards, sizes)) return std::nullopt;
  for (size_t i = 0; i < graph.alternatives.size(); ++i) {
    const Graph& other = graph.alternatives[i];
    if (admits(other.symbols, other.guards, sizes) && have_one_signature(graph, other, sizes)) return i;
  }
  return std::nullopt;
}

}  // namespace cupola
