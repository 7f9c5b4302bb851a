#include "backends/cuda/hopper.hpp"

#include <algorithm>

#include "backends/cuda/driver.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

CUtensorMapSwizzle swizzle_of(DType dtype, cuuint32_t row_elements) {
  const size_t bytes = row_elements * size_of(dtype);
  if (bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  return bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
}

// The instruction's depth and types.
std::string_view mma_types(DType dtype) {
  switch (dtype) {
    case DType::I8: return "k32.s32.s8.s8";
    case DType::U8: return "k32.s32.u8.s8";
    case DType::F8E4M3: return "k32.f32.e4m3.e4m3";
    case DType::F16: return "k16.f32.f16.f16";
    case DType::BF16: return "k16.f32.bf16.bf16";
    default: return "k8.f32.tf32.tf32";
  }
}

CUtensorMapDataType map_type(DType dtype) {
  if (is_quantised(dtype)) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  if (dtype == DType::F32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  return dtype == DType::F16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
}

}  // namespace

MappedOperand map_operand(const Group& group, const Operand& operand, const Call& call) {
  const DType dtype = group.slots[operand.slot].dtype;
  const auto bytes = [&](const Expr& elements) { return evaluate(elements, call.sizes) * size_of(dtype); };
  MappedOperand mapped{dtype, static_cast<std::byte*>(call.slots[operand.slot]) + bytes(operand.offset), {}, {}};
  for (size_t axis = operand.shape.size(); axis-- > 0;) {
    if (!mapped.sizes.empty()) {
      const cuuint64_t below = mapped.sizes.back() * (mapped.strides.empty() ? size_of(dtype) : mapped.strides.back());
      mapped.strides.push_back(operand.shape[axis] == 1 ? (below + 15) / 16 * 16 : bytes(operand.strides[axis]));
    }
    mapped.sizes.push_back(evaluate(operand.shape[axis], call.sizes));
  }
  return mapped;
}

bool fits_tensor_map(const Group& group, const Operand& operand) {
  const auto unit = static_cast<int64_t>(16 / size_of(group.slots[operand.slot].dtype));
  for (size_t axis = 0; axis + 1 < operand.shape.size(); ++axis) {
    if (operand.shape[axis] != 1 && (operand.strides[axis] == 0 || !exact_div(operand.strides[axis], unit)))
      return false;
  }
  return operand.strides.back() == 1 && exact_div(operand.offset, unit);
}

CUtensorMap box_map(const MappedOperand& operand, std::span<const cuuint32_t> box) {
  CUtensorMap map;
  const std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
  CUPOLA_CU(cuTensorMapEncodeTiled, &map, map_type(operand.dtype), static_cast<cuuint32_t>(box.size()), operand.data,
            operand.sizes.data(), operand.strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle_of(operand.dtype, box[0]), CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

CUtensorMap tap_map(MappedOperand image, const ConvAttr& conv, std::array<int64_t, 2> kernel,
                    std::array<cuuint32_t, 2> box, bool groups_of_lines) {
  // The corners bound the first tap of each window, measured from the image's corners, width first.
  std::array<int, 3> lower{}, upper{};
  std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
  if (conv.groups > 1) {
    // With a group's channels as an axis of their own, what lies past them reads as zeros.
    image.sizes[0] /= conv.groups;
    image.sizes.push_back(conv.groups);
    image.strides.push_back(image.sizes[0] * size_of(image.dtype));
  }
  for (size_t axis = 0; axis < 2; ++axis) {
    lower[1 - axis] = static_cast<int>(-conv.pad_before[axis]);
    upper[1 - axis] = static_cast<int>(conv.pad_after[axis] - (kernel[axis] - 1) * conv.dilation[axis]);
    steps[2 - axis] = static_cast<cuuint32_t>(conv.stride[axis]);
  }
  if (groups_of_lines) {
    // The images take the place of the height.
    image.sizes.erase(image.sizes.begin() + 2);
    image.strides.erase(image.strides.begin() + 1);
    lower[1] = upper[1] = 0;
    steps[2] = 1;
  }
  CUtensorMap map;
  CUPOLA_CU(cuTensorMapEncodeIm2col, &map, map_type(image.dtype), static_cast<cuuint32_t>(image.sizes.size()),
            image.data, image.sizes.data(), image.strides.data(), lower.data(), upper.data(), box[0], box[1],
            steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(image.dtype, box[0]),
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

std::string mma_source(const std::string& name, DType dtype, int columns, bool a_in_registers, bool b_transposed) {
  const int sums = columns / 2;
  std::string registers, constraints;
  for (int i = 0; i < sums; ++i) {
    registers += fmt::format("{}%{}", i == 0 ? "" : ",", i);
    constraints += fmt::format("{}\"+{}\"(sums[{}])", i == 0 ? "" : ",", is_integer(dtype) ? 'r' : 'f', i);
  }
  const int b = sums, flag = sums + 1, a = sums + 2;
  std::string options = is_integer(dtype) ? "" : ", 1, 1";  // the operands' signs
  if (is_half(dtype)) options += fmt::format("{}, {:d}", a_in_registers ? "" : ", 0", b_transposed);
  return fmt::format(
      R"(INLINE void {}({} (&sums)[{}], {}, u64 b, bool accumulate) {{
  asm volatile("{{.reg .pred p; setp.ne.u32 p, %{}, 0; wgmma.mma_async.sync.aligned.m64n{}{} {{{}}}, {}, %{}, p{};}}"
               : {} : "l"(b), "r"(u32(accumulate)), {});
}}
)",
      name, is_integer(dtype) ? "int" : "float", sums, a_in_registers ? "const u32 (&a)[4]" : "u64 a", flag, columns,
      mma_types(dtype), registers,
      a_in_registers ? fmt::format("{{%{},%{},%{},%{}}}", a, a + 1, a + 2, a + 3) : fmt::format("%{}", a), b, options,
      constraints, a_in_registers ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("l"(a))");
}

}  // namespace cupola::cuda
