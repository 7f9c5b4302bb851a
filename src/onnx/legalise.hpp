#pragma once

#include "ir/graph.hpp"

namespace cupola::onnx {

// Spells out the operations that ONNX lacks, or that TensorRT lacks for their type, and makes explicit the float32
// arithmetic that primitives do on halves. Afterwards uint8 values are only moved and cast.
Graph legalise(const Graph& graph);

}  // namespace cupola::onnx
