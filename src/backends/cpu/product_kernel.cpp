// Runs a Product on the microkernels, a block at a time, and its epilogue on each strip while that is in cache.
#include <algorithm>
#include <array>
#include <utility>

#include "backends/cpu/epilogue.hpp"
#include "backends/cpu/narrow_product.hpp"
#include "ir/error.hpp"
#include "platform/parallel.hpp"

namespace cupola::cpu {
namespace {

// A block of weights is used from the second-level cache while the next one arrives there.
constexpr int64_t kWeightBlockFloats = 48 * 1024;
// So many stay there whole from one trip of a loop to the next.
constexpr int64_t kCachedWeightFloats = 4 * kWeightBlockFloats;
// It alone decides the order of each sum, so results do not depend on the number of threads.
constexpr int64_t kDepthBlock = 768;
constexpr int64_t kMostBlockRows = 48 * kTileRows;
constexpr int64_t kMostBlockColumns = 256, kMostPanels = kMostBlockColumns / 2;
constexpr int64_t kStripFloats = 3072;
// Sums that never leave their registers need no room in the cache, and longer strips make fewer calls.
constexpr int64_t kFinishedStripRows = 8 * kTileRows;
constexpr int64_t kLeastBlockWork = 1 << 19;  // multiplications; a few microseconds
// Reading weights from a distant cache takes as long as using them on this many rows.
constexpr int64_t kRowsPerRead = 12, kLeastRowsForThread = 3 * kTileRows;
// Each block packs the weights that are not constant, which takes as long as using them on a few rows.
constexpr int64_t kLeastRowsForPacking = 16 * kTileRows;
// Passing a value from one core's cache to another's costs as much as reading this many weights.
constexpr int64_t kWeightsPerPassedValue = 4;

size_t packed_bytes(const Microkernels& kernels, const Window& weights) {
  return weights.shape[0] * kernels.packed_count(weights.shape[2], weights.shape[1]) * sizeof(float);
}

// Of four-bit weights.
const std::optional<Operand>& scales_of(const Group& group) {
  static const std::optional<Operand> none;
  const auto* matmul = std::get_if<MatMulCore>(&group.core);
  return matmul != nullptr ? matmul->scales : none;
}

// A piece of the summed dimension: whole taps, or part of one.
struct DepthBlock {
  int64_t tap, taps, offset, depth;
};

std::vector<DepthBlock> split_depth(int64_t taps, int64_t depth, int64_t unit) {
  if (taps * depth == 0) return {{0, 0, 0, 0}};
  const int64_t piece = round_up(divide_up(depth, divide_up(depth, kDepthBlock)), unit);
  const int64_t together = divide_up(taps, divide_up(taps, std::max<int64_t>(kDepthBlock / depth, 1)));
  std::vector<DepthBlock> blocks;
  for (int64_t tap = 0; tap < taps; tap += together) {
    for (int64_t k = 0; k < depth; k += piece) {
      blocks.push_back({tap, std::min(together, taps - tap), k, std::min(piece, depth - k)});
    }
  }
  return blocks;
}

// So few that turning the weights into panels would take longer than the product, as in a step of text generation.
bool has_few_rows(const Product& product) {
  constexpr int64_t kLeastDepth = 64;
  return product.rows() <= 2 * kTileRows && product.taps() == 1 && product.group_columns == 0 &&
         product.depth >= kLeastDepth && product.weights.dtype == DType::F32 && product.weights.strides[2] == 1;
}

// Reverses each thread's share of `count` items, so that an item stays with its thread.
int64_t mirrored_in_share(int64_t item, int64_t count) {
  const int64_t threads = thread_count(), owner = item * threads / count;
  return divide_up(count * owner, threads) + divide_up(count * (owner + 1), threads) - 1 - item;
}

class ProductJob final : public Job {
 public:
  ProductJob(const ProductForm& form, const Group& group, Sizes sizes, bool prepacked)
      : kernels_(form.kernels),
        has_starts_(form.start_per_weight.has_value()),
        scales_slot_(scales_of(group) ? scales_of(group)->slot : -1),
        product_(describe_product(form.operands, sizes)),
        finder_(product_),
        prepacked_(prepacked),
        rows_(product_.rows()),
        taps_(product_.taps()),
        reads_in_place_(!prepacked && has_few_rows(product_)),
        depth_blocks_(split_depth(taps_, product_.depth, kernels_.depth_per_word > 1 ? kWeightGroup : 1)),
        inner_parts_(product_.parts_lie_side_by_side ? product_.parts : 1),
        zeros_(is_grouped() ? product_.columns : inner_parts_ * product_.depth) {
    choose_blocks();
    multiply_ = choose_multiply(is_narrow(group));
    epilogue_ = Epilogue(group, sizes, strip_rows_, block_columns_);
    finishes_in_registers_ = epilogue_.fits_in_registers() && depth_blocks_.size() == 1 && !is_grouped() &&
                             !is_narrow(group) && !reads_in_place_;
    if (finishes_in_registers_) strip_rows_ = round_up(strip_rows_, kFinishedStripRows);
    if (product_.staged) staging_ = make_copy_job(*product_.staged, product_.input);
    Layout layout;
    layout.reserve(epilogue_.scratch_bytes());
    runs_offset_ = layout.reserve(block_rows_ * taps_ * sizeof(float*));
    edges_offset_ = layout.reserve(finder_.edge_count(block_rows_) * sizeof(float));
    totals_offset_ =
        layout.reserve((depth_blocks_.size() > 1 ? block_rows_ : strip_rows_) * block_columns_ * sizeof(float));
    panels_offset_ =
        layout.reserve(prepacked ? 0 : std::min(kDepthBlock, taps_ * product_.depth) * block_columns_ * sizeof(float));
    scratch_bytes_ = std::max(layout.bytes(), staging_ ? staging_->scratch_bytes() : 0);
  }

