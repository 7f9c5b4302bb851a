// Graphs that hold more than one of a model's branches on sizes. See Graph::alternatives.
#pragma once

#include <optional>
#include <span>

#include "ir/graph.hpp"

namespace cupola {

// Whether the sizes lie in the symbols' ranges and meet the guards.
bool admits(std::span<const Symbol> symbols, std::span<const Guard> guards, Sizes sizes);

// Whether a call at these sizes sees the same inputs and outputs in both graphs.
bool have_one_signature(const Graph& a, const Graph& b, Sizes sizes);

// The alternative that runs a call. None where the graph itself does, or nothing does.
std::optional<size_t> alternative_for(const Graph& graph, Sizes sizes);

}  // namespace cupola
