// Groups run as several kernels in turn, so that the tactics of plainer groups serve them.
#include <algorithm>

#include "backends/cuda/tactics.hpp"
#include "fuse/long_reductions.hpp"
#include "fuse/program.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

using KernelPtr = std::shared_ptr<const CudaKernel>;

class InTurn final : public CudaKernel {
 public:
  // The `extra` slots follow the group's own, and lie in the workspace.
  InTurn(std::vector<KernelPtr> kernels, std::span<const Slot> extra) : kernels_(std::move(kernels)) {
    for (const Slot& slot : extra)
      extra_bytes_.push_back(ceil_div(slot.count * static_cast<int64_t>(size_of(slot.dtype)), 256) * 256);
  }

  size_t workspace_bytes(Sizes sizes) const override {
    size_t bytes = 0;
    for (const KernelPtr& kernel : kernels_) bytes = std::max(bytes, kernel->workspace_bytes(sizes));
    for (const Expr& extra : extra_bytes_) bytes += evaluate(extra, sizes);
    return bytes;
  }

  std::optional<Packing> packing(int slot) const override {
    for (const KernelPtr& kernel : kernels_) {
      if (std::optional<Packing> packing = kernel->packing(slot)) return packing;
    }
    return std::nullopt;
  }

  void enqueue(Launcher& launcher, const Call& call) const override {
    std::vector<void*> slots(call.slots.begin(), call.slots.end());
    Call inner = call;
    for (const Expr& bytes : extra_bytes_) {
      slots.push_back(inner.workspace);
      inner.workspace = static_cast<std::byte*>(inner.workspace) + evaluate(bytes, call.sizes);
    }
    inner.slots = slots;
    for (const KernelPtr& kernel : kernels_) {
      kernel->enqueue(launcher, inner);
      inner.backwards = !inner.backwards;
    }
  }

 private:
  std::vector<KernelPtr> kernels_;
  std::vector<Expr> extra_bytes_;
};

class EachTrip final : public CudaKernel {
 public:
  EachTrip(KernelPtr trip, const Group& group)
      : trip_(std::move(trip)), trips_(group.trips.value()), slots_(group.slots) {}

  size_t workspace_bytes(Sizes sizes) const override { return trip_->workspace_bytes(sizes); }
  std::optional<Packing> packing(int slot) const override { return trip_->packing(slot); }

  void enqueue(Launcher& launcher, const Call& call) const override {
    std::vector<void*> now(call.slots.begin(), call.slots.end()), next = now;
    for (int64_t left = evaluate(trips_, call.sizes); left > 0; --left, now = next) {
      trip_->enqueue(launcher, {now, call.sizes, call.workspace});
      for (size_t id = 0; id < slots_.size(); ++id) {
        const Slot& slot = slots_[id];
        const size_t step = evaluate(slot.stride, call.sizes) * size_of(slot.dtype);
        next[id] = slot.follows >= 0 ? now[slot.follows] : static_cast<std::byte*>(now[id]) + step;
      }
    }
  }

 private:
  KernelPtr trip_;
  Expr trips_;
  std::vector<Slot> slots_;
};

bool has_core(const Group& group) { return !std::holds_alternative<std::monostate>(group.core); }

// One tactic for each that `is_wanted` of the one product among the parts. The others are loop nests.
void add_around_product(const Problem& problem, std::vector<Group> given, fmt::string_view name,
                        const std::function<bool(const Tactic&)>& is_wanted, std::vector<Tactic>& tactics) {
  const auto parts = std::make_shared<const std::vector<Group>>(std::move(given));
  const Group& product = *std::ranges::find_if(*parts, has_core);
  for (const Tactic& inner : all_tactics({problem.gpu, product, problem.hints})) {
    if (!is_wanted(inner)) continue;
    Tactic& tactic = tactics.emplace_back(inner);
    tactic.name = fmt::format(fmt::runtime(name), inner.name);
    tactic.build = [parts, build = inner.build, gpu = problem.gpu, own_slots = problem.group.slots.size(),
                    hints = std::vector(problem.hints.begin(), problem.hints.end())]() -> KernelPtr {
      const auto multiplies = std::static_pointer_cast<const CudaKernel>(build());
      if (!multiplies) return nullptr;
      std::vector<KernelPtr> kernels;
      for (const Group& part : *parts)
        kernels.push_back(has_core(part) ? multiplies : build_loop_kernel({gpu, part, hints}));
      return std::make_shared<InTurn>(std::move(kernels), std::span(parts->front().slots).subspan(own_slots));
    };
  }
}

KernelPtr build_reference(const Problem& problem) {
  return std::static_pointer_cast<const CudaKernel>(all_tactics(problem).front().build());
}

