// Freezing shares every tensor with the original module.
#pragma once

#include "engine.hpp"

namespace cupola::bridge {

// Copies its attributes and its methods' constants, so that neither module sees a later change to the other.
void copy_tensors(const jit::Module& module);

}  // namespace cupola::bridge
