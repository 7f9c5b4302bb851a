#include <algorithm>

#include "backends/cuda/codegen.hpp"
#include "backends/cuda/tactics.hpp"
#include "backends/cuda/template_kernel.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

constexpr int kThreads = 128;
constexpr size_t kMostTactics = 5;

int64_t channels(const ConvCore& core) { return core.weight.shape[0].constant(); }
int64_t taps(const ConvCore& core, int axis) { return core.weight.shape[1 + axis].constant(); }

// What one thread of kernels/depthwise.cuh does.
struct Tiling {
  int y, x, width;
  int64_t band;

  int64_t window(const ConvCore& core, int axis) const {
    return ((axis == 0 ? y : x) - 1) * core.attr.stride[axis] +
           ((axis == 0 ? band : taps(core, 1)) - 1) * core.attr.dilation[axis] + 1;
  }
  Expr blocks(const ConvCore& core) const {
    const Expr tiles = core.output[0] * ceil_div(core.output[1], y) * ceil_div(core.output[2], x);
    return ceil_div(tiles * (channels(core) / width), kThreads);
  }
};

class DepthwiseKernel : public TemplateKernel {
 public:
  using TemplateKernel::TemplateKernel;

  std::optional<Packing> packing(int slot) const override {
    const auto& core = std::get<ConvCore>(group().core);
    if (slot != core.weight.slot) return std::nullopt;
    const int64_t count = channels(core), area = taps(core, 0) * taps(core, 1);
    const auto pack = [count, area, dtype = group().slots[slot].dtype](const std::byte* from, std::byte* to) {
      for (int64_t i = 0; i < count * area; ++i) {
        const Scalar weight = load_scalar(dtype, from + i * size_of(dtype));
        store_scalar(DType::F32, weight, to + (i % area * count + i / area) * sizeof(float));
      }
    };
    return Packing{fmt::format("depthwise {}x{}", area, count), count * area * sizeof(float), pack};
  }
};

bool applies(const Group& group, const ConvCore& core) {
  const DType dtype = group.slots[core.x.slot].dtype;
  return (is_half(dtype) || dtype == DType::F32) && core.x.shape.size() == 4 &&
         is_private_constant(group, core.weight) && core.x.shape[3] == core.attr.groups &&
         channels(core) == core.attr.groups && core.attr.groups > 1;
}

// In cycles of one warp scheduler. Nothing where the tile would not fit in registers.
std::optional<double> estimate_cost(const Problem& problem, const ConvCore& core, const Tiling& tiling) {
  const auto bytes = static_cast<int64_t>(size_of(problem.group.slots[core.x.slot].dtype)) * tiling.width;
  const int64_t outputs = tiling.y * tiling.x, band_taps = tiling.band * taps(core, 1);
  const int64_t window = tiling.window(core, 0) * tiling.window(core, 1),
                pixels = std::min(window, outputs * band_taps);
  const int64_t registers = (band_taps + outputs) * tiling.width + pixels * ((bytes + 3) / 4);
  if (bytes > 16 || window > 512 || registers > 224) return std::nullopt;

  // A multiprocessor's four schedulers share one path to L1, which moves 128 bytes in a cycle.
  const int64_t bands = taps(core, 0) / tiling.band;
  const int64_t load_cycles = 4 * bands * (pixels * ((bytes + 3) / 4) + band_taps * tiling.width);
  const int64_t instructions = 60 + outputs * (6 + 4 * tiling.width) +
                               bands * (band_taps * (1 + outputs * tiling.width) + pixels * (3 + tiling.width));
  const int64_t waves = evaluate(ceil_div(tiling.blocks(core), problem.gpu.multiprocessors), problem.hints);
  // Blocks that are resident together hide each other's waits for memory.
  const int64_t resident = 512 / (registers + 30), waits = (waves + resident - 1) / resident * bands;
  return static_cast<double>(waves * std::max(instructions, load_cycles) + 700 * waits);
}

Tactic depthwise_tactic(const Problem& problem, const Tiling& tiling) {
  const auto build = [gpu = problem.gpu, &group = problem.group, tiling] {
    const auto& core = std::get<ConvCore>(group.core);
    TemplateConfig config;
    config.type("T", group.slots[core.x.slot].dtype)
        .constant("kChannels", channels(core))
        .constant("kTileY", tiling.y)
        .constant("kTileX", tiling.x)
        .constant("kBand", tiling.band)
        .size("images", core.x.shape[0])
        .size("height", core.x.shape[1])
        .size("width", core.x.shape[2])
        .size("row_stride", core.x.strides[1])
        .size("pixel_stride", core.x.strides[2])
        .size("result_height", core.output[1])
        .size("result_width", core.output[2])
        .operand("x", core.x)
        .operand("weights", {core.weight.slot});
    for (int axis : {0, 1}) {
      const std::string name = axis == 0 ? "Y" : "X";
      config.constant("kTaps" + name, taps(core, axis))
          .constant("kStride" + name, core.attr.stride[axis])
          .constant("kDilation" + name, core.attr.dilation[axis])
          .constant("kPad" + name, core.attr.pad_before[axis]);
    }
    const std::string source = config.source(group, "depthwise.cuh", epilogue_source(group, tiling.width));
    return std::make_shared<DepthwiseKernel>(gpu, group, source, "depthwise",
                                             TemplateKernel::Geometry{tiling.blocks(core), kThreads});
  };
  return {fmt::format("depthwise {}x{}x{} band{}", tiling.y, tiling.x, tiling.width, tiling.band), build};
}

}  // namespace

void add_depthwise_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  const auto* core = std::get_if<ConvCore>(&problem.group.core);
  if (!core || !applies(problem.group, *core)) return;

  // The best tile for each vector width and each doubling of the area, so that the tuner has a real choice.
  std::vector<std::pair<double, Tiling>> ranked;
  for (int width : {1, 2, 4, 8}) {
    if (!splits_into_vectors(core->x, width)) break;
    for (int area = 1; area <= 32; area *= 2) {
      std::optional<std::pair<double, Tiling>> best;
      for (int y = 1; y <= 8; ++y) {
        for (int x = area / 2 / y + 1; x * y <= area; ++x) {
          for (const Tiling& tiling : {Tiling{y, x, width, taps(*core, 0)}, Tiling{y, x, width, 1}}) {
            const auto cost = estimate_cost(problem, *core, tiling);
            if (cost && (!best || *cost < best->first)) best = {*cost, tiling};
          }
        }
      }
      if (best) ranked.push_back(*best);
    }
  }
  std::ranges::stable_sort(ranked, {}, &std::pair<double, Tiling>::first);
  ranked.resize(std::min(ranked.size(), kMostTactics));
  for (const auto& [cost, tiling] : ranked) tactics.push_back(depthwise_tactic(problem, tiling));
}

}  // namespace cupola::cuda
