// The C interface to an engine's random numbers.
#include "api/support.hpp"
#include "cupola/model.h"

using namespace cupola;       // NOLINT(google-build-using-namespace)
using namespace cupola::api;  // NOLINT(google-build-using-namespace)

int32_t cupola_engine_is_random(const cupola_engine* engine) {
  return engine != nullptr && is_random(engine->model->method(engine->method).outline) ? 1 : 0;
}

cupola_status cupola_engine_seed(const cupola_engine* engine, uint64_t seed, void* stream) {
  return guarded([&] {
    if (cupola_engine_is_random(required(engine, "engine")) == 0) return;
    // The count goes up by one with each call, so neighbouring seeds must lie far apart.
    constexpr uint64_t kSpread = 0x9e3779b97f4a7c15;
    constexpr int kUnusedBits = 24;  // which number the draws within a call
    engine->state->seed(engine->model->method(engine->method).outline, seed * kSpread >> kUnusedBits, stream);
  });
}
