// What the joins of a product with the step after it have in common.
#include "fuse/stages.hpp"

namespace cupola {

std::optional<int> only_result(const Draft& product) {
  const Shape& loops = product.program.loops;
  std::optional<int> result;
  for (const Instruction& here : product.program.code) {
    const bool is_store = here.code == Instruction::Code::Store;
    if (!here.has_effect() || (is_store && here.args[1] >= 0 && result)) continue;
    if (!is_store || result || here.args[1] >= 0 || here.index != dot(axes_of(loops), dense_strides(loops)))
      return std::nullopt;
    result = here.slot;
  }
  return result;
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
