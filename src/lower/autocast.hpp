// torch.autocast regions, which an export keeps without the casts that they stand for.
#pragma once

#include "lower/call.hpp"

namespace cupola::lowering {

// Casts the call's tensors as a region that lowers precision to `low` does on this device ("cpu" or "cuda").
void apply_autocast(Call& call, DType low, Name device);

}  // namespace cupola::lowering
