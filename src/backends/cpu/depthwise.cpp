// Depthwise filters of the common widths, which slide along the lines of an image and load each input once for two.
#include <algorithm>
#include <utility>

#include "backends/cpu/epilogue.hpp"
#include "backends/cpu/product.hpp"
#include "backends/cpu/slides.hpp"
#include "platform/parallel.hpp"

namespace cupola::cpu {
namespace {

constexpr int64_t kBlockChannels = 256;
constexpr int64_t kMostBandLines = 14, kMostBandWidth = 16 * kSlideOutputs;

class DepthwiseJob final : public Job {
 public:
  DepthwiseJob(const Product& product, RunSlide slide, const Group& group, Sizes sizes)
      : kernels_(microkernels()),
        slide_(slide),
        product_(product),
        deep_(product.axes[1]),
        down_(product.axes[2]),
        across_(product.axes[3]),
        zeros_(product.columns),
        block_channels_(product.columns < 2 * kBlockChannels ? product.columns : kBlockChannels),
        channel_blocks_(divide_up(product.columns, block_channels_)),
        band_width_(std::min(round_up(across_.outputs_in_phase(), kSlideOutputs), kMostBandWidth)),
        bands_across_(divide_up(across_.outputs_in_phase(), band_width_)),
        table_width_((band_width_ - 1) * across_.stride + across_.taps),
        epilogue_(group, sizes, kSlideOutputs, block_channels_) {
    const int64_t lines = down_.outputs_in_phase();
    bands_down_ = divide_up(lines, kMostBandLines);
    if (planes() % thread_count() != 0) bands_down_ = std::min(round_up(bands_down_, thread_count()), lines);
    table_lines_ = (divide_up(lines, bands_down_) - 1) * down_.stride + down_.taps;
    layout_.reserve(epilogue_.scratch_bytes());
    table_offset_ = layout_.reserve(deep_.taps * table_lines_ * table_width_ * sizeof(float*));
    sums_offset_ =
        layout_.reserve(kMostSlideLines * kSlideOutputs * round_up(block_channels_, kernels_.lanes) * sizeof(float));
  }

  size_t scratch_bytes() const override { return layout_.bytes(); }

  void run(const Call& call) const override {
    const int64_t blocks = planes() * bands_down_ * bands_across_ * down_.dilation * across_.dilation * channel_blocks_;
    const int64_t cost = product_.rows() * product_.columns * (product_.taps() + 8) / 8 / blocks;
    parallel_runs(blocks, cost, [&](int64_t first, int64_t last, int thread) {
      for (int64_t block = first; block < last; ++block) {
        const Band band = band_of(block / channel_blocks_);
        if (band.lines <= 0 || band.width <= 0) continue;
        if (block == first || block % channel_blocks_ == 0) find_pixels(call, call.scratch_of(thread), band);
        run_block(call, call.scratch_of(thread), band, block % channel_blocks_ * block_channels_);
      }
    });
  }

 private:
  // Results of one phase, from the one at (top, left) on.
  struct Band {
    int64_t plane, top, left, lines, width;
  };

  int64_t planes() const { return product_.axes[0].outputs * deep_.outputs; }

  Band band_of(int64_t index) const {
    const auto take = [&](int64_t count) { return std::exchange(index, index / count) % count; };
    const int64_t phase_across = take(across_.dilation), phase_down = take(down_.dilation);
    const int64_t left = take(bands_across_) * band_width_, place = take(bands_down_);
    const int64_t lines = down_.outputs_in_phase(phase_down), top = lines * place / bands_down_;
    return {index, phase_down + top * down_.dilation, phase_across + left * across_.dilation,
            lines * (place + 1) / bands_down_ - top,
            std::min(band_width_, across_.outputs_in_phase(phase_across) - left)};
  }

  void find_pixels(const Call& call, std::byte* scratch, const Band& band) const {
    auto* table = reinterpret_cast<const float**>(scratch + table_offset_);
    for (int64_t tap = 0; tap < deep_.taps; ++tap, table += table_lines_ * table_width_) {
      const int64_t plane = band.plane % deep_.outputs * deep_.stride - deep_.pad + tap * deep_.dilation;
      find_patch(product_, call, zeros_.data(), band.plane / deep_.outputs, plane, band.top, band.left,
                 (band.lines - 1) * down_.stride + down_.taps, table_width_, table);
    }
  }

