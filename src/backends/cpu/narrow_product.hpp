// Narrow products, described so that the float product's blocking and packing serve them too: several neighbouring
// weights make one 32-bit word, which moves as a float does.
#pragma once

#include <optional>

#include "backends/cpu/product.hpp"

namespace cupola::cpu {

struct ProductForm {
  Microkernels kernels;
  Group operands;  // the group, with the operands that come in words described as F32
  // What each column's sum starts from, for each unit of the sum of its weights. It makes up for flipped signs.
  std::optional<int32_t> start_per_weight = {};
};

// None where the processor has no integer dot product, or the operands do not come in whole words.
// The weights must be constant.
std::optional<ProductForm> narrow_form(const Group& group);

// Fills `starts`, which has room for whole vectors of columns.
void find_starts(const Window& words, const std::byte* weights, int32_t start_per_weight, int32_t* starts);

}  // namespace cupola::cpu
