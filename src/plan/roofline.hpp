// What a group must move and multiply, and how fast a device can do either.
#pragma once

#include <compare>
#include <optional>

#include "plan/backend.hpp"

namespace cupola {

struct Arithmetic {
  DType dtype;
  bool tf32 = false;
  auto operator<=>(const Arithmetic&) const = default;
};

// The least that any kernel for the group does in one run.
struct Work {
  double bytes = 0;                      // each element that it reads or writes, once
  double flops = 0;                      // in its products, at two for each multiply and add
  std::optional<Arithmetic> arithmetic;  // of those products
};
Work work_of(const Group& group, Sizes sizes);

// Each times a large kernel, once in a process: a pass over memory, and a matrix product.
double peak_bytes_per_second(Backend& backend);
double peak_flops_per_second(Backend& backend, Arithmetic arithmetic);

}  // namespace cupola
