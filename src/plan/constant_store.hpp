// The constants that a model's methods share on the device. They are found by value, as each method folds its own.
#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>

#include "plan/backend.hpp"

namespace cupola {

// One thread uses it at a time.
class ConstantStore {
 public:
  struct Placed {
    Memory allocation;
    std::span<const std::byte> bytes;
  };
  // For each packing's name, or "" for none.
  using Packings = std::map<std::string, Placed>;

  // Where these values are so far. The tensor's bytes must live until `forget_addresses`.
  Packings& packings_of(const Tensor& tensor);
  void forget_addresses() { by_address_.clear(); }

 private:
  std::map<std::string, Packings> by_value_;
  std::map<std::pair<uintptr_t, size_t>, Packings*> by_address_;
};

}  // namespace cupola
