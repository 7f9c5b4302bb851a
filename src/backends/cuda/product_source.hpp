// The generated part that the Hopper kernels for MatMul and Conv have in common.
#pragma once

#include <string>
#include <string_view>

#include "backends/cuda/gemm_weights.hpp"

namespace cupola::cuda {

struct ProductSource {
  // Defines Operands, Epilogue, the sizes of the result, the weights' address, and the geometry of the convolution.
  // Without `conv` that is of one tap. The epilogue gives back what has statistics, or else the slots `returned`.
  ProductSource(const Group& group, const Weights& weights, int weight_slot, int width, const ConvCore* conv,
                const std::vector<int>& returned = {});

  void constant(std::string_view name, int64_t value);
  void size(std::string_view name, const Expr& value);  // a function of the Operands

  std::string text;
};

// These kernels count rows in 32 bits.
int64_t checked_rows(const Expr& count, Sizes sizes);

}  // namespace cupola::cuda
