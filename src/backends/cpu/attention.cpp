// Attention, a block of queries by a block of keys at a time, so that the scores never leave the cache.
#include <algorithm>
#include <array>
#include <limits>

#include "backends/cpu/kernel.hpp"
#include "backends/cpu/microkernels.hpp"
#include "platform/parallel.hpp"

namespace cupola::cpu {
namespace {

constexpr int64_t kQueryBlock = 4 * kTileRows;
constexpr int64_t kKeyBlock = 256;  // a whole number of panels
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// Rows of F32: `from` itself, or else a copy in `room`.
Block as_floats(const Block& from, DType dtype, const Block& room, int64_t rows, int64_t columns) {
  if (dtype == DType::F32 && from.column_stride == 1) return from;
  widen_block(room, from, dtype, rows, columns);
  return room;
}

class AttentionJob final : public Job {
 public:
  AttentionJob(const AttentionCore& core, const Group& group, Sizes sizes)
      : q_(Window::of(core.q, group, sizes)),
        k_(Window::of(core.k, group, sizes)),
        v_(Window::of(core.v, group, sizes)),
        result_(Window::of(core.result, group, sizes)),
        scale_(static_cast<float>(core.attr.scale)),
        causal_(core.attr.causal),
        queries_(q_.shape[1]),
        keys_(k_.shape[1]),
        heads_(q_.shape[2]),
        depth_(q_.shape[3]),
        width_(v_.shape[3]),
        padded_width_(round_up(width_, kernels_.lanes)),
        narrow_(convert_routine(DType::F32, result_.dtype)) {
    if (core.mask) mask_ = Window::of(*core.mask, group, sizes);
    const auto floats = [&](int64_t count) { return scratch_.reserve(count * sizeof(float)) / sizeof(float); };
    offsets_ = {floats(kernels_.packed_count(depth_, keys_)),
                floats(kernels_.packed_count(keys_, width_)),
                floats(kQueryBlock * depth_),
                floats(kQueryBlock * kKeyBlock),
                floats(mask_ ? kQueryBlock * kKeyBlock : 0),
                floats(kQueryBlock * padded_width_)};
  }

  size_t scratch_bytes() const override { return scratch_.bytes(); }

  void run(const Call& call) const override {
    const int64_t blocks = divide_up(queries_, kQueryBlock), heads = q_.shape[0] * heads_;
    const int64_t sharing = heads_ / k_.shape[2], used = used_keys(call);
    // Keys are packed again wherever a run of blocks starts, so heads stay whole where there are enough of them.
    const int64_t unit = heads >= 4 * thread_count() ? blocks : 1;
    const int64_t cost = unit * std::min(kQueryBlock, queries_ + 8) * used * (depth_ + width_ + 64) / 16;
    parallel_runs(heads * blocks / unit, cost, [&](int64_t first, int64_t last, int thread) {
      auto* scratch = reinterpret_cast<float*>(call.scratch_of(thread));
      for (int64_t block = first * unit; block < last * unit; ++block) {
        const int64_t batch = block / blocks / heads_, head = block / blocks % heads_;
        if (block == first * unit || block % (blocks * sharing) == 0) pack(call, scratch, batch, head / sharing, used);
        attend(call, scratch, batch, head, block % blocks * kQueryBlock, used);
      }
    });
  }

 private:
  // [positions, features] of one head.
  static Block head_of(const Call& call, const Window& x, int64_t batch, int64_t head, int64_t position = 0) {
    return x.block(call, batch * x.strides[0] + position * x.strides[1] + head * x.strides[2], x.strides[1], 1);
  }

  // One past the last key that any query attends to. The rest, such as the empty part of a cache, are never read.
  int64_t used_keys(const Call& call) const {
    if (!mask_ || mask_->dtype != DType::Bool) return keys_;
    const auto& strides = mask_->strides;
    const auto distinct = [&](int axis) { return strides[axis] == 0 ? 1 : mask_->shape[axis]; };
    int64_t used = 0;
    for (int64_t row = distinct(0) * distinct(1) * distinct(2); row-- > 0 && used < keys_;) {
      const int64_t plane = row / distinct(2),
                    start = plane / distinct(1) * strides[0] + plane % distinct(1) * strides[1];
      const auto* attends = mask_->block(call, start + row % distinct(2) * strides[2], 0, 1).row<uint8_t>(0);
      int64_t end = keys_;
      while (end > used && attends[(end - 1) * strides[3]] == 0) --end;
      used = end;
    }
    return used;
  }

  void pack(const Call& call, float* scratch, int64_t batch, int64_t head, int64_t used) const {
    const Block k = head_of(call, k_, batch, head), v = head_of(call, v_, batch, head);
    for (int64_t c = 0; c < used; c += kernels_.panel_columns) {
      pack_panel(kernels_, {k.data, 1, k.row_stride}, k_.dtype, depth_, used, c, scratch + offsets_.keys);
    }
    for (int64_t c = 0; c < width_; c += kernels_.panel_columns) {
      pack_panel(kernels_, v, v_.dtype, used, width_, c, scratch + offsets_.values);
    }
  }

