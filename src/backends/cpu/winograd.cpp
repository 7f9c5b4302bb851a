// The results are cut into squares. Each square's inputs become "positions", each position has a product of its own
// over the channels, and the results are made from those products. Under a dilated filter, a square's results are of
// one phase.
#include "backends/cpu/winograd.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "backends/cpu/epilogue.hpp"
#include "backends/cpu/product.hpp"
#include "platform/parallel.hpp"

namespace cupola::cpu {
namespace {

constexpr int64_t kTaps = 9, kMostSide = 4, kMostSpan = kMostSide + 2;
constexpr int64_t kLeastChannels = 16;
// A block's positions stay in the second-level cache, while the weights pass through it.
constexpr int64_t kBlockFloats = 96 * 1024, kLeastBlockSquares = 5 * kTileRows, kMostBlockSquares = 9 * kTileRows;
// The transforms magnify the rounding of the sums, so those are added in pieces, and each piece in shorter ones. With
// plain sums, a deep network's error is more than the accuracy rule's three times eager's.
constexpr int64_t kDepthPiece = 128;
constexpr int64_t kStripPixels = 28;

constexpr int64_t positions_of(int64_t side) { return (side + 2) * (side + 2); }

// The first result of each square along an axis, a phase after another.
std::vector<int64_t> starts_along(const SlidingAxis& axis, int64_t side) {
  std::vector<int64_t> starts;
  for (int64_t phase = 0; phase < std::min(axis.dilation, axis.outputs); ++phase) {
    for (int64_t start = phase; start < axis.outputs; start += side * axis.dilation) starts.push_back(start);
  }
  return starts;
}

int64_t squares_of(const Product& product, int64_t side) {
  const auto along = [&](const SlidingAxis& axis) {
    const int64_t shortest = axis.outputs / axis.dilation, longer = axis.outputs % axis.dilation;  // phases
    return longer * divide_up(shortest + 1, side) + (axis.dilation - longer) * divide_up(shortest, side);
  };
  return product.axes[0].outputs * along(product.axes[2]) * along(product.axes[3]);
}

// What each position takes of the three taps of a line, in the order of the transforms.
std::vector<std::array<double, 3>> tap_factors(int64_t side) {
  const std::vector<double> points = side == 2 ? std::vector<double>{0, 1, -1}
                                               : std::vector<double>{0, kNearPoint, -kNearPoint, kFarPoint, -kFarPoint};
  std::vector<std::array<double, 3>> factors;
  for (const double point : points) {
    double divisor = 1;
    for (const double other : points) divisor *= other == point ? 1 : point - other;
    factors.push_back({1 / divisor, point / divisor, point * point / divisor});
  }
  factors.push_back({0, 0, 1});
  return factors;
}

// From one panel as [tap, count] to [position, count].
void transform_panel(const float* taps, int64_t count, int64_t side, float* positions) {
  const auto factors = tap_factors(side);
  for (const auto& down : factors) {
    for (int64_t i = 0; i < count; ++i) {
      std::array<double, 3> line{};
      for (int64_t x = 0; x < 3; ++x) {
        const float* tap = taps + x * count + i;
        line[x] = down[0] * tap[0] + down[1] * tap[3 * count] + down[2] * tap[6 * count];
      }
      float* out = positions + i;
      for (const auto& across : factors) {
        *out = static_cast<float>(across[0] * line[0] + across[1] * line[1] + across[2] * line[2]);
        out += count;
      }
    }
    positions += std::ssize(factors) * count;
  }
}

class WinogradJob final : public Job {
 public:
  WinogradJob(const Group& group, Sizes sizes, int64_t side)
      : kernels_(microkernels()),
        transforms_(side == 2 ? layer_kernels().two_by_two : layer_kernels().four_by_four),
        product_(describe_product(group, sizes)),
        finder_(product_),
        zeros_(product_.depth),
        side_(side),
        positions_(positions_of(side)),
        squares_(squares_of(product_, side)),
        tops_(starts_along(product_.axes[2], side)),
        lefts_(starts_along(product_.axes[3], side)),
        panel_(kernels_.panel_columns),
        depth_stride_(round_up(product_.depth, kernels_.lanes)),
        epilogue_(group, sizes, kStripPixels, panel_) {
    std::ranges::sort(tops_);  // so that each thread has its usual lines of the image
    const int64_t fitting = kBlockFloats / (positions_ * (depth_stride_ + panel_));
    blocks_ = divide_up(squares_, std::clamp(fitting, kLeastBlockSquares, kMostBlockSquares));
    if (blocks_ > thread_count()) blocks_ = std::min(round_up(blocks_, thread_count()), squares_);
    const int64_t most = divide_up(squares_, blocks_);
    // One more cache line keeps the positions out of each other's cache sets.
    input_stride_ = round_up(most * depth_stride_, 32) + 16;
    sum_stride_ = round_up(most * panel_, 32) + 16;
    layout_.reserve(epilogue_.scratch_bytes());
    held_offset_ = layout_.reserve(sizeof(int64_t));
    inputs_offset_ = layout_.reserve(positions_ * input_stride_ * sizeof(float));
    sums_offset_ = layout_.reserve(positions_ * sum_stride_ * sizeof(float));
    strip_offset_ = layout_.reserve(side * kStripPixels * panel_ * sizeof(float));
  }