  void run_block(const Call& call, std::byte* scratch, const Band& band, int64_t channel) const {
    const auto* table = reinterpret_cast<const float* const*>(scratch + table_offset_);
    const int64_t channels = std::min(block_channels_, product_.columns - channel);
    const int64_t direct = epilogue_.fits_in_registers() ? band.width / kSlideOutputs * kSlideOutputs : 0;
    Epilogue::Runner epilogue(epilogue_, call, scratch);
    Slide slide{.plane_stride = table_lines_ * table_width_,
                .line_stride = table_width_,
                .planes = deep_.taps,
                .taps_down = down_.taps,
                .stride_down = down_.stride,
                .rows_down = down_.dilation * across_.outputs,
                .rows_across = across_.dilation,
                .channel = channel,
                .panels = static_cast<const float*>(call.slots[product_.weights.slot]) + channel * product_.taps(),
                .panel_columns = kernels_.panel_columns};
    for (int64_t y = 0; y < band.lines; y += slide.lines) {
      const int64_t row = (band.plane * down_.outputs + band.top) * across_.outputs + band.left + y * slide.rows_down;
      slide.lines = std::min(kMostSlideLines, band.lines - y);
      slide.pixels = table + y * down_.stride * table_width_;
      if (direct > 0) slide_(slide, epilogue.tile_at({}, row, direct, channel, channels));
      for (int64_t x = direct; x < band.width; x += kSlideOutputs) {
        slide.pixels = table + y * down_.stride * table_width_ + x * across_.stride;
        slide_then_finish(slide, epilogue, scratch, row + x * slide.rows_across,
                          std::min(kSlideOutputs, band.width - x), channels);
      }
    }
  }

  void slide_then_finish(const Slide& slide, Epilogue::Runner& epilogue, std::byte* scratch, int64_t row, int64_t width,
                         int64_t channels) const {
    const Block sums{scratch + sums_offset_, round_up(channels, kernels_.lanes)};
    Slide to_sums = slide;
    to_sums.rows_down = kSlideOutputs;
    to_sums.rows_across = 1;
    slide_(to_sums, {.result = sums, .rows = kSlideOutputs, .columns = channels});
    const int64_t together = slide.rows_across == 1 ? width : 1;
    for (int64_t y = 0; y < slide.lines; ++y) {
      for (int64_t x = 0; x < width; x += together) {
        epilogue.run(sums.from(y * kSlideOutputs + x, 0, sizeof(float)),
                     row + y * slide.rows_down + x * slide.rows_across, together, slide.channel, channels);
      }
    }
  }

  Microkernels kernels_;
  RunSlide slide_;
  Product product_;
  SlidingAxis deep_, down_, across_;
  std::vector<float> zeros_;
  int64_t block_channels_, channel_blocks_, band_width_, bands_across_, table_width_;
  Epilogue epilogue_;
  int64_t bands_down_ = 1, table_lines_ = 0;
  Layout layout_;
  size_t table_offset_ = 0, sums_offset_ = 0;
};

}  // namespace

std::unique_ptr<Job> make_depthwise_job(const Group& group, Sizes sizes) {
  const Product product = describe_product(group, sizes);
  const auto has_phases = [](const SlidingAxis& axis) {
    return axis.dilation == 1 || (axis.stride == 1 && axis.dilation <= axis.outputs);
  };
  const SlidingAxis& across = product.axes[3];
  if (!product.is_depthwise() || product.staged || !has_phases(product.axes[2]) || !has_phases(across) ||
      across.outputs_in_phase() < kSlideOutputs / 2) {
    return nullptr;
  }
  const RunSlide slide = find_slide(across.taps, across.stride);
  return slide != nullptr ? std::make_unique<DepthwiseJob>(product, slide, group, sizes) : nullptr;
}

}  // namespace cupola::cpu