  size_t scratch_bytes() const override { return scratch_bytes_; }
  int weights_slot() const override { return prepacked_ ? product_.weights.slot : -1; }

  void run(const Call& call) const override {
    const auto* input = static_cast<const float*>(staging_ ? stage(call) : product_.input.block(call, 0, 0, 1).data);
    const auto* weights = static_cast<const float*>(call.slots[product_.weights.slot]);
    const int64_t blocks = product_.parts * row_blocks_ * column_blocks_;
    const int64_t cost = std::max(block_rows_, kRowsPerRead) * block_columns_ * (taps_ * product_.depth + 32) / 16;
    const bool backwards =
        call.backwards && taps_ * product_.depth * product_.columns > kCachedWeightFloats * thread_count();
    const auto block_at = [&](int64_t turn) { return backwards ? mirrored_in_share(turn, blocks) : turn; };
    parallel_runs(blocks, cost, [&](int64_t first, int64_t last, int thread) {
      // Blocks that lie side by side have the same runs.
      int64_t found = -1;
      for (int64_t turn = first; turn < last; ++turn) {
        const int64_t block = block_at(turn), line = block / (inner_parts_ * column_blocks_);
        run_block(call, call.scratch_of(thread), input, weights, block, block_at((turn + 1) % blocks),
                  std::exchange(found, line) != line);
      }
    });
  }

 private:
  using Multiply = void (*)(const ProductTile&);
  struct Place {
    int64_t part, row, rows, column, columns;
  };

  bool is_grouped() const { return product_.group_columns > 0; }

  Multiply choose_multiply(bool narrow) const {
    if (reads_in_place_) return kernels_.multiply_unpacked;
    if (is_grouped()) return product_.is_depthwise() ? kernels_.multiply_depthwise : kernels_.multiply_grouped;
    return rows_ == 1 && taps_ == 1 && !narrow ? kernels_.multiply_row : kernels_.multiply;
  }

  // Threads that keep the same rows from layer to layer pass each other almost nothing, but each reads all the weights.
  bool shares_by_rows() const {
    const int64_t threads = thread_count(), depth = taps_ * product_.depth;
    if (product_.parts > 1 || rows_ < (prepacked_ ? kLeastRowsForThread : kLeastRowsForPacking) * threads) return false;
    return (threads - 1) * depth * product_.columns <
           kWeightsPerPassedValue * rows_ * (product_.depth + product_.columns);
  }

