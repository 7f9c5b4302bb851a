// Makes one kernel of a small write to an input and the independent steps before it. In a decoder those are the
// rotation of the queries and the writes of one key and one value, each far too small to be worth a launch.
#include <algorithm>

#include "fuse/program.hpp"
#include "fuse/stages.hpp"

namespace cupola {
namespace {

constexpr int64_t kMostElements = 1 << 15;
constexpr size_t kMostInstructions = 192;

// How many positions a small pointwise step has; 0 for any other step.
int64_t positions_of(const Draft& step) {
  const Program& program = step.program;
  const Expr count = element_count(program.loops);
  const bool combines = std::ranges::count(program.code, Instruction::Code::Combine, &Instruction::code) > 0;
  if (step.has_core() || step.loop >= 0 || combines || program.outer < program.rank() || !count.is_constant()) return 0;
  return count.constant() <= kMostElements ? count.constant() : 0;
}

bool writes_what_the_other_uses(const Draft& step, const Draft& other) {
  std::vector<int> used = buffers_read(other);
  for (const int buffer : buffers_written(other)) used.push_back(buffer);
  return std::ranges::find_first_of(used, buffers_written(step)) != used.end();
}

bool can_join(const Draft& earlier, const Draft& write, const std::vector<Buffer>& buffers) {
  const int64_t a = positions_of(earlier), b = positions_of(write);
  const auto is_input = [&](int buffer) { return buffers[buffer].kind == Buffer::Kind::Input; };
  return a > 0 && b > 0 && std::max(a, b) % std::min(a, b) == 0 && earlier.phase == write.phase &&
         earlier.program.code.size() + write.program.code.size() <= kMostInstructions &&
         std::ranges::any_of(buffers_written(write), is_input) && !writes_what_the_other_uses(earlier, write) &&
         !writes_what_the_other_uses(write, earlier);
}

// A shorter part repeats along the one loop of `joined`, and stores only the first time.
void append_part(Program& joined, Program part) {
  const Expr position = Expr::axis(0, joined.loops[0]), count = element_count(part.loops);
  change_axes(part, joined.loops, 1, unflatten(mod(position, count), part.loops));
  ProgramWriter writer(joined);
  const int is_first = writer.at_most(position, count - 1);
  writer.append(part.code, [&](const Instruction& store) -> std::optional<int> {
    if (!store.writes()) return std::nullopt;
    return writer.store(store.slot, store.index, store.args[0], writer.both(store.args[1], is_first));
  });
}

}  // namespace

void join_writes(Drafts& drafts) {
  std::vector<Draft> steps;
  for (Draft& step : drafts.steps) {
    if (steps.empty() || !can_join(steps.back(), step, drafts.buffers)) {
      steps.push_back(std::move(step));
      continue;
    }
    Draft& earlier = steps.back();
    Program joined{{std::max(positions_of(earlier), positions_of(step))}, 1, {}};
    append_part(joined, std::move(earlier.program));
    append_part(joined, std::move(step.program));
    normalise_loops(joined);
    earlier.program = std::move(joined);
    earlier.pinned = true;
    for (const std::string& module : step.modules) add_module(earlier, module);
  }
  drafts.steps = std::move(steps);
}

}  // namespace cupola
