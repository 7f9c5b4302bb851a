// Advice to the operating system about memory.
#pragma once

#include <cstddef>

namespace cupola {

// Asks for large pages in as much of the range as they fit. They make first use, and every later pass, cheaper.
void prefer_large_pages(void* data, size_t bytes);

}  // namespace cupola
