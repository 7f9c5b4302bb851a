// Squeeze-and-excite groups as instances of kernels/excite.cuh.
#include <algorithm>

#include "backends/cuda/codegen.hpp"
#include "backends/cuda/tactics.hpp"
#include "backends/cuda/template_kernel.hpp"
#include "fuse/program.hpp"
#include "ir/error.hpp"
#include "ir/rounding.hpp"

namespace cupola::cuda {
namespace {

using Code = Instruction::Code;

constexpr int kVector = 8, kMostBlocks = 8;
// In flight at once, and so in registers.
constexpr int kLoadsOfABlock = 4096;

struct Excitation {
  explicit Excitation(const Group& group)
      : stages(stages_of(group)),
        first(std::get<MatMulCore>(stages[1].core).b),
        second(std::get<MatMulCore>(stages[2].core).b),
        images(group.program.loops[0]),
        pixels(group.program.loops[1]),
        channels(first.shape[2].constant()),
        hidden(first.shape[1].constant()) {}

  std::string programs() const {
    const Shape by_image = {images, channels}, by_pixel = {images * pixels, channels};
    const std::vector<Expr> image = axes_of(by_image), pixel = axes_of(by_pixel);
    const Group pooled = as_epilogue(stages[0], by_image, std::vector{image[0], image[1], Expr()},
                                     [](const Instruction& here) { return here.code == Code::Reduce; });
    const Group scaled =
        as_epilogue(stages[3], by_pixel, std::vector{floor_div(pixel[0], pixels), mod(pixel[0], pixels), pixel[1]},
                    [&](const Instruction& here) { return here.slot == result_of(stages[2]); });
    return epilogue_source(pooled, 1, "Pooled", {result_of(pooled)}) +
           epilogue_source(stages[1], 1, "Hidden", {result_of(stages[1])}) +
           epilogue_source(stages[2], 1, "Gate", {result_of(stages[2])}) + epilogue_source(scaled, kVector, "Scaled");
  }

  Operand input() const {
    const std::vector<Instruction>& code = stages[0].program.code;
    const int slot = code[std::ranges::find(code, Code::Reduce, &Instruction::code)->args[0]].slot;
    return Operand::whole(slot, {images * pixels, channels});
  }

  std::vector<Group> stages;
  Operand first, second;
  Expr images, pixels;
  int64_t channels, hidden;
};

}  // namespace

void add_excite_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  if (problem.group.join != Join::Excitation || problem.gpu.arch < 90) return;
  const auto excitation = std::make_shared<const Excitation>(problem.group);
  const int64_t channels = excitation->channels, hidden = excitation->hidden;
  // One vector of channels would make one block, which is not launched as a cluster.
  if (channels <= kVector || hidden == 0 || channels % kVector != 0) return;
  // The gates reach the last program as floats.
  if (compute_type(problem.group.slots[result_of(excitation->stages[2])].dtype) != DType::F32) return;
  const DType dtype = problem.group.slots[excitation->first.slot].dtype;

  const int64_t slice = round_up(divide_up(channels, kMostBlocks), kVector), blocks = divide_up(channels, slice);
  for (const int threads : {256, 512}) {
    const int64_t floats = int64_t{threads} * kVector + slice + hidden * (blocks + 1);
    const int64_t bytes = 2 * hidden * slice * static_cast<int64_t>(size_of(dtype)) + 4 * floats + 64;
    if (std::max(slice, hidden) > threads || bytes > problem.gpu.max_shared_bytes) continue;
    const int64_t pixels = std::max<int64_t>(evaluate(excitation->pixels, problem.hints), 1);
    const int64_t loads = divide_up(pixels, threads / (slice / kVector));
    const int64_t in_flight = divide_up(loads, divide_up(loads, kLoadsOfABlock / threads));
    const auto build = [=, gpu = problem.gpu, &group = problem.group] {
      const Operand x = excitation->input();
      TemplateConfig config;
      config.type("T", dtype)
          .type("Input", group.slots[x.slot].dtype)
          .constant("kChannels", channels)
          .constant("kHidden", hidden)
          .constant("kSlice", slice)
          .constant("kBlocks", blocks)
          .constant("kThreads", threads)
          .constant("kLoadsInFlight", in_flight)
          .constant("kSharedBytes", bytes)
          .size("pixels", excitation->pixels)
          .operand("x", x)
          .operand("first", excitation->first)
          .operand("second", excitation->second);
      const TemplateKernel::Geometry geometry{excitation->images * blocks, threads, static_cast<int>(bytes),
                                              static_cast<int>(blocks)};
      return std::make_shared<TemplateKernel>(gpu, group, config.source(group, "excite.cuh", excitation->programs()),
                                              "excite", geometry);
    };
    tactics.push_back({fmt::format("excite {}", threads), build});
  }
}

}  // namespace cupola::cuda
