// Made-up data for trying kernels, and the comparison of what they make of it. Both are quick on huge buffers.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "plan/backend.hpp"

namespace cupola {

// Floats lie between -1 and 1, integers in [0, integer_limit), and most bools are true.
void fill_random(Backend& backend, std::span<std::byte> memory, DType dtype, uint32_t seed, int64_t integer_limit);

// Every float type reads these bytes as NaN.
constexpr std::byte kPoison{0xFF};
void fill_poison(Backend& backend, std::span<std::byte> memory);

// All of a small buffer. Of a large one, windows that are spread evenly from its first element to its last.
Tensor read_sample(Backend& backend, std::span<const std::byte> memory, DType dtype);

// The relative L2 error that rounding can explain between two right kernels of the group.
double tolerance_of(const Group& group);

// What other samples should look like.
class ExpectedSample {
 public:
  explicit ExpectedSample(Tensor sample);
  // Says how `actual` differs, unless it is within `tolerance`. Integers must be equal.
  std::optional<std::string> difference(const Tensor& actual, double tolerance) const;

 private:
  Tensor sample_;
  double norm_ = 0, rms_ = 0;  // of the finite elements
};

}  // namespace cupola
