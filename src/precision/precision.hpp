// Lowers a model's precision as the settings ask. docs/precision.md describes it for users.
#pragma once

#include "import/aten_graph.hpp"
#include "runtime/engine.hpp"

namespace cupola::precision {

// Notes on the program's nodes which of them autocast_excluded_nodes and autocast_excluded_ops name.
aten::Program mark_exclusions(aten::Program program, const Settings& settings);

// Rewrites the graph, whose weights stay as they are, and adds the report. It runs the model on the settings' device.
// A graph that is `for_onnx` gets only the ranges that TensorRT has.
void lower_precision(Blueprint& blueprint, const Settings& settings, const Progress& progress, bool for_onnx = false);

}  // namespace cupola::precision
