// Chooses how loop nests are spread over threads.
#include <algorithm>
#include <bit>

#include "backends/cuda/codegen.hpp"
#include "backends/cuda/loop_source.hpp"
#include "backends/cuda/tactics.hpp"
#include "fuse/program.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

class LoopKernel final : public CudaKernel {
 public:
  LoopKernel(const Gpu& gpu, Group group, const LoopMapping& mapping)
      : group_(std::move(group)),
        function_(compile(gpu, loop_source(group_, mapping), "loops")),
        threads_(mapping.threads),
        cluster_(mapping.blocks) {
    const Shape loops = mapping.loops_of(group_.program);
    blocks_ = ceil_div(element_count(std::span(loops).first(group_.program.outer)), mapping.threads / mapping.sharers) *
              mapping.blocks;
    if (mapping.streams) blocks_ = min(blocks_, gpu.multiprocessors * mapping.resident_blocks);
  }

  bool may_overwrite(int written_slot, int read_slot) const override {
    return updates_in_place(group_, written_slot, read_slot);
  }

  void enqueue(Launcher& launcher, const Call& call) const override {
    Arguments arguments;
    add_operands(arguments, group_, launcher, call);
    launcher.launch(*function_, {{static_cast<unsigned>(evaluate(blocks_, call.sizes)), 1, 1}, threads_, 0, cluster_},
                    arguments);
  }

 private:
  Group group_;
  std::shared_ptr<const Function> function_;
  unsigned threads_, cluster_;
  Expr blocks_;
};

constexpr int64_t kMostLanes = 32;
constexpr int64_t kMostStreamedElements = 32;  // of a row, in one thread
constexpr int64_t kLeastForACluster = 4096;    // vectors

int power_of_two(int64_t at_least, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(at_least, 1, most))));
}

// Enough lanes that the narrowest contiguous access moves 16 bytes.
int vector_width(const Group& group, int axis) {
  size_t narrowest = 16;
  for (const Instruction& instruction : group.program.code) {
    if (instruction.slot < 0 || !depends_on(instruction.index, Atom::Kind::Axis, axis)) continue;
    narrowest = std::min(narrowest, size_of(group.slots[instruction.slot].dtype));
  }
  // A thread that takes a short axis whole knows each lane's position, and divides nothing.
  const Expr& extent = group.program.loops[axis];
  const bool divided =
      std::any_of(group.program.code.begin(), group.program.code.end(),
                  [&](const Instruction& instruction) { return !stride_along(instruction.index, axis); });
  const bool pointwise = group.program.outer == group.program.rank();
  if (pointwise && divided && extent.is_constant() && extent.offset() > 0 && extent.offset() % 8 == 0 &&
      extent.offset() <= kMostLanes && narrowest > 1) {
    return static_cast<int>(extent.offset());
  }
  int width = std::min(8, static_cast<int>(16 / narrowest));
  while (width > 1 && !exact_div(group.program.loops[axis], width)) width /= 2;
  return width;
}

// A last axis too short for a vector, such as an image's three channels, is joined with the one before it.
Group with_long_last_axis(Group group) {
  Program& program = group.program;
  const int last = program.rank() - 1;
  if (last < 1 || program.outer <= last || !provably_less_equal(program.loops[last], 15)) return group;
  Shape loops(program.loops.begin(), program.loops.end() - 1);
  loops.back() = loops.back() * program.loops[last];
  if (exact_div(program.loops[last], 8) || !exact_div(loops.back(), 8)) return group;
  std::vector<Expr> axes = axes_of(loops);
  const std::vector<Expr> joined = unflatten(axes.back(), std::span(program.loops).last(2));
  axes.back() = joined[0];
  axes.push_back(joined[1]);
  change_axes(program, loops, last, axes);
  return group;
}

