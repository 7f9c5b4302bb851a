// The C interface to what holds for the whole process.
#include "cupola/process.h"

#include "api/support.hpp"
#include "backends/cuda/graph_switch.hpp"
#include "platform/cache.hpp"
#include "platform/shared_library.hpp"
#include "platform/system.hpp"

using namespace cupola;       // NOLINT(google-build-using-namespace)
using namespace cupola::api;  // NOLINT(google-build-using-namespace)

cupola_status cupola_library_path(cupola_write_fn write, void* user) {
  return guarded([&] { deliver(to_utf8(own_binary_path()), write, user); });
}

cupola_status cupola_cache_directory(cupola_write_fn write, void* user) {
  return guarded([&] { deliver(to_utf8(cache_directory()), write, user); });
}

void cupola_set_cuda_graphs(int32_t enabled) { cuda::graphs_enabled = enabled != 0; }

int32_t cupola_get_cuda_graphs() { return cuda::graphs_enabled ? 1 : 0; }
