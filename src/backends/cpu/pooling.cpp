// The greatest of a few runs of contiguous channels, as in max pooling, whose windows are listed in small tables.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "backends/cpu/kernel.hpp"
#include "backends/cpu/layer_kernels.hpp"
#include "backends/cpu/tiling.hpp"

namespace cupola::cpu {
namespace {

using Code = Instruction::Code;

constexpr int64_t kMostTaps = 32, kMostTableEntries = 1 << 14;
constexpr size_t kMostResults = 4;

// One of the outer axes but the channels.
struct PixelAxis {
  int64_t extent;
  std::vector<int64_t> offsets;  // [extent, taps]; those of all axes add up to a tap's place
};

class PoolingJob final : public Job {
 public:
  PoolingJob(std::vector<PixelAxis> axes, int64_t taps, int64_t channels, int input, std::vector<Window> results)
      : axes_(std::move(axes)), taps_(taps), channels_(channels), input_(input), results_(std::move(results)) {}

  size_t scratch_bytes() const override { return 0; }

  void run(const Call& call) const override {
    int64_t pixels = 1;
    for (const PixelAxis& axis : axes_) pixels *= axis.extent;
    parallel_runs(pixels, taps_ * channels_, [&](int64_t first, int64_t last, int /*thread*/) {
      const PixelAxis& inner = axes_.back();
      while (first < last) {
        std::array<int64_t, kMostTaps> line{}, offsets{};
        std::array<Block, kMostResults> rows;
        for (size_t i = 0; i < results_.size(); ++i)
          rows[i] = results_[i].block(call, 0, results_[i].strides.back(), 1);
        int64_t rest = first / inner.extent;
        for (size_t a = axes_.size() - 1; a-- > 0; rest /= axes_[a].extent) {
          const int64_t at = rest % axes_[a].extent;
          for (size_t i = 0; i < results_.size(); ++i) rows[i] = rows[i].from(0, at * results_[i].strides[a], bytes_);
          for (int64_t tap = 0; tap < taps_; ++tap) line[tap] += axes_[a].offsets[at * taps_ + tap];
        }
        for (int64_t x = first % inner.extent; x < inner.extent && first < last; ++x, ++first) {
          for (int64_t tap = 0; tap < taps_; ++tap) offsets[tap] = line[tap] + inner.offsets[x * taps_ + tap];
          void* result = rows[0].from(x, 0, bytes_).data;
          greatest_(call.slots[input_], offsets.data(), taps_, channels_, result);
          for (size_t i = 1; i < results_.size(); ++i)
            std::memcpy(rows[i].from(x, 0, bytes_).data, result, channels_ * bytes_);
        }
      }
    });
  }

