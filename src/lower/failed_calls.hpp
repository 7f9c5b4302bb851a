// Keeps a call that fails from changing the state.
#pragma once

#include <vector>

#include "ir/builder.hpp"

namespace cupola::lowering {

// Makes the updates of state depend on the assertions, and with `checks_indices` on each index being in range. Rows
// that are written in place heed only what is checked before them, as in eager. Returns the 0-d conditions whose
// failure the caller must make an error.
std::vector<Value> guard_state(Builder& builder, std::vector<Value> assertions, bool checks_indices);

}  // namespace cupola::lowering
