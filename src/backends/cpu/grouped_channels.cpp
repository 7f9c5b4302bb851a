// Reduces groups of neighbouring channels over an image, as a channels-last group norm does. One loop nest would read a
// few bytes of each pixel for each group. Here chunks of whole pixels are reduced first, and then combined.
#include <algorithm>
#include <array>

#include "backends/cpu/kernel.hpp"
#include "backends/cpu/tiling.hpp"
#include "fuse/long_reductions.hpp"

namespace cupola::cpu {
namespace {

constexpr size_t kMostSlots = 24;

// A chunk stays in cache between the passes of a variance. A ragged last one would slow all their indices.
std::optional<int64_t> chunk_for(int64_t pixels) {
  constexpr int64_t kShortest = 16, kUsual = 64, kLongest = 256;
  if (pixels < kLongest) return std::nullopt;
  for (int64_t length = kUsual; length <= kLongest; ++length) {
    if (pixels % length == 0) return length;
  }
  for (int64_t length = kUsual; length >= kShortest; --length) {
    if (pixels % length == 0) return length;
  }
  return std::nullopt;
}

struct Parts {
  std::vector<Group> groups;
  std::vector<size_t> offsets;  // in the workspace, of the slots that they add
  Layout workspace;
};

class PartsJob final : public Job {
 public:
  PartsJob(const Parts& parts, size_t own_slots) : offsets_(parts.offsets), own_slots_(own_slots) {
    for (const Group& part : parts.groups) {
      scratch_bytes_ = std::max(scratch_bytes_, jobs_.emplace_back(make_loop_job(part, {}))->scratch_bytes());
    }
  }

  size_t scratch_bytes() const override { return scratch_bytes_; }

  void run(const Call& call) const override {
    std::array<void*, kMostSlots> slots{};
    std::ranges::transform(offsets_, std::copy_n(call.slots, own_slots_, slots.begin()),
                           [&](size_t offset) { return call.workspace + offset; });
    Call widened = call;
    widened.slots = slots.data();
    for (const auto& job : jobs_) job->run(widened);
  }

 private:
  std::vector<size_t> offsets_;
  size_t own_slots_, scratch_bytes_ = 0;
  std::vector<std::unique_ptr<Job>> jobs_;
};

class GroupedChannelsKernel final : public CpuKernel {
 public:
  explicit GroupedChannelsKernel(Group group) : group_(std::move(group)) {}

  size_t workspace_bytes(Sizes sizes) const override {
    const std::optional<Parts> parts = parts_at(sizes);
    return parts ? parts->workspace.bytes() : 0;
  }

  std::unique_ptr<Job> bind(Sizes sizes) const override {
    const std::optional<Parts> parts = parts_at(sizes);
    return parts ? std::make_unique<PartsJob>(*parts, group_.slots.size()) : make_loop_job(group_, sizes);
  }

 private:
  std::optional<Parts> parts_at(Sizes sizes) const {
    const Group sized{.program = with_sizes(group_.program, sizes), .slots = group_.slots};
    const std::span loops(sized.program.loops);
    const Expr pixels = element_count(loops.first(loops.size() - 1).subspan(sized.program.outer));
    const std::optional<int64_t> chunk = chunk_for(pixels.constant());
    if (!chunk || element_count(loops) == 0) return std::nullopt;
    auto groups = split_reductions(sized, {.length = *chunk, .keeps_last_axis = true, .repeats_results = true});
    if (!groups || groups->front().slots.size() > kMostSlots) return std::nullopt;
    Parts parts{.groups = std::move(*groups)};
    for (const Slot& slot : std::span(parts.groups[0].slots).subspan(group_.slots.size()))
      parts.offsets.push_back(parts.workspace.reserve(slot.count.constant() * size_of(slot.dtype)));
    return parts;
  }

  Group group_;
};

}  // namespace

std::shared_ptr<const CpuKernel> make_grouped_channels_kernel(const Group& group) {
  return reduces_channel_groups(group.program) ? std::make_shared<GroupedChannelsKernel>(group) : nullptr;
}

}  // namespace cupola::cpu
