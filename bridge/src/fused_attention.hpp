// PyTorch's fused attention operators, which only TorchScript records.
#pragma once

#include "engine.hpp"

namespace cupola::bridge {

bool is_fused_attention(const jit::Node* node);
// A copy of the graph in which ordinary operators do their work, wherever they have no mask and no nested tensor.
std::shared_ptr<jit::Graph> without_fused_attention(jit::Graph& graph);

}  // namespace cupola::bridge
