// Conv groups as instances of kernels/image_conv.cuh.
#include <algorithm>

#include "backends/cuda/codegen.hpp"
#include "backends/cuda/product_source.hpp"
#include "backends/cuda/tactics.hpp"
#include "fuse/pooled_images.hpp"
#include "fuse/program.hpp"
#include "fuse/schedule.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

constexpr int64_t kStagedChannels = 4;
constexpr int kWidth = 8;
// Each takes four registers.
constexpr int64_t kMostProducts = 32;

// NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): no caller passes a temporary
const Group& convolution_of(const Group& group) { return group.join == Join::PooledImage ? group.before[0] : group; }

// How a block divides its work.
struct Tiling {
  Tiling(const Group& group, int rows_of_a_warp)
      : core(std::get<ConvCore>(convolution_of(group).core)),
        dtype(group.slots[core.weight.slot].dtype),
        passes(rows_of_a_warp),
        pools(group.join == Join::PooledImage),
        output(pools ? group.program.loops : core.output) {}

  int64_t kernel(size_t axis) const { return core.weight.shape[axis + 1].constant(); }
  int64_t pixel_bytes() const { return kStagedChannels * static_cast<int64_t>(size_of(dtype)); }
  int64_t products_in_line() const { return divide_up(kernel(1) * pixel_bytes(), 32); }
  int64_t products() const { return kernel(0) * products_in_line(); }
  Weights weights() const {
    return {dtype, core.weight.shape[0].constant(), 1, products() * 32 / static_cast<int64_t>(size_of(dtype))};
  }
  int tile_columns() const { return weights().columns <= 32 ? 32 : 64; }

  // Neighbouring windows of a pooling share a row or a column, which two warps or blocks then compute.
  int64_t convolved(size_t axis) const { return axis == 1 ? 16 : pools ? 4 * passes - 3 : 4 * passes; }
  int64_t results(size_t axis) const { return pools ? (convolved(axis) - 1) / 2 : convolved(axis); }
  int64_t patch(size_t axis) const {
    return (convolved(axis) - 1) * core.attr.stride[axis] + (kernel(axis) - 1) * core.attr.dilation[axis] + 1;
  }
  int64_t shared_bytes() const {
    return weights().steps() * tile_columns() * kSwizzleBytes + patch(0) * patch(1) * pixel_bytes() + 16;
  }
  Expr tiles() const { return output[0] * ceil_div(output[1], results(0)) * ceil_div(output[2], results(1)); }

  ConvCore core;
  DType dtype;
  int passes;
  bool pools;
  Shape output;  // begins with its images, rows and columns
};

class ImageConvKernel final : public CudaKernel {
 public:
  ImageConvKernel(const Gpu& gpu, Group group, Tiling tiling, int resident_blocks)
      : group_(std::move(group)),
        tiling_(std::move(tiling)),
        tiles_(tiling_.tiles()),
        column_tiles_(divide_up(tiling_.weights().columns, tiling_.tile_columns())),
        most_blocks_(std::max<int64_t>(int64_t{gpu.multiprocessors} * resident_blocks / column_tiles_, 1)),
        shared_bytes_(static_cast<int>(tiling_.shared_bytes())),
        function_(compile(gpu, source(resident_blocks), "image_conv", shared_bytes_)) {}

  const Function& function() const { return *function_; }

  bool needs_scratch() const override { return false; }

  std::optional<Packing> packing(int slot) const override {
    if (slot != tiling_.core.weight.slot) return std::nullopt;
    const Packing packing = pack_weights(tiling_.weights(), kWidth);
    const auto pack = [packing, tiling = tiling_](const std::byte* from, std::byte* to) {
      const int64_t lines = tiling.weights().columns * tiling.kernel(0), line_bytes = 32 * tiling.products_in_line();
      const int64_t tap_bytes = tiling.core.weight.shape[3].constant() * static_cast<int64_t>(size_of(tiling.dtype));
      std::vector<std::byte> ordered(lines * line_bytes);
      for (int64_t tap = 0; tap < lines * tiling.kernel(1); ++tap) {
        for (int64_t byte = 0; byte < tap_bytes; ++byte) {
          // Thread q of a quad holds a product's words 2q and 2q + 1, which wgmma takes for words q and q + 4.
          const int64_t at = tap / tiling.kernel(1) * line_bytes + tap % tiling.kernel(1) * tiling.pixel_bytes() + byte;
          ordered[at / 32 * 32 + at / 4 % 2 * 16 + at / 8 % 4 * 4 + at % 4] = from[tap * tap_bytes + byte];
        }
      }
      packing.pack(ordered.data(), to);
    };
    return Packing{fmt::format("image {}, {}", to_string(std::span(tiling_.core.weight.shape)), packing.name),
                   packing.bytes, pack};
  }

  void enqueue(Launcher& launcher, const Call& call) const override {
    checked_rows(convolution_of(group_).program.loops[0], call.sizes);
    const int64_t blocks = std::min(evaluate(tiles_, call.sizes), most_blocks_);
    Arguments arguments;
    add_operands(arguments, convolution_of(group_), launcher, call);
    launcher.launch(*function_,
                    {{static_cast<unsigned>(blocks), static_cast<unsigned>(column_tiles_), 1},
                     128,
                     static_cast<unsigned>(shared_bytes_)},
                    arguments);
  }

