// The greatest of a few runs of contiguous channels, as in max pooling, whose windows are listed in small tables.
#include <algorithm>
#include <array>
#include <bit>

#include "backends/cpu/kernel.hpp"
#include "backends/cpu/layer_kernels.hpp"
#include "backends/cpu/tiling.hpp"

namespace cupola::cpu {
namespace {

using Code = Instruction::Code;

constexpr int64_t kMostTaps = 32, kLeastChannels = 16, kMostTableEntries = 1 << 14;

// One of the outer axes but the channels.
struct PixelAxis {
  int64_t extent, result_stride;
  std::vector<int64_t> offsets;  // [extent, taps]; those of all axes add up to a tap's place
};

class PoolingJob final : public Job {
 public:
  PoolingJob(std::vector<PixelAxis> axes, int64_t taps, int64_t channels, int input, Window result)
      : axes_(std::move(axes)), taps_(taps), channels_(channels), input_(input), result_(std::move(result)) {}

  size_t scratch_bytes() const override { return 0; }

  void run(const Call& call) const override {
    int64_t pixels = 1;
    for (const PixelAxis& axis : axes_) pixels *= axis.extent;
    parallel_runs(pixels, taps_ * channels_, [&](int64_t first, int64_t last, int /*thread*/) {
      const PixelAxis& inner = axes_.back();
      while (first < last) {
        std::array<int64_t, kMostTaps> line{}, offsets{};
        auto* result = static_cast<float*>(result_.block(call, 0, 0, 1).data);
        int64_t rest = first / inner.extent;
        for (auto axis = axes_.rbegin() + 1; axis != axes_.rend(); rest /= axis->extent, ++axis) {
          const int64_t at = rest % axis->extent;
          result += at * axis->result_stride;
          for (int64_t tap = 0; tap < taps_; ++tap) line[tap] += axis->offsets[at * taps_ + tap];
        }
        for (int64_t x = first % inner.extent; x < inner.extent && first < last; ++x, ++first) {
          for (int64_t tap = 0; tap < taps_; ++tap) offsets[tap] = line[tap] + inner.offsets[x * taps_ + tap];
          kernels_.greatest(static_cast<const float*>(call.slots[input_]), offsets.data(), taps_, channels_,
                            result + x * inner.result_stride);
        }
      }
    });
  }

 private:
  LayerKernels kernels_ = layer_kernels();
  std::vector<PixelAxis> axes_;
  int64_t taps_, channels_;
  int input_;
  Window result_;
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

}  // namespace

std::unique_ptr<Job> make_pooling_job(const Program& program, const std::vector<Slot>& slots) {
  const std::vector<Instruction>& code = program.code;
  if (code.size() != 3 || code[0].code != Code::Load || code[1].code != Code::Reduce || code[1].op != Op::Max ||
      code[2].code != Code::Store || code[2].args[0] != 1 || program.outer < 2 || writes_may_collide(program)) {
    return nullptr;
  }
  const Instruction &load = code[0], &store = code[2];
  const int channel = program.outer - 1;
  const int64_t taps = element_count(std::span(program.loops).subspan(program.outer)).constant();
  const int64_t channels = program.loops[channel].constant();
  if (slots[load.slot].dtype != DType::F32 || slots[store.slot].dtype != DType::F32 || taps < 1 || taps > kMostTaps ||
      channels < kLeastChannels || stride_along(load.index, channel) != Expr(1) ||
      stride_along(store.index, channel) != Expr(1) || std::ranges::count(program.loops, Expr(0)) > 0) {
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
  for (int axis = program.outer; axis < program.rank(); ++axis) {
    if (depends_on(store.index, Atom::Kind::Axis, axis)) return nullptr;
  }
  std::vector<PixelAxis> axes;
  for (int axis = 0; axis < channel; ++axis) {
    const int64_t extent = program.loops[axis].constant();
    const std::optional<Expr> stride = stride_along(store.index, axis);
    if (!stride || !stride->is_constant() || extent * taps > kMostTableEntries) return nullptr;
    axes.push_back({extent, stride->constant(), tabulate(parts[axis], program, axis)});
  }
  return std::make_unique<PoolingJob>(std::move(axes), taps, channels, load.slot,
                                      Window{.slot = store.slot, .offset = store.index.offset()});
}

}  // namespace cupola::cpu
