// The cache, through the planner that reads it. Whatever an entry holds, the plan must be built.
#include <array>
#include <filesystem>
#include <vector>

#include "fuzz/readers.hpp"
#include "ir/builder.hpp"
#include "plan/fake_backend.hpp"
#include "plan/plan.hpp"
#include "platform/cache.hpp"
#include "temporary_folder.hpp"

namespace cupola::test {
namespace {

// Tunes a static group and a dynamic one, and says how many timings that took.
int timings_to_plan(const TemporaryFolder& cache, bool writes) {
  constexpr int64_t kWidth = 4;
  const Tensor weight = Tensor::allocate(DType::F32, {kWidth});
  for (int64_t i = 0; i < kWidth; ++i) weight.set(i, 2.0);
  Graph graph;
  Builder builder(graph);
  for (const Shape& shape : {Shape{kWidth}, Shape{builder.symbol({"n", 1, 64, 4}), kWidth}}) {
    const std::string rank = std::to_string(shape.size());
    const Value x = builder.input("x" + rank, DType::F32, shape);
    builder.output("y" + rank, x * builder.constant(weight));
  }
  FakeBackend backend;
  backend.scripts = {
      {.name = "first", .seconds = 9}, {.name = "small", .best_size = 2}, {.name = "large", .best_size = 32}};
  PlanOptions options;
  options.tuning = Tuning::Groups;
  options.symbols = graph.symbols;
  options.write_cache = writes;
  options.cache_directory = to_utf8(cache.path());
  const Plan plan(fuse(graph), backend, graph.size_hints(), options);
  for (const int64_t size : {1, 64}) plan.bind(std::array{size});
  return backend.timings;
}

}  // namespace

// Each entry is first the bytes themselves, and then the bytes under a good seal. True where that spares some tuning.
bool accepts_cache_entry(std::string_view bytes) {
  static const TemporaryFolder cache;
  static const int timings_from_cold = timings_to_plan(cache, /*writes=*/true);
  {
    const CacheScope scope({.directory = cache.path()});
    overwrite(cache / "tuning" / (hash_text("key") + ".cupola-cache"), bytes);
    read_cache("tuning", "key");
  }
  for (const auto& entry : std::filesystem::directory_iterator(cache / "tuning")) {
    overwrite(entry.path(), hash_text(to_utf8(entry.path().stem()) + hash_text(bytes)).append(bytes));
  }
  return timings_to_plan(cache, /*writes=*/false) < timings_from_cold;
}

}  // namespace cupola::test
