// The graphs on either side of a TensorRT plan. To the CUDA backend the plan is one plugin, so it runs with the checks,
// the streams and the state of any engine.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backends/tensorrt/adapter.hpp"
#include "ir/graph.hpp"

namespace cupola::tensorrt {

constexpr std::string_view kPluginName = "tensorrt::plan";
// An int32 output of a plan whose indices come from data: 1 where one was out of range.
constexpr std::string_view kIndexFlag = "index_out_of_range";

// The graph to give to TensorRT, which checks no index. A bad one reads the first element, and sets kIndexFlag.
Graph with_index_flag(const Graph& graph);

// The inputs and outputs of a plan that was built elsewhere, with an empty plugin between them. An output's dynamic
// size is a count, which only TensorRT can work out.
Graph outline_of(std::span<const PlanTensor> tensors);
bool is_outline(const Graph& graph);
// The plugin in an outline. It has no kernel.
std::shared_ptr<const Plugin> empty_plugin();

// A graph with the inputs, outputs and updates of `graph`, which the plan computes. `names` are the plan's for these.
// Throws BadFile where the plan's tensors are not those.
Graph graph_around(const Graph& graph, std::shared_ptr<const Executor> executor, const std::vector<std::string>& names);

}  // namespace cupola::tensorrt
