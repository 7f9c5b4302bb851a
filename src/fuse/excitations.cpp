// Finds squeeze-and-excite: a sum over each image's pixels, two products on the sums, and their use at each pixel.
#include <algorithm>

#include "fuse/program.hpp"
#include "fuse/stages.hpp"

namespace cupola {
namespace {

using Code = Instruction::Code;

constexpr size_t kStages = 4;
// One kernel gives each image only a few multiprocessors.
constexpr int64_t kMostElementsInImage = int64_t{3} << 18;

// Whether the program's only access of this kind to the buffer is a plain one at `index`.
bool has_only(const Program& program, Code code, int buffer, const Expr& index) {
  const auto is_access = [&](const Instruction& here) { return here.code == code && here.slot == buffer; };
  const auto access = std::ranges::find_if(program.code, is_access);
  return std::ranges::count_if(program.code, is_access) == 1 && access->index == index && access->args[1] < 0;
}

// The rows that a step multiplies by constant weights of their own type, where they fill a buffer.
const Operand* dense_rows(const Draft& step, const std::vector<Buffer>& buffers) {
  const auto* core = std::get_if<MatMulCore>(&step.core);
  if (core == nullptr || core->pair_distance != 0 || step.statistics || core->a.shape[0] != 1) return nullptr;
  const Buffer &rows = buffers[core->a.slot], &weights = buffers[core->b.slot];
  const bool fits = weights.kind == Buffer::Kind::Constant && weights.dtype == rows.dtype &&
                    (is_half(rows.dtype) || rows.dtype == DType::F32) && core->a.is_dense() &&
                    element_count(core->a.shape) == rows.count;
  return fits ? &core->a : nullptr;
}

// As loops over images, channels and pixels, of which only one sum of a load depends on the last.
std::optional<Program> as_pooling(Program program, const Shape& sizes, int result) {
  const std::span loops(program.loops);
  const Expr &images = sizes[0], &channels = sizes[1];
  if (element_count(loops.first(program.outer)) != images * channels) return std::nullopt;
  const std::vector<Expr> at = axes_of(sizes);
  std::vector<Expr> axes = unflatten(at[0] * channels + at[1], loops.first(program.outer));
  for (const Expr& inner : unflatten(at[2], loops.subspan(program.outer))) axes.push_back(inner);
  change_axes(program, sizes, 2, axes);

  const std::vector<Instruction>& code = program.code;
  const std::vector<Placement> placements = place(program);
  const auto sum = std::ranges::find(code, Code::Reduce, &Instruction::code);
  if (std::ranges::count(code, Code::Reduce, &Instruction::code) != 1 || sum->op != Op::Add) return std::nullopt;
  const Instruction& load = code[sum->args[0]];
  const bool fits = load.code == Code::Load && load.type == DType::F32 &&
                    load.index == (at[0] * sizes[2] + at[2]) * channels + at[1] &&
                    std::ranges::count_if(placements, [](const Placement& here) { return here.axes >> 2 != 0; }) == 1 &&
                    has_only(program, Code::Store, result, at[0] * channels + at[1]);
  return fits ? std::optional(std::move(program)) : std::nullopt;
}

// As loops over images, pixels and channels.
std::optional<Program> as_scaling(Program program, const Shape& sizes, int gates) {
  if (program.outer < program.rank() || element_count(program.loops) != element_count(sizes)) return std::nullopt;
  const std::vector<Expr> at = axes_of(sizes);
  change_axes(program, sizes, 3, unflatten(dot(at, dense_strides(sizes)), program.loops));
  return has_only(program, Code::Load, gates, at[0] * sizes[2] + at[2]) ? std::optional(program) : std::nullopt;
}

// Each stage hands on one buffer, which only the next one reads: in one kernel, no other is complete in time.
bool is_a_chain(std::span<const Draft> steps) {
  for (size_t stage = 0; stage < kStages; ++stage) {
    const Draft& step = steps[stage];
    if (step.pinned || step.loop != steps[0].loop || step.phase != steps[0].phase) return false;
    const std::vector<int> written = buffers_written(step);
    // The runtime and the tuner look for checks only in a group's own program.
    const bool checks = std::ranges::count(step.program.code, Code::Check, &Instruction::code) > 0;
    if (stage + 1 < kStages && (written.size() != 1 || checks)) return false;
    for (size_t later = stage + 1; later < kStages; ++later) {
      if (std::ranges::count(buffers_read(steps[later]), written[0]) != (later == stage + 1 ? 1 : 0)) return false;
    }
  }
  return true;
}

// Whether anything but the next stage wants what one of the first three writes.
bool has_side_results(std::span<const Draft> steps, const std::vector<Buffer>& buffers,
                      const std::vector<int>& readers) {
  return std::ranges::any_of(steps.first(kStages - 1), [&](const Draft& step) {
    const int result = buffers_written(step)[0];
    return buffers[result].kind != Buffer::Kind::Temporary || readers[result] > 1;
  });
}

std::optional<Draft> join(std::span<const Draft> steps, const std::vector<Buffer>& buffers,
                          const std::vector<int>& readers, Sizes hints) {
  const Operand *means = dense_rows(steps[1], buffers), *hidden = dense_rows(steps[2], buffers);
  if (means == nullptr || hidden == nullptr || steps[0].has_core() || steps[3].has_core() || !is_a_chain(steps))
    return std::nullopt;
  const Expr &images = means->shape[1], &channels = means->shape[2];
  const Expr pixels = element_count(std::span(steps[0].program.loops).subspan(steps[0].program.outer));
  if (images * pixels * channels == 0) return std::nullopt;
  // With no pixels the whole step is skipped, but a sum of nothing is still a result.
  if (!provably_less_equal(1, pixels) && has_side_results(steps, buffers, readers)) return std::nullopt;
  const Shape &first = steps[1].program.loops, &second = steps[2].program.loops;
  const int gates = buffers_written(steps[2])[0];
  if (evaluate(pixels * channels, hints) > kMostElementsInImage || second != Shape{images, channels} ||
      first != Shape{images, hidden->shape[2]} ||
      !has_only(steps[1].program, Code::Store, hidden->slot, dot(axes_of(first), dense_strides(first))) ||
      !has_only(steps[2].program, Code::Store, gates, dot(axes_of(second), dense_strides(second)))) {
    return std::nullopt;
  }
  std::optional<Program> pooling = as_pooling(steps[0].program, {images, channels, pixels}, means->slot);
  std::optional<Program> scaling = as_scaling(steps[3].program, {images, pixels, channels}, gates);
  if (!pooling || !scaling) return std::nullopt;

  Draft joined = steps[3];
  joined.join = Join::Excitation;
  joined.program = std::move(*scaling);
  joined.before.assign(steps.begin(), steps.begin() + kStages - 1);
  joined.before[0].program = std::move(*pooling);
  joined.modules.clear();
  for (const Draft& step : steps) {
    for (const std::string& module : step.modules) add_module(joined, module);
  }
  return joined;
}

}  // namespace

void join_excitations(Drafts& drafts, Sizes hints) {
  const std::vector<int> readers = count_readers(drafts);
  std::vector<Draft> steps;
  for (std::span rest(drafts.steps); !rest.empty();) {
    std::optional<Draft> joined =
        rest.size() >= kStages ? join(rest.first(kStages), drafts.buffers, readers, hints) : std::nullopt;
    const size_t taken = joined ? kStages : 1;
    steps.push_back(std::move(joined ? *joined : rest[0]));
    rest = rest.subspan(taken);
  }
  drafts.steps = std::move(steps);
}

}  // namespace cupola