  size_t scratch_bytes() const override { return layout_.bytes(); }

  void run(const Call& call) const override {
    // The block whose positions a thread has, which serve each panel that it takes.
    const auto held = [&](int thread) -> int64_t& {
      return *reinterpret_cast<int64_t*>(call.scratch_of(thread) + held_offset_);
    };
    for (int thread = 0; thread < thread_count(); ++thread) held(thread) = -1;
    const int64_t panels = divide_up(product_.columns, panel_);
    parallel_runs(blocks_ * panels, positions_ * input_stride_ * panel_ / 16,
                  [&](int64_t first, int64_t last, int thread) {
                    std::byte* scratch = call.scratch_of(thread);
                    for (int64_t task = first; task < last; ++task) {
                      const int64_t block = task / panels, column = task % panels * panel_;
                      const int64_t begin = squares_ * block / blocks_, end = squares_ * (block + 1) / blocks_;
                      if (std::exchange(held(thread), block) != block) transform_inputs(call, scratch, begin, end);
                      multiply(call, scratch, end - begin, column);
                      finish(call, scratch, begin, end, column);
                    }
                  });
  }

 private:
  struct Corner {
    int64_t image, y, x;
  };

  Corner corner_of(int64_t square) const {
    const int64_t line = square / std::ssize(lefts_);
    return {line / std::ssize(tops_), tops_[line % std::ssize(tops_)], lefts_[square % std::ssize(lefts_)]};
  }
  // Of the result so many places down and across from the corner, in its phase.
  int64_t row_of(const Corner& at, int64_t y, int64_t x) const {
    const SlidingAxis &down = product_.axes[2], &across = product_.axes[3];
    return (at.image * down.outputs + at.y + y * down.dilation) * across.outputs + at.x + x * across.dilation;
  }
  int64_t lines_from(const Corner& at) const { return std::min(side_, product_.axes[2].outputs_in_phase(at.y)); }
  int64_t columns_from(int64_t column) const { return std::min(panel_, product_.columns - column); }
  const float* weights(const Call& call) const { return static_cast<const float*>(call.slots[product_.weights.slot]); }

  void transform_inputs(const Call& call, std::byte* scratch, int64_t begin, int64_t end) const {
    auto* inputs = reinterpret_cast<float*>(scratch + inputs_offset_);
    std::array<const float*, kMostSpan * kMostSpan> pixels{};
    for (int64_t square = begin; square < end; ++square, inputs += depth_stride_) {
      const Corner at = corner_of(square);
      find_patch(product_, call, zeros_.data(), at.image, 0, at.y, at.x, side_ + 2, side_ + 2, pixels.data());
      transforms_.input(pixels.data(), product_.depth, inputs, input_stride_);
    }
  }