 private:
  std::string pooled_source() const {
    const auto pixels = std::span(tiling_.output).first(3);
    const Shape loops = {element_count(pixels), tiling_.output[3]};
    std::vector<Expr> axes = unflatten(Expr::axis(0, loops[0]), pixels);
    axes.insert(axes.end(), {Expr::axis(1, loops[1]), 0, 0});
    const auto is_greatest = [](const Instruction& here) { return here.code == Instruction::Code::Reduce; };
    return epilogue_source(as_epilogue(stages_of(group_).back(), loops, axes, is_greatest), kWidth, "Pooled");
  }

  std::string source(int resident_blocks) const {
    const Operand& x = tiling_.core.x;
    const Group& convolution = convolution_of(group_);
    ProductSource source(convolution, tiling_.weights(), tiling_.core.weight.slot, kWidth, &tiling_.core,
                         tiling_.pools ? std::vector{result_of(convolution)} : std::vector<int>());
    source.text += tiling_.pools ? pooled_source() : "using Pooled = Epilogue;\n";
    source.constant("kPools", tiling_.pools);
    source.constant("kPoolPad",
                    tiling_.pools ? pooling_padding(group_.program, tiling_.core, result_of(convolution)).value() : 0);
    source.size("result_height", tiling_.output[1]);
    source.size("result_width", tiling_.output[2]);
    source.constant("kTileColumns", tiling_.tile_columns());
    source.constant("kResidentBlocks", resident_blocks);
    source.constant("kPasses", tiling_.passes);
    source.constant("kPatchHeight", tiling_.patch(0));
    source.constant("kPatchWidth", tiling_.patch(1));
    source.constant("kChannels", x.shape[3].constant());
    source.size("images", x.shape[0]);
    source.size("height", x.shape[1]);
    source.size("width", x.shape[2]);
    source.text += fmt::format(R"(using Element = {};
INLINE auto element(const Operands& p, Offset image, Offset y, Offset x, int channel) {{
  return p.b{} + ({} + image * {} + y * {} + x * {}) + channel * {};
}}
)",
                               type_name(tiling_.dtype), x.slot, size_source(x.offset), size_source(x.strides[0]),
                               size_source(x.strides[1]), size_source(x.strides[2]), size_source(x.strides[3]));
    return source.text + mma_source("mma", tiling_.dtype, tiling_.tile_columns(), true) +
           "#include \"image_conv.cuh\"\n";
  }

  Group group_;
  Tiling tiling_;
  Expr tiles_;
  int64_t column_tiles_, most_blocks_;
  int shared_bytes_;
  std::shared_ptr<const Function> function_;
};

void add_tactics(const Problem& problem, const std::vector<int>& rows_of_a_warp, std::vector<Tactic>& tactics) {
  const auto* core = std::get_if<ConvCore>(&convolution_of(problem.group).core);
  if (core == nullptr || problem.gpu.arch != 90 || !is_image(core->x.shape, core->attr)) return;
  const Slot& weights = problem.group.slots[core->weight.slot];
  if (!weights.constant || weights.count == 0 || !(is_half(weights.dtype) || core->allow_tf32)) return;
  for (const int passes : rows_of_a_warp) {
    const Tiling tiling(problem.group, passes);
    const int64_t tiles = evaluate(tiling.tiles(), problem.hints), products = tiling.products();
    const int64_t fitting = problem.gpu.max_shared_bytes / (tiling.shared_bytes() + 1024);
    if (products > kMostProducts || fitting == 0 ||
        (passes > rows_of_a_warp.back() && 2 * tiles < problem.gpu.multiprocessors))
      continue;
    // As many as their registers allow, and fewer for an epilogue that needs more.
    const int64_t allowed = products <= 6                    ? (tiling.pools ? 4 : 5)
                            : products > 16                  ? 2
                            : passes > rows_of_a_warp.back() ? 3
                                                             : 4;
    const auto most = static_cast<int>(std::min(fitting, allowed));
    for (int blocks = most; blocks >= std::max(most - (tiling.pools && most > 3 ? 2 : 1), 1); --blocks) {
      tactics.push_back({fmt::format("hopper-image-{}x{}-r{}", tiling.results(0), tiling.results(1), blocks),
                         [gpu = problem.gpu, &group = problem.group, tiling, blocks] {
                           // Short of registers, its matrix instructions run one by one, and it fails under
                           // compute-sanitizer.
                           auto kernel = std::make_shared<ImageConvKernel>(gpu, group, tiling, blocks);
                           return spills(gpu, kernel->function()) ? nullptr : kernel;
                         }});
    }
  }
}

}  // namespace

void add_hopper_image_conv_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  add_tactics(problem, {4, 2, 1}, tactics);
}

void add_pooled_image_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  if (problem.group.join == Join::PooledImage) add_tactics(problem, {5, 3}, tactics);
}

}  // namespace cupola::cuda
