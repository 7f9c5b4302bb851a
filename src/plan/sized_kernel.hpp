// Several kernels for one group, each for the sizes at which it won.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "plan/backend.hpp"

namespace cupola {

// How a kernel wants each constant of its group, the plain ones too. Equal text means the same bytes.
std::string packings_of(const Kernel& kernel, const Group& group);

// No backend runs it: a Binding launches the part that suits its sizes. Where the parts want a constant packed in
// different ways, its own packing is all of those, one after another.
class SizedKernel final : public Kernel {
 public:
  struct Part {
    std::vector<int64_t> extents;  // those of extents_of(group) at which it was chosen
    std::string tactic;
    std::shared_ptr<const Kernel> kernel;
  };

  SizedKernel(const Group& group, std::vector<Part> parts);

  std::span<const Part> parts() const { return parts_; }
  const Shape& extents() const { return extents_; }
  size_t part_for(Sizes sizes) const;
  // What a part reads of a constant slot's packed bytes.
  std::span<const std::byte> share_of(size_t part, int slot, std::span<const std::byte> packed) const;

  size_t workspace_bytes(Sizes sizes) const override { return parts_[part_for(sizes)].kernel->workspace_bytes(sizes); }
  std::optional<Packing> packing(int slot) const override { return slots_[slot].packing; }

 private:
  struct Share {
    size_t offset, bytes;
  };
  struct PackedSlot {
    std::optional<Packing> packing;
    std::vector<Share> shares;  // for each part; empty where they all read the whole
  };

  PackedSlot pack_slot(const Group& group, int slot) const;

  Shape extents_;
  std::vector<Part> parts_;
  std::vector<PackedSlot> slots_;
};

// The backend's own kernels that `kernel` stands for.
std::vector<const Kernel*> kernels_in(const Kernel& kernel);

}  // namespace cupola