 private:
  std::vector<PixelAxis> axes_;
  int64_t taps_, channels_;
  int input_;
  std::vector<Window> results_;  // each gets the same values; a stride for each of the axes
  size_t bytes_ = size_of(results_[0].dtype);
  LayerKernels::Greatest greatest_ = layer_kernels().greatest(results_[0].dtype);
};

// The value of `part`, which has no other outer axis, at each place along `axis` and each tap.
std::vector<int64_t> tabulate(const Expr& part, const Program& program, int axis) {
  const std::span inner = std::span(program.loops).subspan(program.outer);
  const int64_t taps = element_count(inner).constant();
  std::vector<int64_t> offsets(program.loops[axis].constant() * taps);
  for (int64_t tap = 0; tap < taps; ++tap) {
    std::vector<Expr> at(program.outer, Expr(0));
    for (const Expr& place : unflatten(tap, inner)) at.push_back(place);
    for (int64_t i = 0; i < program.loops[axis].constant(); ++i) {
      at[axis] = i;
      offsets[i * taps + tap] = substitute_axes(part, at).constant();
    }
  }
  return offsets;
}

// The instruction that gives the greatest of what the first one loads, in the same type, or -1. Bytes go through F32.
int greatest_in(const std::vector<Instruction>& code, const std::vector<Slot>& slots) {
  if (code.empty() || code[0].code != Code::Load) return -1;
  const DType dtype = slots[code[0].slot].dtype;
  const auto follows = [&](int id, Code wanted) {
    return id + 1 < std::ssize(code) && code[id].code == wanted && code[id].args[0] == id - 1;
  };
  const auto is_max = [&](int id) { return follows(id, Code::Reduce) && code[id].op == Op::Max; };
  if (dtype == DType::F32) return is_max(1) ? 1 : -1;
  const bool widens =
      (dtype == DType::I8 || dtype == DType::U8) && follows(1, Code::Cast) && code[1].narrow == DType::F32;
  return widens && is_max(2) && follows(3, Code::Saturate) && code[3].narrow == dtype ? 3 : -1;
}

// Where it stores the greatest values as they are, with contiguous channels.
std::optional<Window> result_of(const Instruction& store, int greatest, const Program& program,
                                const std::vector<Slot>& slots) {
  const int channel = program.outer - 1;
  if (store.code != Code::Store || store.args[0] != greatest || store.args[1] >= 0 ||
      slots[store.slot].dtype != slots[program.code[0].slot].dtype || stride_along(store.index, channel) != Expr(1)) {
    return std::nullopt;
  }
  for (int axis = program.outer; axis < program.rank(); ++axis) {
    if (depends_on(store.index, Atom::Kind::Axis, axis)) return std::nullopt;
  }
  Window result{.slot = store.slot, .dtype = slots[store.slot].dtype, .offset = store.index.offset()};
  for (int axis = 0; axis < channel; ++axis) {
    const std::optional<Expr> stride = stride_along(store.index, axis);
    if (!stride || !stride->is_constant()) return std::nullopt;
    result.strides.push_back(stride->constant());
  }
  return result;
}

}  // namespace

std::unique_ptr<Job> make_pooling_job(const Program& program, const std::vector<Slot>& slots) {
  const std::vector<Instruction>& code = program.code;
  const int greatest = greatest_in(code, slots);
  if (greatest < 0 || code.size() > greatest + 1 + kMostResults || program.outer < 2 || writes_may_collide(program))
    return nullptr;
  const Instruction& load = code[0];
  const int channel = program.outer - 1;
  const int64_t taps = element_count(std::span(program.loops).subspan(program.outer)).constant();
  const int64_t channels = program.loops[channel].constant();
  if (taps < 1 || taps > kMostTaps || channels < kLeastPooledChannels || stride_along(load.index, channel) != Expr(1) ||
      std::ranges::count(program.loops, Expr(0)) > 0) {
    return nullptr;
  }

  // The terms without an outer axis go with the first.
  std::vector<Expr> parts(program.outer, Expr(0));
  parts[0] = load.index.offset();
  for (const Expr::Term& term : load.index.terms()) {
    const Expr part = Expr::from_terms(0, {term});
    const uint32_t outer = axes_in(part, {}) & ((1U << program.outer) - 1);
    if (std::popcount(outer) > 1) return nullptr;
    Expr& sum = parts[outer == 0 ? 0 : std::countr_zero(outer)];
    sum = sum + part;
  }
  std::vector<Window> results;
  for (const Instruction& store : std::span(code).subspan(greatest + 1)) {
    const std::optional<Window> result = result_of(store, greatest, program, slots);
    if (!result) return nullptr;
    results.push_back(*result);
  }
  std::vector<PixelAxis> axes;
  for (int axis = 0; axis < channel; ++axis) {
    const int64_t extent = program.loops[axis].constant();
    if (extent * taps > kMostTableEntries) return nullptr;
    axes.push_back({extent, tabulate(parts[axis], program, axis)});
  }
  return std::make_unique<PoolingJob>(std::move(axes), taps, channels, load.slot, std::move(results));
}

}  // namespace cupola::cpu