std::vector<LoopMapping> mappings_for(const Gpu& gpu, const Group& group, Sizes hints) {
  const Program& program = group.program;
  LoopMapping base;
  if (program.rank() > 0) {
    base.sharers_adjacent = program.outer == 0 || memory_order(program).back() >= program.outer;
    base.vector_axis = base.sharers_adjacent ? program.rank() - 1 : program.outer - 1;
    base.width = vector_width(group, base.vector_axis);
  }
  const Shape loops = base.loops_of(program);
  const int64_t outer = evaluate(element_count(std::span(loops).first(program.outer)), hints);
  const int64_t inner = evaluate(element_count(std::span(loops).subspan(program.outer)), hints);
  const int64_t busy_threads = int64_t{gpu.multiprocessors} * 512;
  std::vector<LoopMapping> mappings;
  const auto offer = [&](int sharers) {
    if (std::any_of(mappings.begin(), mappings.end(),
                    [&](const LoopMapping& known) { return known.sharers == sharers; }))
      return;
    LoopMapping& mapping = mappings.emplace_back(base);
    mapping.sharers = sharers;
    // Small blocks spread a small problem over more multiprocessors. Four neighbours make a load worth its sectors.
    mapping.threads = power_of_two(outer * sharers / gpu.multiprocessors / 2, 256);
    mapping.threads = std::max({mapping.threads, 32, sharers * (base.sharers_adjacent ? 1 : 4)});
  };
  if (base.sharers_adjacent) {
    offer(power_of_two((inner + 3) / 4, 1024));
    offer(outer * inner < 4 * busy_threads ? power_of_two(inner, 1024) : power_of_two((inner + 7) / 8, 256));
  } else {
    const int to_fill = power_of_two(std::min(inner / 8, busy_threads / std::max<int64_t>(outer, 1)), 256);
    offer(to_fill);
    offer(power_of_two(std::min<int64_t>(inner / 4, int64_t{4} * to_fill), 8));
  }
  // Many rows are bound by how many are in flight, and a norm's constants would take most of their registers.
  if (base.sharers_adjacent && inner > 1 && outer * mappings[0].sharers > busy_threads && mappings[0].threads == 256) {
    for (const int resident_blocks : {5, 4}) {
      mappings.push_back(mappings[0]);
      mappings.back().resident_blocks = resident_blocks;
    }
    if (mappings[0].sharers <= 128 && base.width * inner <= kMostStreamedElements * mappings[0].sharers) {
      LoopMapping streaming = mappings[0];
      streaming.threads = 128;
      streaming.resident_blocks = 4;
      streaming.streams = true;
      mappings.push_back(streaming);
    }
  }
  // A few long reductions, such as a group norm's, would leave most multiprocessors idle.
  const int positions = base.sharers_adjacent ? 1 : power_of_two(outer, 4);
  if (gpu.arch == 90 && inner * positions >= kLeastForACluster && outer < 2 * gpu.multiprocessors * positions) {
    for (const int blocks : {8, 4}) {
      LoopMapping& mapping = mappings.emplace_back(base);
      mapping.blocks = blocks;
      mapping.sharers = std::max(power_of_two(inner / blocks / 8, 1024 / positions), 32);
      mapping.threads = mapping.sharers * positions;
    }
  }
  return mappings;
}

}  // namespace

void add_loop_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  if (problem.group.program.code.empty() || std::holds_alternative<NormMatMulCore>(problem.group.core)) return;
  const bool has_core = !std::holds_alternative<std::monostate>(problem.group.core);
  const auto group =
      std::make_shared<const Group>(has_core ? as_loops(problem.group) : with_long_last_axis(problem.group));
  for (LoopMapping& mapping : mappings_for(problem.gpu, *group, problem.hints)) {
    mapping.may_unroll = !has_core;
    std::string name = fmt::format("loop-{}x{}/{}", mapping.threads, mapping.width, mapping.sharers);
    if (mapping.blocks > 1) name += fmt::format("-c{}", mapping.blocks);
    if (mapping.resident_blocks > 0) name += fmt::format("-r{}", mapping.resident_blocks);
    if (mapping.streams) name += "-streams";
    const auto build = [gpu = problem.gpu, group, mapping] {
      return std::make_shared<LoopKernel>(gpu, *group, mapping);
    };
    tactics.push_back({name, build, has_core});
    if (has_core) return;
  }
}

std::shared_ptr<const CudaKernel> build_loop_kernel(const Problem& problem, int sharers) {
  const Group group = with_long_last_axis(problem.group);
  LoopMapping mapping = mappings_for(problem.gpu, group, problem.hints)[0];
  if (sharers > 0) {
    mapping.sharers = sharers;
    mapping.threads = 256;
  }
  return std::make_shared<LoopKernel>(problem.gpu, group, mapping);
}

}  // namespace cupola::cuda