KernelPtr build_likeliest(const Problem& problem) {
  std::vector<Tactic> tactics = all_tactics(problem);
  std::ranges::stable_sort(
      tactics, {}, [](const Tactic& tactic) { return std::pair(tactic.reference_only, tactic.prepares_each_size); });
  std::shared_ptr<const Kernel> kernel;
  for (auto tactic = tactics.begin(); !kernel; ++tactic) kernel = tactic->build();
  return std::static_pointer_cast<const CudaKernel>(kernel);
}

// Empty for a group of one stage that runs once.
std::function<KernelPtr()> stages_in_turn(const Problem& problem, KernelPtr (*build)(const Problem&)) {
  if (problem.group.before.empty() && !problem.group.trips) return {};
  return [build, gpu = problem.gpu, &group = problem.group,
          hints = std::vector(problem.hints.begin(), problem.hints.end())]() -> KernelPtr {
    std::vector<KernelPtr> kernels;
    for (Group& stage : stages_of(group)) {
      if (!has_core(stage)) normalise_loops(stage.program);
      kernels.push_back(build({gpu, stage, hints}));
    }
    const auto once = std::make_shared<InTurn>(std::move(kernels), std::span<const Slot>());
    return group.trips ? KernelPtr(std::make_shared<EachTrip>(once, group)) : once;
  };
}

}  // namespace

void add_chunk_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  constexpr int64_t kLeastElements = 1 << 19, kLeastLength = 2048;
  const Group& group = problem.group;
  const Program& program = group.program;
  if (has_core(group) || program.outer == program.rank()) return;
  const std::span loops(program.loops);
  const int64_t results = evaluate(element_count(loops.first(program.outer)), problem.hints);
  const int64_t length = evaluate(element_count(loops.subspan(program.outer)), problem.hints);
  const bool keeps_last_axis = reduces_channel_groups(program);
  const bool along_memory = memory_order(program).back() >= program.outer && !keeps_last_axis;
  const int64_t enough_results = int64_t{problem.gpu.multiprocessors} * (along_memory ? 2 : 64);
  if (length < kLeastLength || results * length < kLeastElements || results >= enough_results) return;

  // Each thread holds a few vectors, so that a variance reads memory once.
  for (const auto& [chunk, sharers] :
       along_memory ? std::vector{std::pair(8192, 256)} : std::vector{std::pair(128, 16), std::pair(256, 32)}) {
    const std::optional<std::vector<Group>> parts = split_reductions(group, {chunk, keeps_last_axis});
    if (!parts) return;
    const auto build = [parts = *parts, sharers = sharers, gpu = problem.gpu, own_slots = group.slots.size(),
                        hints = std::vector(problem.hints.begin(), problem.hints.end())] {
      std::vector<KernelPtr> kernels;
      for (const Group& part : parts)
        kernels.push_back(build_loop_kernel({gpu, part, hints}, kernels.empty() ? sharers : 0));
      return std::make_shared<InTurn>(std::move(kernels), std::span(parts[0].slots).subspan(own_slots));
    };
    tactics.push_back({fmt::format("chunks-{}", chunk), build});
  }
}

void add_split_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  const Group& group = problem.group;
  const auto is_not_our_gemm = [](const Tactic& tactic) {
    return !tactic.name.starts_with("hopper") || tactic.name.starts_with("hopper-image");
  };
  if (const auto* norm = std::get_if<NormMatMulCore>(&group.core)) {
    auto [first, second] = split_norm(group);
    // With statistics our own product does the norm's part for next to nothing, so it is not timed without them.
    const auto is_wanted = [&](const Tactic& tactic) { return !norm->statistics || is_not_our_gemm(tactic); };
    add_around_product(problem, {std::move(first), std::move(second)}, "norm+{}", is_wanted, tactics);
  } else if (group.statistics) {
    auto [first, second] = split_statistics(group);
    add_around_product(problem, {std::move(first), std::move(second)}, "{}+statistics", is_not_our_gemm, tactics);
  } else if (is_narrow(group) && !group.program.code.empty()) {
    const auto is_library = [](const Tactic& tactic) { return tactic.prepares_each_size; };
    add_around_product(problem, split_widening(group), "widen+{}", is_library, tactics);
  }
}

// The likeliest kernels may need a library that is missing, or too much workspace, and must be checked as others are.
void add_stage_reference(const Problem& problem, std::vector<Tactic>& tactics) {
  if (const auto build = stages_in_turn(problem, build_reference))
    tactics.push_back({.name = "stages-as-loops", .build = build, .reference_only = true});
}

void add_stage_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  if (const auto build = stages_in_turn(problem, build_likeliest)) tactics.push_back({"stages", build});
}

}  // namespace cupola::cuda