  void multiply(const Call& call, std::byte* scratch, int64_t squares, int64_t column) const {
    const auto* inputs = reinterpret_cast<const float*>(scratch + inputs_offset_);
    auto* sums = reinterpret_cast<float*>(scratch + sums_offset_);
    const int64_t depth = product_.depth, width = kernels_.panel_width(column, product_.columns);
    const int64_t tiles = divide_up(squares, kTileRows), pieces = divide_up(depth, kDepthPiece);
    const int64_t piece = divide_up(depth, pieces);
    std::array<const float*, kMostBlockSquares> runs{};
    std::array<int64_t, kMostBlockSquares / kTileRows + 1> starts{};
    for (int64_t r = 0; r < squares; ++r) runs[r] = inputs + r * depth_stride_;
    for (int64_t t = 0; t <= tiles; ++t) starts[t] = squares * t / tiles;

    ProductTile tile{.runs_stride = 1, .taps = 1, .columns = columns_from(column), .result_stride = panel_};
    tile.panel = weights(call) + kernels_.packed_count(kTaps * depth, product_.columns) + column * positions_ * depth;
    // The weights are read from first to last, and the tiles of one piece fetch the next between them.
    tile.upcoming_step = std::min<int64_t>(divide_up(width * static_cast<int64_t>(sizeof(float)), tiles), 64);
    for (int64_t position = 0; position < positions_; ++position) {
      for (int64_t k = 0; k < depth; k += piece, tile.panel += tile.depth * width) {
        tile.depth = std::min(piece, depth - k);
        tile.run_offset = position * input_stride_ + k;
        tile.accumulate = k > 0;
        tile.upcoming = reinterpret_cast<const std::byte*>(tile.panel + tile.depth * width);
        for (int64_t t = 0; t < tiles; ++t, tile.upcoming += tile.upcoming_step * tile.depth) {
          tile.runs = &runs[starts[t]];
          tile.rows = starts[t + 1] - starts[t];
          tile.result = sums + position * sum_stride_ + starts[t] * panel_;
          kernels_.multiply_in_pieces(tile);
        }
      }
    }
  }

  // A strip of neighbouring squares at a time.
  void finish(const Call& call, std::byte* scratch, int64_t begin, int64_t end, int64_t column) const {
    const auto* sums = reinterpret_cast<const float*>(scratch + sums_offset_);
    auto* strip = reinterpret_cast<float*>(scratch + strip_offset_);
    const int64_t columns = columns_from(column), line_stride = kStripPixels * panel_;
    Epilogue::Runner epilogue(epilogue_, call, scratch);
    for (int64_t square = begin; square < end;) {
      const Corner at = corner_of(square);
      const int64_t pixels = std::min({kStripPixels, (end - square) * side_, product_.axes[3].outputs_in_phase(at.x)});
      for (int64_t x = 0; x < pixels; x += side_, ++square, sums += panel_) {
        if (transforms_.output(sums, sum_stride_, columns, strip + x * panel_, line_stride, panel_)) continue;
        convolve_directly(call, corner_of(square), column, strip + x * panel_);
      }
      const int64_t together = product_.axes[3].dilation == 1 ? pixels : 1;
      for (int64_t y = 0; y < lines_from(at); ++y) {
        for (int64_t x = 0; x < pixels; x += together)
          epilogue.run({strip + y * line_stride + x * panel_, panel_}, row_of(at, y, x), together, column, columns);
      }
    }
  }

  // The transforms spread a NaN, an infinity or an overflow over a square, to results whose windows do not hold it.
  void convolve_directly(const Call& call, const Corner& at, int64_t column, float* strip) const {
    const auto* input = static_cast<const float*>(product_.input.block(call, 0, 0, 1).data);
    const int64_t depth = product_.depth, width = kernels_.panel_width(column, product_.columns);
    const int64_t pixels = std::min(side_, product_.axes[3].outputs_in_phase(at.x));
    std::array<const float*, kMostSide * kTaps> runs{};
    ProductTile tile{.runs_stride = kTaps, .taps = 1, .depth = depth, .rows = pixels, .columns = columns_from(column)};
    tile.result_stride = panel_;
    for (int64_t y = 0; y < lines_from(at); ++y) {
      for (int64_t x = 0; x < pixels; ++x) finder_.find(input, zeros_.data(), row_of(at, y, x), 1, &runs[x * kTaps]);
      tile.result = strip + y * kStripPixels * panel_;
      for (int64_t tap = 0; tap < kTaps; ++tap) {
        tile.runs = &runs[tap];
        tile.panel = weights(call) + (column * kTaps + tap * width) * depth;
        tile.accumulate = tap > 0;
        kernels_.multiply(tile);
      }
    }
  }

