// Matmuls and convolutions by oneDNN, in pieces that our own threads share.
#pragma once

#include <optional>

#include "plan/backend.hpp"

namespace cupola::cpu {

// None where the library is missing or switched off, or the product is small or of a kind that it is not given.
std::optional<Tactic> onednn_tactic(const Group& group, Sizes hints);
// For a product of any size. Null for another kind; throws Unsupported where oneDNN declines.
std::shared_ptr<const Kernel> make_onednn_kernel(const Group& group);

}  // namespace cupola::cpu
