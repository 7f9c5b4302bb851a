// Rearranges operands for the microkernels.
#include <array>

#include "backends/cpu/microkernels.hpp"

namespace cupola::cpu {

void widen_block(const Block& to, const Block& from, DType dtype, int64_t rows, int64_t columns) {
  const Routine widen = convert_routine(dtype, DType::F32);
  if (dtype == DType::F32 || from.column_stride == 1) return run_routine(widen, rows, columns, to, from);
  // Conversion needs contiguous elements, so they are first gathered in a small buffer.
  constexpr int64_t kSide = 64;
  std::array<uint16_t, kSide * kSide> buffer;
  const Block held{buffer.data(), kSide};
  const Routine gather = copy_routine(size_of(dtype));
  for (int64_t r = 0; r < rows; r += kSide) {
    for (int64_t c = 0; c < columns; c += kSide) {
      const int64_t height = std::min(kSide, rows - r), width = std::min(kSide, columns - c);
      run_routine(gather, height, width, held, from.from(r, c, size_of(dtype)));
      run_routine(widen, height, width, to.from(r, c, sizeof(float)), held);
    }
  }
}

void pack_panel(const Microkernels& kernels, const Block& weights, DType dtype, int64_t depth, int64_t columns,
                int64_t column, float* packed) {
  const int64_t width = kernels.panel_width(column, columns), used = std::min(width, columns - column);
  float* panel = packed + column * depth;
  if (used < width) std::fill_n(panel, depth * width, 0.0f);
  widen_block({panel, width}, weights.from(0, column, size_of(dtype)), dtype, depth, used);
}

}  // namespace cupola::cpu
