// A NormMatMul group in two kernels. Large products may prefer it, and it serves where no one kernel applies.
#include "backends/cuda/tactics.hpp"

namespace cupola::cuda {
namespace {

class SplitNormKernel final : public CudaKernel {
 public:
  SplitNormKernel(std::shared_ptr<const CudaKernel> norm, std::shared_ptr<const CudaKernel> product, const Slot& rows)
      : norm_(std::move(norm)),
        product_(std::move(product)),
        row_bytes_(ceil_div(rows.count * static_cast<int64_t>(size_of(rows.dtype)), 256) * 256) {}

  size_t workspace_bytes(Sizes sizes) const override {
    return evaluate(row_bytes_, sizes) + product_->workspace_bytes(sizes);
  }
  std::optional<Packing> packing(int slot) const override { return product_->packing(slot); }

  void enqueue(Launcher& launcher, const Call& call) const override {
    std::vector<void*> slots(call.slots.begin(), call.slots.end());
    slots.push_back(call.workspace);
    const Call inner{slots, call.sizes, static_cast<std::byte*>(call.workspace) + evaluate(row_bytes_, call.sizes),
                     call.upcoming};
    norm_->enqueue(launcher, inner);
    product_->enqueue(launcher, inner);
  }

 private:
  std::shared_ptr<const CudaKernel> norm_, product_;
  Expr row_bytes_;
};

}  // namespace

void add_split_norm_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  if (!std::holds_alternative<NormMatMulCore>(problem.group.core)) return;
  const auto halves = std::make_shared<const std::pair<Group, Group>>(split_norm(problem.group));
  const std::vector<int64_t> hints(problem.hints.begin(), problem.hints.end());
  for (const Tactic& product : all_tactics({problem.gpu, halves->second, problem.hints})) {
    const auto build = [gpu = problem.gpu, halves, hints, product]() -> std::shared_ptr<const Kernel> {
      auto kernel = std::static_pointer_cast<const CudaKernel>(product.build());
      if (!kernel) return nullptr;
      return std::make_shared<SplitNormKernel>(build_loop_kernel({gpu, halves->first, hints}), std::move(kernel),
                                               halves->first.slots.back());
    };
    tactics.push_back({"norm+" + product.name, build, product.reference_only});
  }
}

}  // namespace cupola::cuda