  // `tile` comes with its panel, columns and depth.
  void multiply(ProductTile tile, const Block& left, int64_t rows, const Block& result) const {
    std::array<const float*, kTileRows> runs{};
    tile.runs = runs.data();
    tile.runs_stride = tile.taps = 1;
    tile.result_stride = result.row_stride;
    tile.upcoming = reinterpret_cast<const std::byte*>(tile.panel);
    for (int64_t r = 0; r < rows; r += kTileRows) {
      tile.rows = std::min(kTileRows, rows - r);
      for (int64_t i = 0; i < tile.rows; ++i) runs[i] = left.row<float>(r + i);
      tile.result = result.row<float>(r);
      kernels_.multiply(tile);
    }
  }

  void apply_mask(const Block& scores, const Block& mask, float* room, int64_t rows, int64_t columns) const {
    const Block held{room, mask.row_stride == 0 ? 0 : kKeyBlock};
    const int64_t distinct_rows = mask.row_stride == 0 ? 1 : rows;
    if (mask_->dtype != DType::Bool) {
      return run_routine(add_, rows, columns, scores, scores,
                         as_floats(mask, mask_->dtype, held, distinct_rows, columns));
    }
    const bool in_place = mask.column_stride == 1;
    if (!in_place) run_routine(copy_routine(1), distinct_rows, columns, held, mask);
    float excluded = kMinusInfinity;
    run_routine(select_, rows, columns, scores, in_place ? mask : held, scores, Block{&excluded, 0, 0});
  }

  void attend(const Call& call, float* scratch, int64_t batch, int64_t head, int64_t query, int64_t used) const {
    const int64_t rows = std::min(kQueryBlock, queries_ - query), panel = kernels_.panel_columns;
    const int64_t keys = causal_ ? std::min(used, query + rows) : used;
    const Block q{scratch + offsets_.queries, depth_}, scores{scratch + offsets_.scores, kKeyBlock};
    const Block totals{scratch + offsets_.totals, padded_width_};
    std::array<float, kQueryBlock> greatest, sums{}, factors;
    const Block by_row{factors.data(), 1, 0};
    greatest.fill(kMinusInfinity);
    factors.fill(scale_);
    if (depth_ > 0) {
      const Block given = as_floats(head_of(call, q_, batch, head, query), q_.dtype, q, rows, depth_);
      run_routine(scale_rows_, rows, depth_, q, given, by_row);
    }
    if (keys == 0) std::fill_n(totals.row<float>(0), rows * padded_width_, 0.0f);

    for (int64_t key = 0; key < keys; key += kKeyBlock) {
      const int64_t count = std::min(kKeyBlock, keys - key);
      for (int64_t c = 0; c < count; c += panel) {
        const float* packed = scratch + offsets_.keys + (key + c) * depth_;
        multiply({.depth = depth_, .panel = packed, .columns = std::min(panel, used - key - c)}, q, rows,
                 scores.from(0, c, sizeof(float)));
      }
      if (mask_) {
        const auto& strides = mask_->strides;
        const int64_t start = batch * strides[0] + head * strides[1] + query * strides[2] + key * strides[3];
        apply_mask(scores, mask_->block(call, start, strides[2], strides[3]), scratch + offsets_.mask, rows, count);
      }
      for (int64_t r = 0; causal_ && r < rows; ++r) {
        float* row = scores.row<float>(r);
        std::fill(row + std::clamp<int64_t>(query + r + 1 - key, 0, count), row + count, kMinusInfinity);
      }
      kernels_.softmax_step(scores, rows, count, greatest.data(), sums.data(), factors.data());
      if (key > 0) run_routine(scale_rows_, rows, width_, totals, totals, by_row);
      for (int64_t c = 0; c < width_; c += panel) {
        const float* packed = scratch + offsets_.values + c * used + key * kernels_.panel_width(c, width_);
        multiply({.depth = count, .panel = packed, .columns = std::min(panel, width_ - c), .accumulate = key > 0},
                 scores, rows, totals.from(0, c, sizeof(float)));
      }
    }
    for (int64_t r = 0; r < rows; ++r) factors[r] = sums[r] == 0 ? 0 : 1 / sums[r];
    const Block result = head_of(call, result_, batch, head, query);
    run_routine(scale_rows_, rows, width_, result_.dtype == DType::F32 ? result : totals, totals, by_row);
    if (result_.dtype != DType::F32) run_routine(narrow_, rows, width_, result, totals);
  }

  const Microkernels& kernels_ = microkernels();
  Window q_, k_, v_, result_;
  std::optional<Window> mask_;
  float scale_;
  bool causal_;
  int64_t queries_, keys_, heads_, depth_, width_, padded_width_;
  Routine narrow_;
  Routine add_ = op_routine(Op::Add, DType::F32), scale_rows_ = op_routine(Op::Mul, DType::F32);
  Routine select_ = op_routine(Op::Select, DType::F32);
  Layout scratch_;
  struct {
    size_t keys, values, queries, scores, mask, totals;  // in floats
  } offsets_{};
};

}  // namespace

std::unique_ptr<Job> make_attention_job(const Group& group, Sizes sizes) {
  return std::make_unique<AttentionJob>(std::get<AttentionCore>(group.core), group, sizes);
}

}  // namespace cupola::cpu
