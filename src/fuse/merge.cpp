#include <algorithm>
#include <set>
#include <utility>

#include "fuse/inliner.hpp"

namespace cupola {
namespace {

using Code = Instruction::Code;

// Larger programs spill registers, and slow the compiler more than the saved kernel is worth.
constexpr size_t kMostInstructions = 256;

const Instruction* find(const Program& program, Code code, int buffer) {
  const auto found = std::find_if(program.code.begin(), program.code.end(), [&](const Instruction& instruction) {
    return instruction.code == code && instruction.slot == buffer;
  });
  return found == program.code.end() ? nullptr : &*found;
}

// Whether the store gives every element of its buffer that the program does.
bool is_sole(const Program& program, const Instruction& store) {
  return store.args[1] < 0 && std::ranges::count_if(program.code, [&](const Instruction& other) {
                                return other.writes() && other.slot == store.slot;
                              }) == 1;
}

// The strides of an access that visits `count` elements, each once for every position on its axes of stride 0.
std::optional<std::vector<Expr>> covering_strides(const Program& program, const Expr& index, const Expr& count) {
  std::vector<Expr> strides;
  for (int axis = 0; axis < program.rank(); ++axis) {
    const auto stride = stride_along(index, axis);
    if (!stride) return std::nullopt;
    strides.push_back(*stride);
  }
  if (dot(axes_of(program.loops), strides) != index) return std::nullopt;
  std::vector<Expr> remaining = strides;
  Expr covered = 1;
  for (auto left = std::count_if(strides.begin(), strides.end(), [](const Expr& s) { return s != 0; }); left > 0;
       --left) {
    const auto next = std::find(remaining.begin(), remaining.end(), covered);
    if (next == remaining.end()) return std::nullopt;
    covered = covered * program.loops[next - remaining.begin()];
    *next = 0;
  }
  return covered == count ? std::optional(strides) : std::nullopt;
}

bool uses_axes(const Expr& expr, int first, int last) {
  bool found = false;
  for_each_atom(
      expr, [&](const Atom& atom) { found |= atom.kind == Atom::Kind::Axis && atom.id >= first && atom.id < last; });
  return found;
}

}  // namespace

std::optional<Program> adopt(const Program& host, const Expr& host_index, Program guest, const Expr& guest_index,
                             const Expr& count) {
  const auto strides = covering_strides(guest, guest_index, count);
  if (!strides) return std::nullopt;
  const auto host_inner = std::span(host.loops).subspan(host.outer);
  std::vector<Expr> axes(guest.loops.size());
  std::vector<int> repeating;
  Shape repeats;
  for (int axis = 0; axis < guest.rank(); ++axis) {
    const Expr &stride = (*strides)[axis], &extent = guest.loops[axis];
    if (stride == 0) {
      repeating.push_back(axis);
      repeats.push_back(extent);
    } else {
      const Expr above = floor_div(host_index, stride);
      axes[axis] = stride * extent == count ? above : mod(above, extent);
    }
  }
  // A guest that repeats a reduced value does so along the axes that were reduced.
  if (!repeats.empty()) {
    if (uses_axes(host_index, host.outer, host.rank()) || element_count(repeats) != element_count(host_inner))
      return std::nullopt;
    const std::vector<Expr> host_axes = axes_of(host.loops);
    const std::vector<Expr> position =
        unflatten(dot(std::span(host_axes).subspan(host.outer), dense_strides(host_inner)), repeats);
    for (size_t i = 0; i < repeating.size(); ++i) axes[repeating[i]] = position[i];
  }
  if (guest.outer < guest.rank()) {
    if (element_count(std::span(guest.loops).subspan(guest.outer)) != element_count(host_inner)) return std::nullopt;
    for (int axis = 0; axis < guest.rank(); ++axis) {
      const bool crosses =
          axis < guest.outer ? uses_axes(axes[axis], host.outer, host.rank()) : uses_axes(axes[axis], 0, host.outer);
      if (crosses) return std::nullopt;
    }
  }
  // The simplifier need not see that the two accesses meet: they do by construction.
  std::vector<size_t> meeting;
  for (size_t i = 0; i < guest.code.size(); ++i) {
    if (guest.code[i].index == guest_index) meeting.push_back(i);
  }
  change_axes(guest, host.loops, host.outer, axes);
  for (const size_t i : meeting) guest.code[i].index = host_index;
  return guest;
}

namespace {

class Merger {
 public:
  Merger(Drafts& drafts, const FuseOptions& options)
      : drafts_(drafts), options_(options), readers_(drafts.buffers.size()), writers_(drafts.buffers.size()) {}

  void run() {
    std::vector<Draft>& steps = drafts_.steps;
    for (const Draft& step : steps) {
      for (const int buffer : buffers_written(step)) parts_[buffer] += 1;
    }
    for (int next = 0; next < static_cast<int>(steps.size()); ++next) {
      if (const std::pair section(steps[next].loop, steps[next].phase); std::exchange(section_, section) != section) {
        section_start_ = next;
      }
      enter(next);
      for (std::optional<int> position = next; position;) position = merge_with_a_producer(*position);
    }
    std::erase_if(steps, [](const Draft& step) { return !step.has_core() && step.program.code.empty(); });
  }

 private:
  void enter(int position) {
    for (const int buffer : buffers_read(drafts_.steps[position])) readers_[buffer].insert(position);
    for (const int buffer : buffers_written(drafts_.steps[position])) writers_[buffer].insert(position);
  }