  void choose_blocks() {
    const int64_t panel = kernels_.panel_columns, panels = divide_up(product_.columns, panel);
    const int64_t tiles = divide_up(rows_, kTileRows);
    const int64_t depth = std::max<int64_t>(depth_blocks_[0].taps * depth_blocks_[0].depth, 1);
    column_blocks_ =
        divide_up(panels, std::clamp<int64_t>(kWeightBlockFloats / (depth * panel), 1, kMostBlockColumns / panel));
    // The table of runs should not crowd the caches either.
    row_blocks_ = divide_up(
        tiles, std::clamp<int64_t>(4096 / std::max<int64_t>(taps_, 1), kTileRows, kMostBlockRows) / kTileRows);
    // Threads finish together if the blocks are many, or divide evenly among them.
    const int64_t work =
        product_.parts * std::max(rows_, kRowsPerRead) * product_.columns * (taps_ * product_.depth + 32);
    const int64_t threads = thread_count();
    const bool by_rows = shares_by_rows();
    if (by_rows) row_blocks_ = std::min(round_up(row_blocks_, threads), tiles);
    while (!by_rows) {
      const int64_t blocks = product_.parts * row_blocks_ * column_blocks_;
      const bool even = blocks % threads == 0 && panels % column_blocks_ == 0;
      if (blocks >= (even ? 1 : 12) * threads || work < 2 * blocks * kLeastBlockWork) break;
      if (column_blocks_ < panels && (rows_ < product_.columns || row_blocks_ == tiles) && !is_grouped()) {
        ++column_blocks_;
      } else if (row_blocks_ < tiles) {
        ++row_blocks_;
      } else {
        break;
      }
    }
    block_rows_ = divide_up(tiles, row_blocks_) * kTileRows;
    block_columns_ = std::min(divide_up(panels, column_blocks_) * panel, round_up(product_.columns, kernels_.lanes));
    strip_rows_ = std::max<int64_t>(kStripFloats / (block_columns_ * kTileRows), 1) * kTileRows;
  }

  Place place_of(int64_t block) const {
    const auto share = [](int64_t index, int64_t shares, int64_t total, int64_t unit) {
      const int64_t units = divide_up(total, unit), begin = units * index / shares * unit;
      return std::pair(begin, std::min(units * (index + 1) / shares * unit, total) - begin);
    };
    const auto [column, columns] =
        share(block % column_blocks_, column_blocks_, product_.columns, kernels_.panel_columns);
    const int64_t inner_part = block / column_blocks_ % inner_parts_, rest = block / column_blocks_ / inner_parts_;
    const auto [row, rows] = share(rest % row_blocks_, row_blocks_, rows_, kTileRows);
    return {rest / row_blocks_ + inner_part, row, rows, column, columns};
  }

  void* stage(const Call& call) const {
    void* const slots[] = {call.workspace, call.slots[product_.input.slot]};
    Call copying = call;
    copying.slots = slots;
    staging_->run(copying);
    return slots[0];
  }

  // In packed weights that have one row for every `step` floats of a run.
  const float* panel_at(const float* weights, int64_t part, int64_t column, const DepthBlock& block,
                        int64_t step) const {
    const int64_t depth = taps_ * product_.depth / step;
    return weights + part * kernels_.packed_count(depth, product_.columns) + column * depth +
           (block.tap * product_.depth + block.offset) / step * kernels_.panel_width(column, product_.columns);
  }
  const float* panel_at(const float* weights, int64_t part, int64_t column, const DepthBlock& block) const {
    return panel_at(weights, part, column, block, kernels_.depth_per_word);
  }

  // Weights that are not constant are packed just before they are used, and so are read from memory only once.
  const float* variable_panel(const Call& call, const Place& at, int64_t column, const DepthBlock& block,
                              float* room) const {
    const Window& weights = product_.weights;
    const int64_t start = at.part * weights.strides[0] + at.column * weights.strides[1] +
                          (block.tap * product_.depth + block.offset) * weights.strides[2];
    if (reads_in_place_) return weights.block(call, start + column * weights.strides[1], 0, 1).row<float>(0);
    const int64_t depth = block.taps * block.depth;
    pack_panel(kernels_, weights.block(call, start, weights.strides[2], weights.strides[1]), weights.dtype, depth,
               at.columns, column, room);
    return room + column * depth;
  }

  const float* extra_at(const Call& call, const float* weights, int64_t column, const DepthBlock& block) const {
    if (has_starts_) return weights + kernels_.packed_count(taps_ * product_.depth, product_.columns) + column;
    if (scales_slot_ < 0) return nullptr;
    return panel_at(static_cast<const float*>(call.slots[scales_slot_]), 0, column, block, kWeightGroup);
  }

