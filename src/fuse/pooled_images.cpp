#include "fuse/pooled_images.hpp"

#include <algorithm>
#include <utility>

#include "fuse/program.hpp"
#include "fuse/stages.hpp"

namespace cupola {
namespace {

using Code = Instruction::Code;

// What the backend's kernel for images takes.
constexpr int64_t kLongestFilter = 8;

bool saturates(const Program& program) {
  return program.code[std::ranges::find_if(program.code, &Instruction::writes)->args[0]].code == Code::Saturate;
}

// The buffer that is the only effect of a convolution of an image in 16 bits.
std::optional<int> convolved_image(const Draft& step, const std::vector<Buffer>& buffers) {
  const auto* conv = std::get_if<ConvCore>(&step.core);
  if (conv == nullptr || !is_image(conv->x.shape, conv->attr) || step.statistics) return std::nullopt;
  const Buffer& weights = buffers[conv->weight.slot];
  const Shape& filter = conv->weight.shape;
  if (weights.kind != Buffer::Kind::Constant || !is_half(weights.dtype) ||
      !provably_less_equal(max(filter[1], filter[2]), kLongestFilter)) {
    return std::nullopt;
  }
  const std::optional<int> result = only_result(step);
  if (!result || only_store(step.program) == nullptr || buffers[*result].kind != Buffer::Kind::Temporary)
    return std::nullopt;
  const DType stored = buffers[*result].dtype;
  const bool fits = stored == weights.dtype || (is_quantised(stored) && saturates(step.program));
  return fits ? result : std::nullopt;
}

// Has both programs pass `half`, which holds every 8-bit value. It fails unless the pooling saturates its result as the
// convolution does, so that integers need only be rounded before it.
bool pass_halves(Program& convolution, Program& pooling, DType half) {
  const Instruction store = *std::ranges::find_if(convolution.code, &Instruction::writes);
  const Instruction saturated = convolution.code[store.args[0]];
  const int between = store.slot;
  if (is_integer(saturated.narrow)) {
    ProgramWriter writer(convolution);
    writer.append(std::exchange(convolution.code, {}), [&](const Instruction& here) -> std::optional<int> {
      if (!here.writes()) return std::nullopt;
      // A float of this size has no fraction, and adding is quicker than converting.
      const int large = writer.constant(DType::F32, 0x1.8p23), value = writer[here.args[0]].args[0];
      return writer.store(between, here.index, writer.apply(Op::Sub, writer.apply(Op::Add, value, large), large));
    });
    remove_dead_code(convolution);
  }

  bool fits = true;
  ProgramWriter writer(pooling);
  writer.append(std::exchange(pooling.code, {}), [&](const Instruction& here) -> std::optional<int> {
    for (const int operand : operands_of(here)) {
      if (writer[operand].code == Code::Reduce)
        fits = fits && here.code == Code::Saturate && here.narrow == saturated.narrow;
    }
    if (here.slot == between) return writer.load(between, half, here.index);
    if (here.code == Code::Reduce) fits = fits && here.type == DType::F32;
    return here.code == Code::Cast ? std::optional(writer.cast(here.args[0], here.narrow)) : std::nullopt;
  });
  return fits;
}

Program with_an_axis_of_images(Program program) {
  if (program.outer != 3) return program;
  Shape loops = program.loops;
  loops.insert(loops.begin(), 1);
  const std::vector<Expr> axes = axes_of(loops);
  change_axes(program, loops, 4, std::span(axes).subspan(1));
  return program;
}

}  // namespace

std::optional<int> pooling_padding(const Program& program, const ConvCore& conv, int slot) {
  const Shape &loops = program.loops, &image = conv.output;
  const std::vector<Instruction>& code = program.code;
  if (program.outer != 4 || loops != Shape{image[0], loops[1], loops[2], image[3], 3, 3}) return std::nullopt;
  const auto greatest = std::ranges::find(code, Code::Reduce, &Instruction::code);
  const auto is_inner = [](const Placement& here) { return here.axes >> 4 != 0; };
  if (std::ranges::count(code, Code::Reduce, &Instruction::code) != 1 || greatest->op != Op::Max ||
      std::ranges::count_if(place(program), is_inner) != 1 || std::ranges::count(code, slot, &Instruction::slot) != 1 ||
      code[greatest->args[0]].slot != slot) {
    return std::nullopt;
  }
  const std::vector<Expr> at = axes_of(loops);
  for (const int padding : {0, 1}) {
    const auto tap = [&](int axis) { return max(min(2 * at[axis] + at[axis + 3] - padding, image[axis] - 1), 0); };
    const auto starts_inside = [&](int axis) {
      return provably_less_equal(2 * loops[axis] - 1 - padding, image[axis]);
    };
    if (code[greatest->args[0]].index == dot(std::vector{at[0], tap(1), tap(2), at[3]}, dense_strides(image)) &&
        starts_inside(1) && starts_inside(2)) {
      return padding;
    }
  }
  return std::nullopt;
}

void join_pooled_images(Drafts& drafts) {
  const std::vector<int> readers = count_readers(drafts);
  join_neighbours(drafts, Join::PooledImage, [&](Draft& first, const Draft& second) -> std::optional<Draft> {
    const std::optional<int> result = convolved_image(first, drafts.buffers);
    if (!result || readers[*result] != 1 || second.has_core() || first.pinned || second.pinned || first.loop >= 0 ||
        second.loop >= 0 || first.phase != second.phase) {
      return std::nullopt;
    }
    Draft joined = second;
    joined.program = with_an_axis_of_images(second.program);
    const DType half = drafts.buffers[std::get<ConvCore>(first.core).weight.slot].dtype;
    Program convolution = first.program;
    Buffer& between = drafts.buffers[*result];
    if ((!is_half(between.dtype) && !pass_halves(convolution, joined.program, half)) ||
        !pooling_padding(joined.program, std::get<ConvCore>(first.core), *result)) {
      return std::nullopt;
    }
    first.program = std::move(convolution);
    between.dtype = half;
    return joined;
  });
}

}  // namespace cupola