  Microkernels kernels_;
  WinogradTransforms transforms_;
  Product product_;
  RunFinder finder_;
  std::vector<float> zeros_;
  int64_t side_, positions_, squares_;
  std::vector<int64_t> tops_, lefts_;
  int64_t panel_, depth_stride_;
  Epilogue epilogue_;
  int64_t blocks_ = 1;
  int64_t input_stride_ = 0, sum_stride_ = 0;  // from one position to the next
  Layout layout_;
  size_t held_offset_ = 0, inputs_offset_ = 0, sums_offset_ = 0, strip_offset_ = 0;
};

class WinogradKernel final : public CpuKernel {
 public:
  WinogradKernel(Group group, int64_t side) : group_(std::move(group)), side_(side), kernels_(microkernels()) {}

  // The direct method's panels, and then each panel as [position, channel, column].
  std::optional<Packing> packing(int slot) const override {
    const Window weights = weights_of(group_, {});
    if (slot != weights.slot) return std::nullopt;
    const int64_t columns = weights.shape[1], depth = weights.shape[2] / kTaps, positions = positions_of(side_);
    const auto pack = [=, side = side_, kernels = kernels_](const std::byte* from, std::byte* to) {
      auto *direct = reinterpret_cast<float*>(to), *transformed = direct + kernels.packed_count(kTaps * depth, columns);
      pack_weights(kernels, weights, from, direct);
      parallel_for(divide_up(columns, kernels.panel_columns), [&](int64_t panel, int /*thread*/) {
        const int64_t column = panel * kernels.panel_columns;
        transform_panel(direct + column * kTaps * depth, depth * kernels.panel_width(column, columns), side,
                        transformed + column * positions * depth);
      });
    };
    return Packing{fmt::format("winograd {} in panels of {}: {}x{} from {}", side_, kernels_.panel_columns, columns,
                               depth, weights.offset),
                   kernels_.packed_count((kTaps + positions) * depth, columns) * sizeof(float), pack};
  }

  std::unique_ptr<Job> bind(Sizes sizes) const override { return std::make_unique<WinogradJob>(group_, sizes, side_); }

 private:
  Group group_;
  int64_t side_;
  Microkernels kernels_;
};

// Rough times, in products for each pair of channels. A trial cannot choose the square, since it finds the weights in
// cache, whereas a model reads them from memory, which takes as long as using them on this many rows.
constexpr double kRowsPerRead = 20, kProductsPerTransform = 16, kLeastGain = 1.25;

double cost_of(const Product& product, int64_t side) {
  const auto squares = static_cast<double>(squares_of(product, side));
  const double transforms = 1 / static_cast<double>(product.depth) + 1 / static_cast<double>(product.columns);
  return static_cast<double>(positions_of(side)) *
         (std::max(squares, kRowsPerRead) + squares * transforms * kProductsPerTransform);
}

}  // namespace

std::optional<Tactic> winograd_tactic(const Group& group, Sizes hints) {
  const auto* conv = std::get_if<ConvCore>(&group.core);
  if (conv == nullptr || conv->attr.groups != 1 || conv->attr.stride.size() != 2 || !has_packable_weights(group) ||
      is_empty(group, hints))
    return std::nullopt;
  const Product product = describe_product(group, hints);
  const auto fits = [](const SlidingAxis& axis) { return axis.taps == 3 && axis.stride == 1; };
  if (!product.is_plain_image() || product.weights.dtype != DType::F32 || !fits(product.axes[2]) ||
      !fits(product.axes[3]) || std::min(product.depth, product.columns) < kLeastChannels) {
    return std::nullopt;
  }
  const int64_t side = cost_of(product, 4) < cost_of(product, 2) ? 4 : 2;
  if (cost_of(product, side) * kLeastGain > static_cast<double>(kTaps * product.rows())) return std::nullopt;
  return Tactic{fmt::format("winograd {0}x{0}", side),
                [&group, side] { return std::make_shared<WinogradKernel>(group, side); }};
}

}  // namespace cupola::cpu
