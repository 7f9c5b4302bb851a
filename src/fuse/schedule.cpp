#include "fuse/schedule.hpp"

#include <algorithm>
#include <iterator>
#include <map>

#include "fuse/program.hpp"
#include "fuse/stages.hpp"

namespace cupola {
namespace {

using Code = Instruction::Code;

bool writes_its_result(const Draft& step) { return step.has_core() && step.program.code.empty(); }

// The buffer that the step's core writes, if any. It is the core's last operand.
std::optional<int> core_result(const Draft& step) {
  const auto* norm = std::get_if<NormMatMulCore>(&step.core);
  if (!writes_its_result(step) && (norm == nullptr || !norm->moments)) return std::nullopt;
  return operands_of(step.core).back()->slot;
}

// How many of its last operands the core writes.
size_t results_of_core(const Draft& step) {
  const auto* plugin = std::get_if<PluginCore>(&step.core);
  return plugin != nullptr ? plugin->results : core_result(step) ? 1 : 0;
}

// Replaces each load of what the step itself stores by the stored value, and drops stores that no other step reads.
void forward_stores(Draft& step, const std::vector<Buffer>& buffers, const std::vector<int>& other_readers) {
  const std::vector<Instruction> code = std::move(step.program.code);
  step.program.code.clear();
  ProgramWriter writer(step.program);
  // A program on pairs of columns stores to a buffer twice. Otherwise a load's index need not be spelt as its store's.
  std::map<int, int> stored;
  std::map<int, std::map<Expr, int, ExprLess>> stored_at;
  writer.append(code, [&](const Instruction& instruction) -> std::optional<int> {
    if (instruction.code == Code::Load && stored.contains(instruction.slot)) {
      const auto& values = stored_at[instruction.slot];
      return values.contains(instruction.index) ? values.at(instruction.index) : stored[instruction.slot];
    }
    if (instruction.code != Code::Store) return std::nullopt;
    const Buffer& buffer = buffers[instruction.slot];
    const int value = instruction.args[0];
    const bool dropped = buffer.kind == Buffer::Kind::Temporary && other_readers[instruction.slot] == 0;
    // Readers here must see the rounded value that readers elsewhere see, or x == max(x) could hold nowhere.
    stored[instruction.slot] = stored_at[instruction.slot][instruction.index] =
        !dropped && is_float(buffer.dtype) ? writer.cast(value, buffer.dtype) : value;
    if (dropped) return -1;
    const Instruction& source = writer[value];
    const bool store_does_the_cast =
        source.code == Code::Cast && source.narrow == buffer.dtype && writer[source.args[0]].type == source.type;
    return writer.store(instruction.slot, instruction.index, store_does_the_cast ? source.args[0] : value,
                        instruction.args[1]);
  });
  remove_dead_code(step.program);
  if (!step.has_core()) normalise_loops(step.program);
}

// A product whose own results nothing reads must still run for the moments that it finds, so it keeps one store.
void keep_for_its_moments(const Draft& step, const std::vector<Buffer>& buffers, std::vector<int>& readers) {
  const std::optional<int> moments = core_result(step);
  if (!moments || readers[*moments] == 0) return;
  const std::vector<int> written = buffers_written(step);
  const auto is_kept = [&](int id) {
    return id != *moments && (buffers[id].kind != Buffer::Kind::Temporary || readers[id] > 0);
  };
  if (std::ranges::none_of(written, is_kept)) ++readers[written.back()];
}

// Numbers the step's buffers in order of use. A core's weights get a slot to themselves, which a kernel may pack.
Step to_step(Draft draft, const std::vector<Buffer>& buffers) {
  std::vector<int> written = buffers_written(draft);
  std::erase(written, draft.scratch);
  Step step{{}, {}, std::move(draft.modules), draft.loop, draft.phase, draft.wave};
  std::ptrdiff_t private_slots = 0;
  const auto renumber = [&](int& slot) {
    const auto first = step.buffers.begin() + (buffers[slot].kind == Buffer::Kind::Constant ? private_slots : 0);
    const auto known = std::find(first, step.buffers.end(), slot) - step.buffers.begin();
    if (known == std::ssize(step.buffers)) {
      const Buffer& buffer = buffers[slot];
      step.buffers.push_back(slot);
      step.group.slots.push_back({buffer.dtype, buffer.count, buffer.kind == Buffer::Kind::Constant,
                                  buffer.kind == Buffer::Kind::Input || buffer.kind == Buffer::Kind::Output,
                                  std::find(written.begin(), written.end(), slot) != written.end()});
    }
    slot = static_cast<int>(known);
  };
  const auto take = [&](Draft& from, Group& to) {
    to.core = std::move(from.core);
    to.program = std::move(from.program);
    private_slots = std::ssize(step.buffers);
    for (Operand* operand : operands_of(to.core)) {
      renumber(operand->slot);
      private_slots = std::ssize(step.buffers);
    }
    for (Instruction& instruction : to.program.code) {
      if (instruction.slot >= 0) renumber(instruction.slot);
    }
  };
  for (Draft& stage : draft.before) take(stage, step.group.before.emplace_back());
  take(draft, step.group);
  if (draft.statistics) {
    renumber(draft.statistics->source);
    renumber(draft.statistics->slot);
    step.group.statistics = draft.statistics;
  }
  step.group.join = draft.join;
  step.group.trips = draft.trips;
  describe_trips(step, buffers);
  return step;
}

// Each phase lays the arena out anew, so what it hands on must lie elsewhere.
void hold_between_phases(Schedule& schedule, int next_index) {
  std::vector<int> first_phase(schedule.buffers.size(), -1);
  for (const Step& step : schedule.steps) {
    for (const int id : step.buffers) {
      Buffer& buffer = schedule.buffers[id];
      if (first_phase[id] < 0) first_phase[id] = step.phase;
      if (buffer.kind != Buffer::Kind::Temporary || first_phase[id] == step.phase) continue;
      buffer.kind = Buffer::Kind::Output;
      buffer.index = next_index++;
    }
  }
  for (Step& step : schedule.steps) {
    for (size_t slot = 0; slot < step.buffers.size(); ++slot) {
      step.group.slots[slot].external |= schedule.buffers[step.buffers[slot]].kind == Buffer::Kind::Output;
    }
  }
}

// Gives the groups before this one their slots, so that whatever takes a group can take them.
void complete_stages(Group& group) {
  if (group.before.empty()) return;
  group.before = stages_of(group);
  group.before.pop_back();
}

}  // namespace

Expr slice_stride(DType dtype, const Expr& count) {
  const auto unit = static_cast<int64_t>(16 / size_of(dtype));
  return ceil_div(count, unit) * unit;
}

int whole_buffer(std::span<const Buffer> buffers, int id) {
  return buffers[id].kind == Buffer::Kind::Slice ? buffers[id].index : id;
}

std::vector<int> buffers_read(const Draft& step) {
  std::vector<int> buffers;
  for (const Draft& stage : step.before) std::ranges::copy(buffers_read(stage), std::back_inserter(buffers));
  for (const Operand* operand : operands_of(step.core)) buffers.push_back(operand->slot);
  buffers.resize(buffers.size() - results_of_core(step));
  for (const Instruction& instruction : step.program.code) {
    if (instruction.code == Code::Load) buffers.push_back(instruction.slot);
  }
  return buffers;
}

std::vector<int> buffers_written(const Draft& step) {
  std::vector<int> buffers;
  for (const Draft& stage : step.before) std::ranges::copy(buffers_written(stage), std::back_inserter(buffers));
  const std::vector<const Operand*> operands = operands_of(step.core);
  for (const Operand* result : std::span(operands).last(results_of_core(step))) buffers.push_back(result->slot);
  if (step.statistics) buffers.push_back(step.statistics->slot);
  for (const Instruction& instruction : step.program.code) {
    if (instruction.writes()) buffers.push_back(instruction.slot);
  }
  return buffers;
}

std::vector<int> count_readers(const Drafts& drafts) {
  std::vector<int> readers(drafts.buffers.size());
  for (const Draft& step : drafts.steps) {
    for (const int buffer : buffers_read(step)) ++readers[buffer];
  }
  return readers;
}

Schedule fuse(const Graph& graph, const FuseOptions& options) {
  Drafts drafts = draft_steps(graph, choose_storage(graph), options);
  merge_steps(drafts, options);
  share_statistics(drafts, graph.size_hints());
  // Backwards, so that a step whose results nothing reads takes its own producers with it.
  std::vector<int> later_readers(drafts.buffers.size());
  for (const Buffer& buffer : drafts.buffers) {
    if (buffer.kind == Buffer::Kind::Slice) ++later_readers[buffer.index];
  }
  std::vector<Draft> kept;
  for (auto step = drafts.steps.rbegin(); step != drafts.steps.rend(); ++step) {
    if (!writes_its_result(*step)) {
      keep_for_its_moments(*step, drafts.buffers, later_readers);
      forward_stores(*step, drafts.buffers, later_readers);
      if (step->program.code.empty()) continue;
    }
    for (const int buffer : buffers_read(*step)) ++later_readers[buffer];
    kept.push_back(std::move(*step));
  }
  std::ranges::reverse(kept);
  drafts.steps = std::move(kept);
  join_writes(drafts);
  if (options.stages) join_excitations(drafts, graph.size_hints());
  if (options.stages && options.images) join_pooled_images(drafts);
  if (options.stages) join_chains(drafts, graph.size_hints());
  if (options.recurrences) join_recurrences(drafts, graph.size_hints());
  if (options.waves) form_waves(drafts, graph.size_hints());
  std::vector<Step> steps;
  steps.reserve(drafts.steps.size());
  for (Draft& draft : drafts.steps) steps.push_back(to_step(std::move(draft), drafts.buffers));
  Schedule schedule{std::move(drafts.buffers), std::move(steps), std::move(drafts.trips), std::move(drafts.counts)};
  hold_between_phases(schedule, static_cast<int>(graph.outputs.size()));
  for (Step& step : schedule.steps) complete_stages(step.group);
  return schedule;
}

}  // namespace cupola
