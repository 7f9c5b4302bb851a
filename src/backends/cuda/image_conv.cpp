// Conv groups as instances of kernels/image_conv.cuh.
#include <algorithm>

#include "backends/cuda/codegen.hpp"
#include "backends/cuda/product_source.hpp"
#include "backends/cuda/tactics.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

constexpr int64_t kChannels = 4;
constexpr int kWidth = 8;
// Each takes four registers.
constexpr int64_t kMostProducts = 16;

// One product for every four taps of a row of the kernel.
int64_t products_of(const ConvCore& core) {
  return core.weight.shape[1].constant() * ((core.weight.shape[2].constant() + 3) / 4);
}

bool applies(const Group& group, const ConvCore& core) {
  const Slot& weights = group.slots[core.weight.slot];
  if (!weights.constant || weights.count == 0 || !is_half(weights.dtype) || core.attr.groups != 1) return false;
  if (core.attr.stride.size() != 2 || core.x.shape[3] != kChannels || products_of(core) > kMostProducts) return false;
  const auto aligned = [](const Expr& elements) { return exact_div(elements, kChannels).has_value(); };
  return aligned(core.x.offset) && std::all_of(core.x.strides.begin(), core.x.strides.end() - 1, aligned);
}

class ImageConvKernel final : public CudaKernel {
 public:
  ImageConvKernel(const Gpu& gpu, const Group& group, int resident_blocks)
      : group_(group),
        core_(std::get<ConvCore>(group_.core)),
        weights_{group.slots[core_.weight.slot].dtype, core_.weight.shape[0].constant(), 1,
                 products_of(core_) * 4 * kChannels},
        tile_columns_(weights_.columns <= 32 ? 32 : 64),
        shared_bytes_(static_cast<int>(weights_.steps()) * tile_columns_ * kSwizzleBytes + 8),
        most_blocks_(gpu.multiprocessors * resident_blocks),
        function_(compile(gpu, source(resident_blocks), "image_conv", shared_bytes_)) {}

  std::optional<Packing> packing(int slot) const override {
    if (slot != core_.weight.slot) return std::nullopt;
    const Packing packing = pack_weights(weights_, kWidth);
    const int64_t height = core_.weight.shape[1].constant(), width = core_.weight.shape[2].constant(),
                  quads = (width + 3) / 4;
    const auto pack = [=, layout = weights_](const std::byte* from, std::byte* to) {
      // Of a product's sixteen elements, thread q of a quad holds pairs q and q + 4: one pixel's channels.
      std::vector<uint32_t> pairs(layout.columns * layout.channels / 2);
      for (int64_t line = 0; line < layout.columns * height; ++line) {
        for (int64_t pair = 0; pair < 2 * width; ++pair) {
          const int64_t tap = pair / 2;
          std::memcpy(&pairs[(line * quads + tap / 4) * 8 + pair % 2 * 4 + tap % 4],
                      from + (line * 2 * width + pair) * 4, 4);
        }
      }
      packing.pack(reinterpret_cast<const std::byte*>(pairs.data()), to);
    };
    return Packing{fmt::format("image {}x{}, {}", height, width, packing.name), packing.bytes, pack};
  }

  void enqueue(Launcher& launcher, const Call& call) const override {
    const int64_t column_tiles = (weights_.columns + tile_columns_ - 1) / tile_columns_;
    const int64_t blocks =
        std::min((checked_rows(group_, call.sizes) + 63) / 64, std::max<int64_t>(most_blocks_ / column_tiles, 1));
    Arguments arguments;
    add_operands(arguments, group_, launcher, call);
    launcher.launch(*function_,
                    {{static_cast<unsigned>(blocks), static_cast<unsigned>(column_tiles), 1},
                     128,
                     static_cast<unsigned>(shared_bytes_)},
                    arguments);
  }

 private:
  std::string source(int resident_blocks) const {
    const Operand& x = core_.x;
    ProductSource source(group_, weights_, core_.weight.slot, kWidth, &core_);
    source.constant("kTileColumns", tile_columns_);
    source.constant("kResidentBlocks", resident_blocks);
    source.size("height", x.shape[1]);
    source.size("width", x.shape[2]);
    source.text += fmt::format(
        "INLINE auto pixel(const Operands& p, Offset image, Offset y, Offset x) {{ return p.b{} + ({} + image * {} + y "
        "* {} + x * {}); }}\n",
        x.slot, size_source(x.offset), size_source(x.strides[0]), size_source(x.strides[1]), size_source(x.strides[2]));
    return source.text + mma_source("mma", weights_.dtype, tile_columns_, true) + "#include \"image_conv.cuh\"\n";
  }

  Group group_;
  const ConvCore& core_;
  Weights weights_;
  int tile_columns_, shared_bytes_, most_blocks_;
  std::shared_ptr<const Function> function_;
};

}  // namespace

void add_hopper_image_conv_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  const auto* core = std::get_if<ConvCore>(&problem.group.core);
  if (core == nullptr || problem.gpu.arch != 90 || !applies(problem.group, *core)) return;
  for (const int resident_blocks : {4, 3}) {
    const int blocks = products_of(*core) <= 6 ? resident_blocks + 2 : resident_blocks;
    tactics.push_back({fmt::format("hopper-image-{}", blocks), [gpu = problem.gpu, &group = problem.group, blocks] {
                         return std::make_shared<ImageConvKernel>(gpu, group, blocks);
                       }});
  }
}

}  // namespace cupola::cuda
