// What the joins of a product with the step after it have in common.
#include "fuse/program.hpp"
#include "fuse/stages.hpp"

namespace cupola {

std::optional<int> only_result(const Draft& product) {
  const Instruction* store = only_store(product.program);
  const Shape& loops = product.program.loops;
  if (store == nullptr || store->index != dot(axes_of(loops), dense_strides(loops))) return std::nullopt;
  return store->slot;
}

void join_neighbours(Drafts& drafts, Join join, const JoinRule& rule) {
  const std::vector<int> readers = count_readers(drafts);
  std::vector<Draft> steps;
  for (Draft& step : drafts.steps) {
    const bool both_plain = !steps.empty() && steps.back().before.empty() && step.before.empty();
    std::optional<Draft> joined = both_plain ? rule(steps.back(), step) : std::nullopt;
    if (!joined) {
      steps.push_back(std::move(step));
      continue;
    }
    const int between = only_result(steps.back()).value();
    if (readers[between] == 1 && drafts.buffers[between].kind == Buffer::Kind::Temporary) joined->scratch = between;
    joined->join = join;
    joined->modules = steps.back().modules;
    for (const std::string& module : step.modules) add_module(*joined, module);
    joined->before = {std::move(steps.back())};
    steps.back() = std::move(*joined);
  }
  drafts.steps = std::move(steps);
}

}  // namespace cupola
