// The primitive graph as an ONNX model, in the operators that TensorRT's parser documents.
#pragma once

#include <string>
#include <vector>

#include "ir/graph.hpp"
#include "onnx/model.hpp"
#include "passes/optimise.hpp"

namespace cupola::onnx {

// For the first so many. An empty one keeps the graph's.
struct Names {
  std::vector<std::string> inputs, outputs;
};

// A model may draw numbers that nothing uses, as a dropped layer's test does. Their state need not be in its file.
Graph without_idle_random_state(Graph graph);

// Those of the model's inputs and then its outputs. No two are the same.
std::vector<std::string> port_names(const Graph& graph, const Names& given);

// The model takes all of the graph's inputs, the state too. It gives the graph's outputs, and then the new value of
// each input that is updated. Throws Unsupported, with what and where, for a graph that it cannot express.
Model export_graph(const Graph& graph, const Evaluator& evaluator, const Names& names = {});

}  // namespace cupola::onnx
