// Engines whose work is a TensorRT plan. The blueprint keeps the plan beside the graph.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "runtime/engine.hpp"

namespace cupola {

constexpr std::string_view kTensorRt = "tensorrt";

// Throws where the settings ask for TensorRT and it is missing, or for a DLA without it.
void check_tensorrt_settings(const Settings& settings);
// Why TensorRT cannot run the nodes from `first` on. Empty where it can.
std::string tensorrt_obstacle(const Graph& graph, NodeId first);

// The graph that runs the blueprint's plan, which is built first unless it has one that fits. Nothing where neither the
// settings nor the blueprint ask for TensorRT.
std::optional<Graph> tensorrt_graph(Blueprint& blueprint, const Settings& settings, Device device,
                                    const Progress& progress);

// Null for an engine of another backend.
const std::string* tensorrt_plan_of(const Engine& engine);
std::string backend_name_of(const Engine& engine);

// An engine file, or a bare TensorRT plan.
Blueprint read_engine_or_plan(const MappedFile& file, std::string_view name, const Settings& settings);

}  // namespace cupola
