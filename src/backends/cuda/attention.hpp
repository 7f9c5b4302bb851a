// What the attention tactics share.
#pragma once

#include "backends/cuda/tactics.hpp"
#include "backends/cuda/template_kernel.hpp"

namespace cupola::cuda {

// The settings that kernels/softmax.cuh reads, and the operands. `single_step` promises that one step sees every key.
TemplateConfig attention_config(const Group& group, bool single_step);
// How many blocks there are where each takes `rows` queries of one head.
Expr query_blocks(const AttentionCore& core, int rows);

}  // namespace cupola::cuda