  void remove(int position) {
    for (const int buffer : buffers_read(drafts_.steps[position])) readers_[buffer].erase(position);
    for (const int buffer : buffers_written(drafts_.steps[position])) writers_[buffer].erase(position);
    drafts_.steps[position] = {};
  }

  static bool any_between(const std::vector<int>& buffers, const std::vector<std::set<int>>& users, int first,
                          int last) {
    return std::any_of(buffers.begin(), buffers.end(), [&](int buffer) {
      const auto next = users[buffer].upper_bound(first);
      return next != users[buffer].end() && *next < last;
    });
  }

  // Where the two can stand as one step, given the steps between them.
  std::optional<int> meeting_place(int producer, int consumer) const {
    if (!any_between(buffers_read(drafts_.steps[consumer]), writers_, producer, consumer)) return producer;
    const std::vector<int> written = buffers_written(drafts_.steps[producer]);
    if (any_between(written, readers_, producer, consumer) || any_between(written, writers_, producer, consumer))
      return std::nullopt;
    // An input may be written in place once the producer has read it.
    if (any_between(buffers_read(drafts_.steps[producer]), writers_, producer, consumer)) return std::nullopt;
    return consumer;
  }

  // Returns the position of the merged step.
  std::optional<int> merge_with_a_producer(int consumer) {
    if (drafts_.steps[consumer].has_core() || drafts_.steps[consumer].pinned) return std::nullopt;
    std::set<int, std::greater<>> producers;
    for (const int buffer : buffers_read(drafts_.steps[consumer])) {
      if (parts_[buffer] == 1 && !writers_[buffer].empty() && *writers_[buffer].begin() < consumer)
        producers.insert(*writers_[buffer].begin());
    }
    for (const int producer : producers) {
      if (producer < section_start_) break;
      const std::optional<int> place = meeting_place(producer, consumer);
      std::optional<Draft> merged = place ? merge(drafts_.steps[producer], drafts_.steps[consumer]) : std::nullopt;
      if (!merged) continue;
      for (const std::string& module : drafts_.steps[consumer].modules) add_module(*merged, module);
      remove(producer);
      remove(consumer);
      drafts_.steps[*place] = std::move(*merged);
      enter(*place);
      return place;
    }
    return std::nullopt;
  }

  std::optional<Draft> merge(const Draft& producer, const Draft& consumer) {
    if (producer.pinned || producer.program.code.size() + consumer.program.code.size() > kMostInstructions)
      return std::nullopt;
    // What a core writes is complete only when its whole step is.
    for (const int buffer : buffers_written(producer)) {
      const bool by_core = find(producer.program, Code::Store, buffer) == nullptr;
      if (by_core && find(consumer.program, Code::Load, buffer) != nullptr) return std::nullopt;
    }
    for (const Instruction& load : consumer.program.code) {
      const Instruction* store = load.code == Code::Load ? find(producer.program, Code::Store, load.slot) : nullptr;
      if (store == nullptr || parts_[load.slot] != 1 || !is_sole(producer.program, *store)) continue;
      const Expr& count = drafts_.buffers[load.slot].count;
      std::optional<Program> first = producer.program,
                             second = adopt(*first, store->index, consumer.program, load.index, count);
      if (!second && consumer_can_host(producer, consumer.program, load)) {
        second = consumer.program;
        first = adopt(*second, load.index, producer.program, store->index, count);
      }
      if (first && !second && options_.stages && producer.has_core())
        second = adopt_sample(*first, store->index, consumer.program);
      if (!first || !second || !reads_only_its_own(*first, *second)) continue;
      Draft merged{producer.core, std::move(*first), producer.modules, false, {}, producer.loop, producer.phase};
      ProgramWriter(merged.program).append(second->code);
      if (!merged.has_core()) normalise_loops(merged.program);
      return merged;
    }
    return options_.pairs ? merge_by_pairs(producer, consumer, drafts_.buffers) : std::nullopt;
  }

  // A reduction can take in a pointwise producer whose every element it reads once.
  bool consumer_can_host(const Draft& producer, const Program& consumer, const Instruction& load) const {
    if (producer.has_core() || producer.program.outer < producer.program.rank()) return false;
    const auto strides = covering_strides(consumer, load.index, drafts_.buffers[load.slot].count);
    return strides && std::find(strides->begin(), strides->end(), 0) == strides->end();
  }

  bool reads_only_its_own(const Program& producer, const Program& consumer) {
    return std::all_of(consumer.code.begin(), consumer.code.end(), [&](const Instruction& load) {
      const Instruction* store = load.code == Code::Load ? find(producer, Code::Store, load.slot) : nullptr;
      return store == nullptr || (parts_[load.slot] == 1 && store->index == load.index && is_sole(producer, *store));
    });
  }

  Drafts& drafts_;
  FuseOptions options_;
  std::vector<std::set<int>> readers_, writers_;  // by position
  std::map<int, int> parts_;                      // how many of the first drafts wrote each buffer
  std::pair<int, int> section_;                   // a loop and a phase. No step moves out of its own, or across another
  int section_start_ = 0;
};

}  // namespace

void merge_steps(Drafts& drafts, const FuseOptions& options) { Merger(drafts, options).run(); }

}  // namespace cupola
