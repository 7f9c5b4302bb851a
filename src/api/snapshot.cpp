// The C interface to a sequence's state, as bytes.
#include "cupola/snapshot.h"

#include <numeric>

#include "api/support.hpp"
#include "runtime/state.hpp"

using namespace cupola;       // NOLINT(google-build-using-namespace)
using namespace cupola::api;  // NOLINT(google-build-using-namespace)

namespace {

std::vector<size_t> buffer_sizes(const cupola_engine* handle) {
  const std::shared_ptr<const Engine> engine = required(handle, "engine")->engine();
  std::vector<size_t> sizes;
  for (const GraphInput& input : engine->blueprint().graph.inputs) {
    if (input.initial_state) sizes.push_back(input.initial_state->bytes());
  }
  return sizes;
}

// Calls `visit` with each buffer's address and size, once the calls made so far have finished.
template <class Visit>
void for_each_buffer(const cupola_engine& handle, const std::vector<size_t>& sizes, const Visit& visit) {
  if (sizes.empty()) return;
  const State::Turn turn(*handle.state, nullptr);
  handle.model->backend().synchronize(nullptr);
  for (size_t i = 0; i < sizes.size(); ++i) visit(handle.state->addresses()[i], sizes[i]);
}

}  // namespace

cupola_status cupola_engine_get_state(const cupola_engine* engine, cupola_write_fn write, void* user) {
  return guarded([&] {
    const std::vector<size_t> sizes = buffer_sizes(engine);
    for_each_buffer(*engine, sizes, [&](const void* address, size_t size) {
      std::string bytes(size, '\0');
      engine->model->backend().download(bytes.data(), address, size);
      deliver(bytes, write, user);
    });
  });
}

cupola_status cupola_engine_set_state(const cupola_engine* engine, const void* bytes, size_t size) {
  return guarded([&] {
    const std::vector<size_t> sizes = buffer_sizes(engine);
    if (const size_t expected = std::accumulate(sizes.begin(), sizes.end(), size_t{0}); size != expected) {
      fail(ErrorKind::InvalidArgument, "the engine's state has {} bytes, not {}", expected, size);
    }
    const std::byte* next = required(static_cast<const std::byte*>(bytes), size, "bytes").data();
    for_each_buffer(*engine, sizes, [&](void* address, size_t count) {
      engine->model->backend().upload(address, next, count);
      next += count;
    });
  });
}

size_t cupola_engine_method_index(const cupola_engine* engine) { return engine != nullptr ? engine->method : 0; }
