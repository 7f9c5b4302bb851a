#include "platform/pages.hpp"

#include <memory>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace cupola {

void prefer_large_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  constexpr size_t kLargePage = size_t{2} << 20;
  if (std::align(kLargePage, kLargePage, data, bytes)) madvise(data, bytes / kLargePage * kLargePage, MADV_HUGEPAGE);
#endif
}

}  // namespace cupola