  void run_block(const Call& call, std::byte* scratch, const float* input, const float* weights, int64_t block,
                 int64_t next_block, bool find_runs) const {
    const Place at = place_of(block);
    const Place next = place_of(next_block);
    auto* runs = reinterpret_cast<const float**>(scratch + runs_offset_);
    auto* totals = reinterpret_cast<float*>(scratch + totals_offset_);
    const int64_t part_start = at.part * product_.part_input_step, part_in_run = inner_parts_ > 1 ? part_start : 0;
    if (find_runs)
      finder_.find(input + (part_start - part_in_run), zeros_.data(), at.row, at.rows, runs,
                   reinterpret_cast<float*>(scratch + edges_offset_));
    Epilogue::Runner epilogue(epilogue_, call, scratch);
    const int64_t panel_rows = taps_ * product_.depth / kernels_.depth_per_word;
    const int64_t first_row = at.part * product_.part_row_step + at.row;
    const int64_t first_column = at.part * product_.part_column_step + at.column;
    const int64_t stride = round_up(at.columns, kernels_.lanes), panel = kernels_.panel_columns;
    // Between them, the tiles of a panel fetch the panel that will take its place, at most a cache line in each step.
    const int64_t fetch_step = std::min<int64_t>(divide_up(panel * sizeof(float), divide_up(at.rows, kTileRows)), 64);

    for (size_t d = 0; d < depth_blocks_.size(); ++d) {
      const DepthBlock& depth = depth_blocks_[d];
      const bool last = d + 1 == depth_blocks_.size();
      // Tiles can be so small that a division for each would show.
      std::array<const float*, kMostPanels> panels, extras;
      for (int64_t i = 0; i * panel < at.columns; ++i) {
        panels[i] =
            prepacked_ ? panel_at(weights, at.part, at.column + i * panel, depth)
                       : variable_panel(call, at, i * panel, depth, reinterpret_cast<float*>(scratch + panels_offset_));
        extras[i] = extra_at(call, weights, at.column + i * panel, depth);
      }
      const float* upcoming = last ? panel_at(weights, next.part, next.column, depth_blocks_[0])
                                   : panel_at(weights, at.part, at.column, depth_blocks_[d + 1]);
      int64_t upcoming_rows = panel_rows;
      if (last && next_block == 0 && call.next_weights != nullptr) {
        upcoming = static_cast<const float*>(call.next_weights);
        upcoming_rows = depth.taps * depth.depth / kernels_.depth_per_word;
      }
      ProductTile tile{.runs_stride = taps_, .taps = depth.taps, .depth = depth.depth, .result_stride = stride};
      tile.accumulate = d > 0;
      tile.finishes = last;
      tile.padding = zeros_.data();
      tile.group_columns = product_.group_columns;
      tile.column_stride = product_.weights.strides[1];
      tile.upcoming_step = prepacked_ ? fetch_step : 0;
      for (int64_t strip = 0, rows = 0; strip < at.rows; strip += rows) {
        rows = std::min(strip_rows_, at.rows - strip);
        // A last strip of one or two rows would leave most of the multipliers idle.
        if (const int64_t left = at.rows - strip - rows; left == 1 || left == 2) rows -= kTileRows / 2;
        float* strip_totals = totals + (depth_blocks_.size() > 1 ? strip * stride : 0);
        for (int64_t i = 0, c = 0; c < at.columns; ++i, c += panel) {
          tile.columns = std::min(panel, at.columns - c);
          tile.panel = panels[i];
          tile.extra = extras[i];
          tile.run_offset =
              is_grouped() ? (at.column + c) / product_.group_columns * product_.depth : part_in_run + depth.offset;
          for (int64_t r = 0; r < rows; r += tile.rows) {
            tile.runs = runs + (strip + r) * taps_ + depth.tap;
            tile.result = strip_totals + r * stride + c;
            tile.upcoming = reinterpret_cast<const std::byte*>(upcoming + c * upcoming_rows) +
                            divide_up(strip + r, kTileRows) * fetch_step * depth.taps * depth.depth;
            // Two middling tiles keep the multipliers busier than a full one and a sliver.
            const int64_t whole = (rows - r) / kTileRows - ((rows - r) % kTileRows > 0 ? 1 : 0);
            if (finishes_in_registers_ && whole > 0) {
              tile.rows = whole * kTileRows;
              kernels_.multiply_and_finish(
                  tile, epilogue.tile_at({}, first_row + strip + r, tile.rows, first_column + c, tile.columns));
              continue;
            }
            tile.rows = rows - r <= kTileRows ? rows - r : std::min(kTileRows, (rows - r + 1) / 2);
            multiply_(tile);
            if (last && epilogue_.takes_one_pass())
              epilogue.run({tile.result, stride}, first_row + strip + r, tile.rows, first_column + c, tile.columns);
          }
        }
        if (last && !epilogue_.takes_one_pass())
          epilogue.run({strip_totals, stride}, first_row + strip, rows, first_column, at.columns);
      }
    }
  }

