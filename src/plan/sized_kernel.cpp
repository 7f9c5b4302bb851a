#include "plan/sized_kernel.hpp"

#include <algorithm>
#include <cstring>

#include "plan/arena.hpp"
#include "plan/tuning_points.hpp"

namespace cupola {
namespace {

Packing packing_or_copy(const Kernel& kernel, const Group& group, int slot) {
  if (std::optional<Packing> packing = kernel.packing(slot)) return std::move(*packing);
  const size_t bytes = static_cast<size_t>(group.slots[slot].count.constant()) * size_of(group.slots[slot].dtype);
  return {"plain", bytes, [bytes](const std::byte* from, std::byte* to) { std::copy_n(from, bytes, to); }};
}

}  // namespace

std::string packings_of(const Kernel& kernel, const Group& group) {
  std::string text;
  for (int slot = 0; slot < std::ssize(group.slots); ++slot) {
    if (group.slots[slot].constant) text += packing_or_copy(kernel, group, slot).name + "; ";
  }
  return text;
}

SizedKernel::SizedKernel(const Group& group, std::vector<Part> parts)
    : extents_(extents_of(group)), parts_(std::move(parts)), slots_(group.slots.size()) {
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    if (group.slots[slot].constant) slots_[slot] = pack_slot(group, slot);
  }
}

SizedKernel::PackedSlot SizedKernel::pack_slot(const Group& group, int slot) const {
  std::vector<Packing> packings;
  std::vector<Share> places, shares;
  Packing all{"", 0, {}};
  for (const Part& part : parts_) {
    Packing packing = packing_or_copy(*part.kernel, group, slot);
    const auto known = std::ranges::find(packings, packing.name, &Packing::name) - packings.begin();
    if (known == std::ssize(packings)) {
      places.push_back({align_for_device(all.bytes), packing.bytes});
      all.bytes = places.back().offset + packing.bytes;
      all.name += packing.name + "; ";
      packings.push_back(std::move(packing));
    }
    shares.push_back(places[known]);
  }
  if (packings.size() == 1) return {parts_[0].kernel->packing(slot), {}};
  all.pack = [packings, places, bytes = all.bytes](const std::byte* from, std::byte* to) {
    std::memset(to, 0, bytes);
    for (size_t i = 0; i < packings.size(); ++i) packings[i].pack(from, to + places[i].offset);
  };
  return {std::move(all), std::move(shares)};
}

size_t SizedKernel::part_for(Sizes sizes) const {
  const std::vector<int64_t> called = evaluate(extents_, sizes);
  const auto misfit_of = [&](const Part& part) { return misfit(part.extents, called); };
  return std::ranges::min_element(parts_, {}, misfit_of) - parts_.begin();
}

std::span<const std::byte> SizedKernel::share_of(size_t part, int slot, std::span<const std::byte> packed) const {
  const std::vector<Share>& shares = slots_[slot].shares;
  return shares.empty() ? packed : packed.subspan(shares[part].offset, shares[part].bytes);
}

std::vector<const Kernel*> kernels_in(const Kernel& kernel) {
  const auto* sized = dynamic_cast<const SizedKernel*>(&kernel);
  if (sized == nullptr) return {&kernel};
  std::vector<const Kernel*> kernels;
  for (const SizedKernel::Part& part : sized->parts()) kernels.push_back(part.kernel.get());
  return kernels;
}

}  // namespace cupola
