// Rearranges operands for the microkernels.
#include <array>

#include "backends/cpu/microkernels.hpp"

namespace cupola::cpu {

void widen_block(const Block& to, const Block& from, DType dtype, int64_t rows, int64_t columns) {
  const Routine widen = convert_routine(dtype, DType::F32), copy = copy_routine(sizeof(float));
  if (dtype == DType::F32 || from.column_stride == 1) return run_routine(widen, rows, columns, to, from);
  // Conversion needs contiguous elements, so go through a small buffer.
  constexpr int64_t kSide = 64;
  std::array<float, kSide * kSide> buffer;
  const size_t bytes = size_of(dtype);
  for (int64_t r = 0; r < rows; r += kSide) {
    for (int64_t c = 0; c < columns; c += kSide) {
      const int64_t height = std::min(kSide, rows - r), width = std::min(kSide, columns - c);
      const Block in = from.from(r, c, bytes), out = to.from(r, c, sizeof(float)), held{buffer.data(), kSide};
      if (from.row_stride == 1) {
        run_routine(widen, width, height, held, Block{in.data, in.column_stride});
        run_routine(copy, height, width, out, Block{buffer.data(), 1, kSide});
      } else {
        run_routine(copy_routine(bytes), height, width, held, in);
        run_routine(widen, height, width, out, held);
      }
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