  Microkernels kernels_;
  bool has_starts_;
  int scales_slot_;
  Product product_;
  RunFinder finder_;
  bool prepacked_;
  int64_t rows_, taps_;
  bool reads_in_place_;  // its weights
  std::vector<DepthBlock> depth_blocks_;
  int64_t inner_parts_;  // neighbouring blocks of so many parts share their runs
  std::vector<float> zeros_;
  int64_t row_blocks_ = 1, column_blocks_ = 1;
  int64_t block_rows_ = 0, block_columns_ = 0, strip_rows_ = 0;  // the most that any has
  Multiply multiply_ = nullptr;
  Epilogue epilogue_;
  bool finishes_in_registers_ = false;
  std::unique_ptr<Job> staging_;
  size_t runs_offset_ = 0, edges_offset_ = 0, totals_offset_ = 0, panels_offset_ = 0, scratch_bytes_ = 0;
};

class ProductKernel final : public CpuKernel {
 public:
  explicit ProductKernel(Group group) : group_(std::move(group)), form_{microkernels(), group_} {
    if (has_packable_weights(group_)) {
      form_ = narrow_form(group_).value_or(form_);
      constant_weights_ = weights_of(form_.operands, {});
    }
  }

  size_t workspace_bytes(Sizes sizes) const override {
    return describe_product(form_.operands, sizes).staged_count * sizeof(float);
  }

  std::optional<Packing> packing(int slot) const override {
    const std::optional<Operand>& scales = scales_of(group_);
    if (scales && slot == scales->slot) return panels_of(Window::of(*scales, group_, {}), std::nullopt);
    if (!constant_weights_ || slot != constant_weights_->slot) return std::nullopt;
    return panels_of(*constant_weights_, form_.start_per_weight);
  }

  // Four-bit weights have no float form to fall back on.
  bool is_usable() const {
    const std::optional<Operand>& scales = scales_of(group_);
    return !scales || (form_.kernels.depth_per_word > 1 && group_.slots[scales->slot].constant);
  }

  std::unique_ptr<Job> bind(Sizes sizes) const override {
    if (auto job = constant_weights_ && !is_narrow(group_) ? make_depthwise_job(group_, sizes) : nullptr) return job;
    return std::make_unique<ProductJob>(form_, group_, sizes, constant_weights_.has_value());
  }

 private:
  // The sums that integer columns start from follow the panels.
  Packing panels_of(const Window& weights, std::optional<int32_t> start_per_weight) const {
    const Microkernels& kernels = form_.kernels;
    std::string name = fmt::format("panels of {}: {}x{}x{} by {},{},{} from {}", kernels.panel_columns,
                                   weights.shape[0], weights.shape[1], weights.shape[2], weights.strides[0],
                                   weights.strides[1], weights.strides[2], weights.offset);
    if (start_per_weight) name += fmt::format(", starting at {}", *start_per_weight);
    const size_t panels = packed_bytes(kernels, weights);
    const size_t starts = start_per_weight ? kernels.packed_count(1, weights.shape[1]) * sizeof(int32_t) : 0;
    return {name, panels + starts, [=](const std::byte* from, std::byte* to) {
              pack_weights(kernels, weights, from, reinterpret_cast<float*>(to));
              std::fill_n(to + panels, starts, std::byte{0});
              if (start_per_weight)
                find_starts(weights, from, *start_per_weight, reinterpret_cast<int32_t*>(to + panels));
            }};
  }

  Group group_;
  ProductForm form_;
  std::optional<Window> constant_weights_;
};

}  // namespace

std::shared_ptr<const CpuKernel> make_product_kernel(const Group& group) {
  const auto kernel = std::make_shared<ProductKernel>(group);
  return kernel->is_usable() ? kernel : nullptr;
}

}  // namespace cupola::cpu
