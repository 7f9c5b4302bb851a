// The host's side of kernels/hopper.cuh: tensor maps, and matrix instructions of any width.
#pragma once

#include <array>
#include <span>
#include <string>

#include "backends/cuda/launch.hpp"

namespace cupola::cuda {

constexpr int kSwizzleBytes = 128;

// An operand at the sizes of one call, with its axes innermost first, as tensor maps want them.
struct MappedOperand {
  DType dtype;
  void* data;
  std::vector<cuuint64_t> sizes;
  std::vector<cuuint64_t> strides;  // in bytes, for each axis but the first
};
MappedOperand map_operand(const Group& group, const Operand& operand, const Call& call);
// Whether its last axis is contiguous, and its start and other strides are multiples of 16 bytes.
bool fits_tensor_map(const Group& group, const Operand& operand);

// Both land in shared memory in the swizzle of their rows' width, with zeros for what lies outside. F32 is rounded to
// TF32.
CUtensorMap box_map(const MappedOperand& operand, std::span<const cuuint32_t> box);
// For one tap of a 2-D convolution whose kernel is [height, width]. The box is [channels, windows].
// Groups are the last axis. With `groups_of_lines`, the images replace the height.
CUtensorMap tap_map(MappedOperand image, const ConvAttr& conv, std::array<int64_t, 2> kernel,
                    std::array<cuuint32_t, 2> box, bool groups_of_lines);

// Defines one wgmma of 64 rows, `columns` columns and 32 bytes of depth (F32 means TF32):
//   INLINE void name(Sum (&sums)[columns / 2], A a, u64 b, bool accumulate);
// Sum is int where `dtype`, that of a, is I8 or U8, and b is then I8. Otherwise it is float, and b has a's type.
// A is a descriptor, or `const u32 (&)[4]` for registers. A transposed b has its columns contiguous, not its depth.
std::string mma_source(const std::string& name, DType dtype, int columns, bool a_in_registers = false,
                       bool b_transposed = false);

}  // namespace cupola::cuda
