// Finds TensorRT's libraries. This needs none of its headers, so every build can say what is installed.
#pragma once

#include <string_view>

#include "backends/cuda/backend.hpp"
#include "backends/cuda/libraries.hpp"

namespace cupola::tensorrt {

// The TensorRT that this build can use. Throws Unavailable, with what is missing and where it looked.
const SharedLibrary& library();
// Another of its libraries, such as "nvonnxparser", from beside it if it is there.
SharedLibrary companion(std::string_view stem);

// For `cupola doctor`. Never throws.
Finding diagnose();

}  // namespace cupola::tensorrt
