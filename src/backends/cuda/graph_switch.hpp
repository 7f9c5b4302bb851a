// Whether calls may run as CUDA graphs. This header needs no CUDA header.
#pragma once

#include <atomic>

namespace cupola::cuda {

inline constinit std::atomic<bool> graphs_enabled = true;

}  // namespace cupola::cuda
