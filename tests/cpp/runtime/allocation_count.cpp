// Replaces the global allocator, libcupola's too, with one that counts.
#include <cstdlib>
#include <new>

namespace {
thread_local size_t allocations = 0;
}

namespace cupola::test {
size_t allocations_so_far() { return allocations; }
}  // namespace cupola::test

void* operator new(size_t bytes) {
  ++allocations;
  void* memory = std::malloc(bytes + 1);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept { return std::malloc(bytes + 1); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
