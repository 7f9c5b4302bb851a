// Makes one step of a recurrent layer's loop, so that a kernel can keep the weights through all its trips.
#include <algorithm>

#include "fuse/program.hpp"
#include "fuse/stages.hpp"
#include "ir/rounding.hpp"

namespace cupola {
namespace {

using Code = Instruction::Code;

// What the registers of one cluster of multiprocessors hold: so many units, each with so many runs of weights.
constexpr int64_t kMostUnits = 512, kMostRuns = 23, kRunBytes = 256;
// With more rows a trip fills the device, and a tuned product does better.
constexpr int64_t kMostRows = 256;

bool fits_registers(const MatMulCore& core, DType dtype) {
  const int64_t units = core.b.shape[2].constant();
  const int64_t runs = divide_up(units * static_cast<int64_t>(size_of(dtype)), kRunBytes);
  return units <= kMostUnits && runs * core.b.shape[1].constant() <= kMostRuns * units;
}

bool is_recurrence(std::span<const Draft> body, const std::vector<Buffer>& buffers, Sizes hints) {
  const auto* core = std::get_if<MatMulCore>(&body[0].core);
  if (core == nullptr || body.size() > 2 || (body.size() == 2 && body[1].has_core())) return false;
  // The runtime and the tuner look for checks only in a group's own program.
  const auto checks = [](const Instruction& here) { return here.code == Code::Check; };
  const Buffer &state = buffers[core->a.slot], &weights = buffers[core->b.slot];
  return state.kind == Buffer::Kind::Slice && weights.kind == Buffer::Kind::Constant && weights.dtype == state.dtype &&
         (is_half(state.dtype) || state.dtype == DType::F32) && std::ranges::none_of(body[0].program.code, checks) &&
         fits_registers(*core, state.dtype) && evaluate(core->a.shape[1], hints) <= kMostRows;
}

}  // namespace

void join_recurrences(Drafts& drafts, Sizes hints) {
  std::vector<Draft> steps;
  for (std::span rest(drafts.steps); !rest.empty();) {
    const int loop = rest[0].loop;
    const auto end = std::ranges::find_if(rest, [&](const Draft& step) { return step.loop != loop; });
    const std::span body(rest.begin(), end);
    rest = rest.subspan(body.size());
    if (loop < 0 || !is_recurrence(body, drafts.buffers, hints)) {
      std::ranges::move(body, std::back_inserter(steps));
      continue;
    }
    Draft& joined = steps.emplace_back(body.back());
    joined.join = Join::Recurrence;
    joined.before.assign(body.begin(), body.end() - 1);
    joined.trips = drafts.trips[loop];
    joined.loop = -1;
  }
  drafts.steps = std::move(steps);
}

void describe_trips(Step& step, const std::vector<Buffer>& buffers) {
  Group& group = step.group;
  if (!group.trips) return;
  for (size_t id = 0; id < group.slots.size(); ++id) {
    Slot& slot = group.slots[id];
    const Buffer& buffer = buffers[step.buffers[id]];
    if (buffer.kind != Buffer::Kind::Slice) {
      slot.written = false;
      continue;
    }
    const auto next = std::ranges::find_if(step.buffers, [&](int other) {
      return buffers[other].kind == Buffer::Kind::Slice && buffers[other].index == buffer.index &&
             buffers[other].lead > buffer.lead;
    });
    if (next != step.buffers.end()) {
      slot.follows = static_cast<int>(next - step.buffers.begin());
    } else {
      slot.stride = slice_stride(slot.dtype, slot.count);
      slot.count = slot.stride * *group.trips;
    }
  }
}

}  // namespace cupola
