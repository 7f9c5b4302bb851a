// Puts engines in the place of a specialised graph's nodes.
#pragma once

#include "spec.hpp"
#include "term.hpp"

namespace cupola::bridge {

// The engines become attributes of `module`.
void insert_engines(Specialised& method, jit::Module& module, const Job& job, const Settings& settings,
                    c10::Device device);

}  // namespace cupola::bridge
