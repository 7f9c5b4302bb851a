// Constants on the device, each once for each packing that a kernel asks for.
#pragma once

#include <map>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "plan/plan.hpp"

namespace cupola {

// Tensors are told apart by their addresses, so they must outlive the pool.
class ConstantPool {
 public:
  // See PlanOptions::borrow_constants.
  explicit ConstantPool(Backend& backend, bool borrow = false)
      : backend_(&backend), borrows_(borrow && backend.uses_host_memory()) {}

  // Sets PlannedStep::constants for the steps' kernels. What the pool lacks goes into one new allocation, in order of
  // first use, so that the constants of neighbouring launches are adjacent.
  void place(const Schedule& schedule, std::span<PlannedStep> steps);

  const std::vector<Memory>& allocations() const { return allocations_; }
  size_t bytes() const { return bytes_; }

 private:
  // A tensor's bytes and how many, then for a packed tensor its shape and the packing's name.
  using Key = std::tuple<uintptr_t, size_t, std::vector<int64_t>, std::string>;

  Backend* backend_;
  bool borrows_;
  std::map<Key, std::span<const std::byte>> placed_;
  std::vector<Memory> allocations_;
  size_t bytes_ = 0;
};

}  // namespace cupola
