#pragma once

#include "ir/graph.hpp"

namespace cupola::precision {

// Integers have no NaN, so a calibrated INT8 layer would turn one into a number. This makes a call fail instead, where
// the NaN comes from an input. It is looked for once, as early as is sure, and so not in any product.
void refuse_nan_inputs(Graph& graph);

}  // namespace cupola::precision
