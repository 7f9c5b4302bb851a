// Products that do part of a norm's work, run as two kernels: a loop nest, and any tactic of the plain product.
#include "backends/cuda/tactics.hpp"

namespace cupola::cuda {
namespace {

using Halves = std::pair<Group, Group>;

class TwoKernels final : public CudaKernel {
 public:
  // `between` is the size of the extra slot that the two share, if they have one.
  TwoKernels(std::shared_ptr<const CudaKernel> first, std::shared_ptr<const CudaKernel> second, const Expr& between)
      : first_(std::move(first)), second_(std::move(second)), between_(ceil_div(between, 256) * 256) {}

  size_t workspace_bytes(Sizes sizes) const override {
    return evaluate(between_, sizes) + std::max(first_->workspace_bytes(sizes), second_->workspace_bytes(sizes));
  }
  std::optional<Packing> packing(int slot) const override {
    const std::optional<Packing> packing = first_->packing(slot);
    return packing ? packing : second_->packing(slot);
  }

  void enqueue(Launcher& launcher, const Call& call) const override {
    std::vector<void*> slots(call.slots.begin(), call.slots.end());
    if (between_ != 0) slots.push_back(call.workspace);
    Call inner = call;
    inner.slots = slots;
    inner.workspace = static_cast<std::byte*>(call.workspace) + evaluate(between_, call.sizes);
    first_->enqueue(launcher, inner);
    inner.backwards = !call.backwards;
    second_->enqueue(launcher, inner);
  }

 private:
  std::shared_ptr<const CudaKernel> first_, second_;
  Expr between_;
};

}  // namespace

void add_split_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  const bool norm_first = std::holds_alternative<NormMatMulCore>(problem.group.core);
  if (!norm_first && !problem.group.statistics) return;
  const auto halves =
      std::make_shared<const Halves>(norm_first ? split_norm(problem.group) : split_statistics(problem.group));
  const Slot& extra = halves->first.slots.back();
  const Expr between = norm_first ? extra.count * static_cast<int64_t>(size_of(extra.dtype)) : 0;
  // With statistics our own product does the norm's part for next to nothing, so it is not timed without them.
  const bool is_free = !norm_first || std::get<NormMatMulCore>(problem.group.core).statistics;
  const Gpu& gpu = problem.gpu;
  const Sizes hints = problem.hints;
  for (const Tactic& tactic : all_tactics({gpu, norm_first ? halves->second : halves->first, hints})) {
    if (is_free && tactic.name.starts_with("hopper")) continue;
    const auto build = [=, sizes = std::vector(hints.begin(), hints.end())]() -> std::shared_ptr<const Kernel> {
      const auto product = std::static_pointer_cast<const CudaKernel>(tactic.build());
      if (!product) return nullptr;
      const auto loops = build_loop_kernel({gpu, norm_first ? halves->first : halves->second, sizes});
      return std::make_shared<TwoKernels>(norm_first ? loops : product, norm_first ? product : loops, between);
    };
    tactics.push_back({norm_first ? "norm+" + tactic.name : tactic.name + "+statistics", build, tactic.reference_only,
                       tactic.long_shot, tactic.rank, tactic.prepares_each_size});
  }
}

}  // namespace cupola::cuda
