// NVRTC, opened at run time.
#pragma once

#include <string>

#include "backends/cuda/libraries.hpp"

namespace cupola::cuda {

// Throws Unavailable where it cannot be opened.
const LibraryInfo& nvrtc_info();

// A cubin for `arch`, or PTX for the driver to finish where this NVRTC is older than the GPU. Nothing is cached.
std::string run_nvrtc(const std::string& source, const std::string& entry, int arch);

}  // namespace cupola::cuda
