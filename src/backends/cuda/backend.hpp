// The CUDA backend, as the rest of the library sees it. This header needs no CUDA header.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "fuse/schedule.hpp"
#include "plan/backend.hpp"
#include "platform/libraries.hpp"

namespace cupola::cuda {

constexpr Target target_for(int arch) {
  return {.depth_alignment_bytes = 16,
          .prefers_even_padding = true,
          .normalises_in_matmul = arch == 90,
          .convolves_images = arch == 90,
          .pairs_columns = arch == 90,
          .fuses_stages = arch == 90,
          .fuses_recurrences = arch == 90,
          .runs_side_by_side = true,
          .multiplies_fp8 = arch >= 89,
          .saturates_attention = true};
}

// How many GPUs the driver shows; 0 where there is no driver. It makes no context and never throws.
int device_count();
// True where that GPU exists and is new enough. As cheap as device_count.
bool has_usable_gpu(int ordinal = 0);

// Throws Unavailable, with the cause and the remedy, where the GPU cannot be used.
std::shared_ptr<Backend> make_backend(int ordinal);

// Opens every library. Never throws.
std::vector<Finding> diagnose();

// Builds our own tactics for each distinct group of the schedule, for a GPU of `arch` (75, 87, 90, 120...) that need
// not be there. `per_family` limits how many each family builds for one group; 0 is all. Returns how many were built.
// A kernel that does not compile throws, with the compiler's log.
int build_without_device(const Schedule& schedule, Sizes hints, int arch, int per_family = 0);

// A compiled kernel. The key names its source and architecture, so one that does not fit is never used.
struct Binary {
  std::string key;
  std::string image;
};
// What these kernels run, each once. Kernels of other backends add nothing.
std::vector<Binary> export_binaries(std::span<const Kernel* const> kernels);
// After this, building the same tactics needs no compiler. It needs no GPU.
void preload_binaries(std::vector<Binary> binaries);

}  // namespace cupola::cuda
