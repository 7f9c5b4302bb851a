#include "backends/cpu/narrow_product.hpp"

#include <numeric>

#include "backends/cpu/dot_kernels.hpp"
#include "platform/processor.hpp"

namespace cupola::cpu {
namespace {

constexpr int64_t kWordBytes = 4;

// As wide as the float kernels, so that whatever limits those limits these. Only AVX2's have eight lanes.
const DotKernels* dot_kernels() {
  const ProcessorFeatures has = processor_features();
  for (const auto& [kernels, usable] :
       {std::pair(&kAvx512VnniKernels, has.avx512_vnni), std::pair(&kAvxVnniKernels, has.avx_vnni),
        std::pair(&kAvx2Kernels, true), std::pair(&kNeonDotKernels, has.neon_dot)}) {
    if (usable && kernels->lanes == microkernels().lanes) return kernels;
  }
  return nullptr;
}

bool describe_as_words(Operand& operand, Group& group) {
  const auto divide = [](Expr& bytes) {
    const std::optional<Expr> words = exact_div(bytes, kWordBytes);
    bytes = words.value_or(0);
    return words.has_value();
  };
  if (operand.strides.back() != 1 || !divide(operand.shape.back()) || !divide(operand.offset)) return false;
  group.slots[operand.slot].dtype = DType::F32;
  return std::all_of(operand.strides.begin(), operand.strides.end() - 1, divide);
}

}  // namespace

std::optional<ProductForm> narrow_form(const Group& group) {
  ProductForm form{microkernels(), group};
  const std::vector<Operand*> operands = operands_of(form.operands.core);
  Operand &left = *operands[0], &weights = *operands[1];
  const DType dtype = group.slots[left.slot].dtype;
  const auto* conv = std::get_if<ConvCore>(&group.core);
  if (!is_narrow(group) || dtype == DType::F8E4M3 ||
      (conv != nullptr ? conv->attr.groups != 1 : weights.shape[0] != 1)) {
    return std::nullopt;
  }
  const Expr depth = element_count(std::span(weights.shape).subspan(conv != nullptr ? 1 : 2));
  if (!describe_as_words(weights, form.operands)) return std::nullopt;
  if (is_float(dtype)) {
    const bool four_bits = operands.size() > 2;
    form.kernels.multiply = four_bits ? form.kernels.multiply_int4 : form.kernels.multiply_int8;
    form.kernels.depth_per_word = four_bits ? 8 : 4;
    return form;
  }

  const DotKernels* dot = dot_kernels();
  if (dot == nullptr || !provably_less_equal(depth, kLongestByteSum) || !describe_as_words(left, form.operands)) {
    return std::nullopt;
  }
  const bool flips = dot->takes_unsigned != (dtype == DType::U8);
  form.kernels.panel_columns = dot->panel_columns;
  form.kernels.multiply = flips ? dot->multiply_flipped : dot->multiply;
  form.start_per_weight = !flips ? 0 : dot->takes_unsigned ? -128 : 128;
  return form;
}

void find_starts(const Window& words, const std::byte* weights, int32_t start_per_weight, int32_t* starts) {
  for (int64_t column = 0; column < words.shape[1] && start_per_weight != 0; ++column) {
    const auto* first = reinterpret_cast<const int8_t*>(weights) + column * words.strides[1] * kWordBytes;
    starts[column] = std::accumulate(first, first + words.shape[2] * kWordBytes, 0) * start_per_weight;
  }
}

}  // namespace cupola::cpu
