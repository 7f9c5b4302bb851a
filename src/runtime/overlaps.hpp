// Weights that are different views of one storage in PyTorch. An engine holds each apart.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/engine_file.hpp"

namespace cupola {

struct WeightSource {
  std::string name;
  Tensor tensor;
  uintptr_t begin, end;  // where it was read from
};

// Adds an unused entry to Blueprint::weights for each set that overlaps. Its key is their names with a NUL after each.
void note_overlaps(Blueprint& blueprint, std::vector<WeightSource> sources);
// The names in such a key. None for the name of a weight.
std::vector<std::string> overlapping_names(std::string_view key);

}  // namespace cupola
