#include "backends/cuda/gemm_weights.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

// Tensor cores ignore the low bits of a TF32 operand, so rounding is done here.
void round_to_tf32(std::byte* values, size_t bytes) {
  for (size_t at = 0; at < bytes; at += 4) {
    uint32_t bits = 0;
    std::memcpy(&bits, values + at, 4);
    if ((bits & 0x7f800000U) != 0x7f800000U) bits = (bits + 0x1000U) & ~0x1fffU;
    std::memcpy(values + at, &bits, 4);
  }
}

// Of the weights as rounded, so that subtracting a row's mean afterwards cancels exactly what it added.
void write_column_sums(const Weights& layout, const std::byte* weights, std::byte* to) {
  static const auto values_of = [](DType dtype) {
    std::vector<float> values(size_t{1} << 16);
    for (size_t bits = 0; bits < values.size(); ++bits) {
      const auto half = static_cast<uint16_t>(bits);
      values[bits] = static_cast<float>(as_double(load_scalar(dtype, &half)));
    }
    return values;
  };
  static const std::array tables = {values_of(DType::F16), values_of(DType::BF16)};
  const std::vector<float>& values = tables[layout.dtype == DType::F16 ? 0 : 1];
  std::vector<uint16_t> column_bits(layout.channels);
  for (int64_t column = 0; column < layout.columns; ++column) {
    std::memcpy(column_bits.data(), weights + layout.source_column(column) * layout.channels * 2,
                column_bits.size() * 2);
    double sum = 0;
    for (const uint16_t bits : column_bits) sum += values[bits];
    store_scalar(DType::F32, sum, to + column * 4);
  }
}

}  // namespace

int64_t Weights::source_column(int64_t tiled) const {
  const int64_t padded = tiled_columns() / groups, real = columns / groups;
  if (tiled >= tiled_columns() || tiled % padded >= real) return -1;
  if (pair_distance > 0) return paired_column(pair_distance, tiled / 2, tiled % 2).constant();
  return tiled / padded * real + tiled % padded;
}

Packing pack_weights(const Weights& layout, int width) {
  const auto bytes =
      static_cast<size_t>(layout.packed_bytes() + (layout.with_column_sums ? layout.packed_columns() * 4 : 0));
  const int64_t taps = layout.taps, tap_bytes = layout.channels * static_cast<int64_t>(size_of(layout.dtype));
  const auto pack = [=](const std::byte* from, std::byte* to) {
    std::memset(to, 0, bytes);
    for (int64_t place = 0; place < layout.packed_columns(); ++place) {
      // Of every eight accumulator columns, thread q of a quad holds 2q and 2q + 1.
      const int64_t inside = place % (int64_t{4} * width),
                    column = place - inside + inside % 8 / 2 * width + inside / 8 * 2 + inside % 2;
      const int64_t source_column = layout.source_column(column);
      if (source_column < 0) continue;
      const std::byte* source = from + source_column * taps * tap_bytes;
      const int64_t step_bytes = layout.step_bytes, pieces = step_bytes / 16, swizzle = place * pieces / 8 % pieces;
      for (int64_t tap = 0; tap < taps; ++tap) {
        for (int64_t at = 0; at < tap_bytes; at += 16) {
          const int64_t step = tap * layout.steps_per_tap() + at / step_bytes, piece = at / 16 % pieces ^ swizzle;
          std::memcpy(to + (step * layout.packed_columns() + place) * step_bytes + piece * 16,
                      source + tap * tap_bytes + at, std::min<int64_t>(16, tap_bytes - at));
        }
      }
    }
    if (layout.dtype == DType::F32) round_to_tf32(to, bytes);
    if (layout.with_column_sums) write_column_sums(layout, from, to + layout.packed_bytes());
  };
  return {fmt::format("hopper {}/{}x{}x{} by {} pairs {} in {}", layout.tiled_columns(), layout.groups, taps,
                      layout.channels, width, layout.pair_distance, bytes),
          bytes, pack};
}

}  // namespace cupola::cuda
