#include <algorithm>
#include <limits>

#include "fuse/program.hpp"
#include "ir/error.hpp"
#include "plan/arena.hpp"
#include "plan/plan.hpp"
#include "plan/sized_kernel.hpp"

namespace cupola {
namespace {

// For each buffer, the last step that uses it or a slice of it.
std::vector<size_t> last_steps(const Schedule& schedule) {
  std::vector<size_t> last(schedule.buffers.size());
  for (size_t id = 0; id < schedule.steps.size(); ++id) {
    for (const int used : schedule.steps[id].buffers) last[whole_buffer(schedule.buffers, used)] = id;
  }
  return last;
}

// A temporary that dies in this step, and that the one in `slot` can replace as it is written. -1 where there is none.
int replaced_by(int slot, const Schedule& schedule, size_t id, const Kernel& kernel, std::span<const size_t> last) {
  const Step& step = schedule.steps[id];
  if (step.loop >= 0 || step.wave >= 0) return -1;
  const Buffer& written = schedule.buffers[step.buffers[slot]];
  for (int other = 0; other < std::ssize(step.buffers); ++other) {
    const int used = step.buffers[other];
    const Buffer& read = schedule.buffers[used];
    if (read.kind == Buffer::Kind::Temporary && last[used] == id && read.dtype == written.dtype &&
        read.count == written.count && std::ranges::count(step.buffers, used) == 1 &&
        kernel.may_overwrite(slot, other)) {
      return used;
    }
  }
  return -1;
}

}  // namespace

size_t bytes_of(const Buffer& buffer, Sizes sizes) {
  return static_cast<size_t>(evaluate(buffer.count, sizes)) * size_of(buffer.dtype);
}

Binding::Binding(const Schedule& schedule, std::span<const PlannedStep> steps, Sizes sizes, std::optional<int> phase) {
  // Until the arena is laid out, the sites in it hold positions in `blocks`.
  std::vector<Lifetime> blocks;
  std::vector<int> block_of(schedule.buffers.size(), -1);
  std::vector<size_t> last = last_steps(schedule);
  // It stands still during a loop, so that nothing that a trip uses is overwritten before the next; and during a wave.
  int now = 0;

  const auto use = [&](int& block, size_t bytes) {
    if (block < 0) {
      block = static_cast<int>(blocks.size());
      blocks.push_back({bytes, now, now});
    }
    blocks[block].last = now;
    return static_cast<size_t>(block);
  };
  const auto use_temporary = [&](int id) { return use(block_of[id], bytes_of(schedule.buffers[id], sizes)); };

  const auto add_launch = [&](size_t id) {
    const Step& step = schedule.steps[id];
    const PlannedStep& planned = steps[id];
    if (!planned.kernel || step.phase != phase.value_or(step.phase) || is_empty(step.group, sizes)) return;

    const int position = static_cast<int>(launches_.size());
    const bool beside_previous = step.wave >= 0 && position > 0 && schedule.steps[steps_.back()].wave == step.wave;
    if (beside_previous) --now;
    steps_.push_back(static_cast<int>(id));
    const auto* sized = dynamic_cast<const SizedKernel*>(planned.kernel.get());
    const size_t part = sized != nullptr ? sized->part_for(sizes) : 0;
    const Kernel* kernel = sized != nullptr ? sized->parts()[part].kernel.get() : planned.kernel.get();
    Launch& launch = launches_.emplace_back(Launch{kernel, std::vector<void*>(step.buffers.size())});
    launch.beside_previous = beside_previous;
    for (int slot = 0; slot < std::ssize(step.buffers); ++slot) {
      const Buffer& buffer = schedule.buffers[step.buffers[slot]];
      if (buffer.kind == Buffer::Kind::Constant) {
        const std::span<const std::byte> all = planned.constants[slot];
        launch.constants.push_back(sized != nullptr ? sized->share_of(part, slot, all) : all);
        launch.slots[slot] = const_cast<std::byte*>(launch.constants.back().data());
      } else if (buffer.kind == Buffer::Kind::Temporary) {
        if (!kernel->needs_scratch() && is_scratch(step.group, slot)) continue;
        if (int& block = block_of[step.buffers[slot]]; block < 0) {
          if (const int replaced = replaced_by(slot, schedule, id, *kernel, last); replaced >= 0) {
            block = block_of[replaced];
            last[replaced] = steps.size();  // its memory lives on, so the step's other results cannot have it too
          }
        }
        in_arena_.push_back({position, slot, use_temporary(step.buffers[slot])});
      } else if (buffer.kind == Buffer::Kind::Slice) {
        const size_t stride = evaluate(slice_stride(buffer.dtype, buffer.count), sizes) * size_of(buffer.dtype);
        in_arena_.push_back({position, slot, use_temporary(buffer.index), stride * buffer.lead, stride});
      } else {
        launch.external = true;
        auto& sites = buffer.kind == Buffer::Kind::Input ? in_inputs_ : in_outputs_;
        sites.push_back({position, slot, static_cast<size_t>(buffer.index)});
      }
    }
    if (const size_t bytes = kernel->workspace_bytes(sizes); bytes > 0) {
      int workspace = -1;
      in_arena_.push_back({position, kWorkspace, use(workspace, bytes)});
    }
  };

  for (size_t id = 0; id < steps.size();) {
    const int loop = schedule.steps[id].loop;
    const int64_t trips = loop < 0 ? 1 : evaluate(schedule.trips[loop], sizes);
    const size_t first = launches_.size();
    do {
      if (trips > 0) add_launch(id);
      ++id;
    } while (id < steps.size() && loop >= 0 && schedule.steps[id].loop == loop);
    if (launches_.size() == first) continue;
    repeat_from(static_cast<int>(first), trips);
    ++now;
  }

  const ArenaLayout layout = lay_out_arena(blocks);
  arena_bytes_ = layout.bytes;
  for (Site& site : in_arena_) site.where = layout.offsets[site.where] + site.within;
}

void Binding::repeat_from(int first, int64_t trips) {
  const int count = static_cast<int>(launches_.size()) - first;
  if (trips > (std::numeric_limits<int>::max() - first) / count) {
    fail(ErrorKind::OutOfMemory, "a loop of {} steps is too long", trips);
  }
  for (int64_t launch = first; launch < first + (trips - 1) * count; ++launch) {
    launches_.push_back(launches_[launch]);
    steps_.push_back(steps_[launch]);
  }
  // Each site is followed by its own next trip, until the launches end.
  for (std::vector<Site>* sites : {&in_arena_, &in_inputs_, &in_outputs_}) {
    for (auto i = std::ranges::lower_bound(*sites, first, {}, &Site::launch) - sites->begin(); i < std::ssize(*sites);
         ++i) {
      Site next = (*sites)[i];
      next.launch += count;
      next.within += next.stride;
      if (next.launch < std::ssize(launches_)) sites->push_back(next);
    }
  }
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
