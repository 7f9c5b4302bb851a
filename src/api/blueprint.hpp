#pragma once

#include "api/support.hpp"

namespace cupola::api {

// What cupola_compile would build an engine from, for TensorRT.
Blueprint blueprint_of(const cupola_program* program, const cupola_compile_options* options);

}  // namespace cupola::api
