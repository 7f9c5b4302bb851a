#include "plan/arena.hpp"
#include "plan/plan.hpp"

namespace cupola {

size_t bytes_of(const Buffer& buffer, Sizes sizes) {
  return static_cast<size_t>(evaluate(buffer.count, sizes)) * size_of(buffer.dtype);
}

Binding::Binding(const Schedule& schedule, std::span<const PlannedStep> steps, Sizes sizes) {
  // Until the arena is laid out, the sites in it hold positions in `blocks`.
  std::vector<Lifetime> blocks;
  std::vector<int> block_of(schedule.buffers.size(), -1);

  for (size_t id = 0; id < steps.size(); ++id) {
    const Step& step = schedule.steps[id];
    const PlannedStep& planned = steps[id];
    if (!planned.kernel || is_empty(step.group, sizes)) continue;

    const int now = static_cast<int>(launches_.size());
    steps_.push_back(static_cast<int>(id));
    Launch& launch = launches_.emplace_back(Launch{planned.kernel.get(), std::vector<void*>(step.buffers.size())});
    for (int slot = 0; slot < std::ssize(step.buffers); ++slot) {
      const Buffer& buffer = schedule.buffers[step.buffers[slot]];
      if (buffer.kind == Buffer::Kind::Constant) {
        launch.slots[slot] = const_cast<std::byte*>(planned.constants[slot].data());
        launch.constants.push_back(planned.constants[slot]);
      } else if (buffer.kind == Buffer::Kind::Temporary) {
        int& block = block_of[step.buffers[slot]];
        if (block < 0) {
          block = static_cast<int>(blocks.size());
          blocks.push_back({bytes_of(buffer, sizes), now, now});
        }
        blocks[block].last = now;
        in_arena_.push_back({now, slot, static_cast<size_t>(block)});
      } else {
        launch.external = true;
        auto& sites = buffer.kind == Buffer::Kind::Input ? in_inputs_ : in_outputs_;
        sites.push_back({now, slot, static_cast<size_t>(buffer.index)});
      }
    }
    if (const size_t bytes = planned.kernel->workspace_bytes(sizes); bytes > 0) {
      in_arena_.push_back({now, kWorkspace, blocks.size()});
      blocks.push_back({bytes, now, now});
    }
  }

  const ArenaLayout layout = lay_out_arena(blocks);
  arena_bytes_ = layout.bytes;
  for (Site& site : in_arena_) site.where = layout.offsets[site.where];
}

void Binding::set_arena(void* arena) {
  for (const Site& site : in_arena_) {
    Launch& launch = launches_[site.launch];
    (site.slot == kWorkspace ? launch.workspace : launch.slots[site.slot]) =
        static_cast<std::byte*>(arena) + site.where;
  }
}

void Binding::set_externals(std::span<void* const> inputs, std::span<void* const> outputs) {
  for (const Site& site : in_inputs_) launches_[site.launch].slots[site.slot] = inputs[site.where];
  for (const Site& site : in_outputs_) launches_[site.launch].slots[site.slot] = outputs[site.where];
}

}  // namespace cupola
