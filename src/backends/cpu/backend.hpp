// The CPU backend: the default where there is no GPU, and what folds constants for the others.
#pragma once

#include <memory>

#include "plan/backend.hpp"

namespace cupola::cpu {

// Its memory is host memory, and its work is complete when `Sequence::run` returns.
std::shared_ptr<Backend> make_backend();

}  // namespace cupola::cpu
