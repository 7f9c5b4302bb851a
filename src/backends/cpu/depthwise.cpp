// Depthwise filters of the common widths, which slide along each line of an image and load each input once for it.
#include <algorithm>

#include "backends/cpu/epilogue.hpp"
#include "backends/cpu/product.hpp"
#include "platform/parallel.hpp"

namespace cupola::cpu {
namespace {

// The lines under a filter should stay in the first-level cache, for this many channels at least.
constexpr int64_t kBlockChannels = 128;
constexpr int64_t kMostBandLines = 14, kMostBandWidth = 16 * kSlideOutputs;

class DepthwiseJob final : public Job {
 public:
  DepthwiseJob(const Product& product, LayerKernels::RunSlide slide, const Group& group, Sizes sizes)
      : kernels_(microkernels()),
        slide_(slide),
        product_(product),
        down_(product.axes[2]),
        across_(product.axes[3]),
        zeros_(product.columns),
        block_channels_(product.columns < 2 * kBlockChannels ? product.columns : kBlockChannels),
        channel_blocks_(divide_up(product.columns, block_channels_)),
        band_width_(std::min(round_up(across_.outputs, kSlideOutputs), kMostBandWidth)),
        bands_across_(divide_up(across_.outputs, band_width_)),
        bands_down_(std::min(round_up(divide_up(down_.outputs, kMostBandLines), thread_count()), down_.outputs)),
        table_width_((band_width_ - 1) * across_.stride + across_.taps),
        epilogue_(group, sizes, kSlideOutputs, block_channels_) {
    const int64_t table_lines = (divide_up(down_.outputs, bands_down_) - 1) * down_.stride + down_.taps;
    layout_.reserve(epilogue_.scratch_bytes());
    table_offset_ = layout_.reserve(table_lines * table_width_ * sizeof(float*));
    sums_offset_ = layout_.reserve(kSlideOutputs * round_up(block_channels_, kernels_.lanes) * sizeof(float));
  }

  size_t scratch_bytes() const override { return layout_.bytes(); }

  void run(const Call& call) const override {
    const int64_t blocks = product_.axes[0].outputs * bands_down_ * bands_across_ * channel_blocks_;
    const int64_t cost = product_.rows() * product_.columns * (product_.taps() + 8) / 8 / blocks;
    parallel_runs(blocks, cost, [&](int64_t first, int64_t last, int thread) {
      for (int64_t block = first; block < last; ++block) {
        const Band band = band_of(block / channel_blocks_);
        if (block == first || block % channel_blocks_ == 0) find_pixels(call, call.scratch_of(thread), band);
        run_block(call, call.scratch_of(thread), band, block % channel_blocks_ * block_channels_);
      }
    });
  }

 private:
  struct Band {
    int64_t image, top, lines, left, width;  // in results
  };

  Band band_of(int64_t index) const {
    const int64_t left = index % bands_across_ * band_width_, place = index / bands_across_ % bands_down_;
    const int64_t top = down_.outputs * place / bands_down_, bottom = down_.outputs * (place + 1) / bands_down_;
    return {index / bands_across_ / bands_down_, top, bottom - top, left,
            std::min(band_width_, across_.outputs - left)};
  }

  void find_pixels(const Call& call, std::byte* scratch, const Band& band) const {
    find_patch(product_, call, zeros_.data(), band.image, band.top, band.left,
               (band.lines - 1) * down_.stride + down_.taps, table_width_,
               reinterpret_cast<const float**>(scratch + table_offset_));
  }

  void run_block(const Call& call, std::byte* scratch, const Band& band, int64_t channel) const {
    const auto* weights = static_cast<const float*>(call.slots[product_.weights.slot]);
    const auto* table = reinterpret_cast<const float* const*>(scratch + table_offset_);
    auto* sums = reinterpret_cast<float*>(scratch + sums_offset_);
    const int64_t channels = std::min(block_channels_, product_.columns - channel);
    const int64_t stride = round_up(channels, kernels_.lanes), taps = product_.taps();
    Epilogue::Runner epilogue(epilogue_, call, scratch);
    for (int64_t y = 0; y < band.lines; ++y) {
      const int64_t row = (band.image * down_.outputs + band.top + y) * across_.outputs + band.left;
      for (int64_t x = 0; x < band.width; x += kSlideOutputs) {
        for (int64_t c = 0; c < channels; c += kernels_.panel_columns) {
          slide_({table + y * down_.stride * table_width_ + x * across_.stride, table_width_, down_.taps, channel + c,
                  std::min(kernels_.panel_columns, channels - c), weights + (channel + c) * taps, sums + c, stride});
        }
        epilogue.run({sums, stride}, row + x, std::min(kSlideOutputs, band.width - x), channel, channels);
      }
    }
  }

  Microkernels kernels_;
  LayerKernels::RunSlide slide_;
  Product product_;
  SlidingAxis down_, across_;
  std::vector<float> zeros_;
  int64_t block_channels_, channel_blocks_, band_width_, bands_across_, bands_down_, table_width_;
  Epilogue epilogue_;
  Layout layout_;
  size_t table_offset_ = 0, sums_offset_ = 0;
};

}  // namespace

std::unique_ptr<Job> make_depthwise_job(const Group& group, Sizes sizes) {
  const Product product = describe_product(group, sizes);
  if (!product.depthwise || !product.is_plain_image() || product.axes[3].outputs < kSlideOutputs / 2) return nullptr;
  const auto slide = layer_kernels().slide(product.axes[3].taps, product.axes[3].stride);
  return slide != nullptr ? std::make_unique<DepthwiseJob>(product, slide, group, sizes) : nullptr;
}

}  // namespace cupola::cpu
