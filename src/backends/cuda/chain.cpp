// Two products in one group as instances of kernels/chain.cuh.
#include <algorithm>

#include "backends/cuda/codegen.hpp"
#include "backends/cuda/gemm_weights.hpp"
#include "backends/cuda/tactics.hpp"
#include "backends/cuda/template_kernel.hpp"
#include "fuse/program.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

constexpr int kWidth = 8, kTile = 64;

Weights weights_of(const Group& group, const Operand& b) {
  return {group.slots[b.slot].dtype, b.shape[1].constant(), 1, b.shape[2].constant()};
}

int64_t shared_bytes_of(const Weights& weights) { return weights.steps() * weights.packed_columns() * kSwizzleBytes; }

// Of each 32 of the depth, thread q of a quad holds the 8 from 8 q, which wgmma takes for four pairs that lie 8 apart.
Packing pack_for_registers(const Weights& weights) {
  const Packing packing = pack_weights(weights, kWidth);
  const auto pack = [packing, pairs = weights.columns * weights.channels / 2](const std::byte* from, std::byte* to) {
    std::vector<std::byte> ordered(4 * pairs);
    for (int64_t pair = 0; pair < pairs; ++pair)
      std::memcpy(&ordered[4 * (pair / 16 * 16 + pair % 4 * 4 + pair / 4 % 4)], from + 4 * pair, 4);
    packing.pack(ordered.data(), to);
  };
  return {"chain, " + packing.name, packing.bytes, pack};
}

struct Chain {
  explicit Chain(const Group& group)
      : first(std::get<MatMulCore>(group.before[0].core)),
        second(std::get<MatMulCore>(group.core)),
        first_weights(weights_of(group, first.b)),
        second_weights(weights_of(group, second.b)) {}

  int shared_bytes() const {
    return static_cast<int>(shared_bytes_of(first_weights) + shared_bytes_of(second_weights)) + 8;
  }

  MatMulCore first, second;
  Weights first_weights, second_weights;
};

class ChainKernel final : public TemplateKernel {
 public:
  // Each of a block's warpgroups asks for the epilogue's operands `ahead` chunks early.
  ChainKernel(const Gpu& gpu, const Group& group, const Chain& chain, int warpgroups, int64_t ahead)
      : TemplateKernel(gpu, group, source(group, chain, warpgroups, ahead), "chain",
                       {min(ceil_div(chain.first.a.shape[1], int64_t{kTile} * warpgroups), gpu.multiprocessors),
                        128 * warpgroups, chain.shared_bytes()}),
        chain_(chain) {}

  bool needs_scratch() const override { return false; }
  bool may_overwrite(int written_slot, int read_slot) const override {
    return updates_in_place(group().before[0], written_slot, read_slot) &&
           std::ranges::count(group().program.code, read_slot, &Instruction::slot) == 0;
  }

  std::optional<Packing> packing(int slot) const override {
    if (slot == chain_.first.b.slot) return pack_for_registers(chain_.first_weights);
    if (slot == chain_.second.b.slot) return pack_for_registers(chain_.second_weights);
    return std::nullopt;
  }

 private:
  static std::string source(const Group& group, const Chain& chain, int warpgroups, int64_t ahead) {
    std::vector<Group> stages = stages_of(group);
    stages[0].slots = group.slots;
    const DType dtype = chain.first_weights.dtype;
    const std::string definitions =
        epilogue_source(stages[0], kWidth, "First", {chain.second.a.slot}) +
        epilogue_source(stages[1], kWidth, "Second") + mma_source("first_mma", dtype, kTile, true) +
        mma_source("second_mma", dtype, static_cast<int>(chain.second_weights.columns), true);
    TemplateConfig config;
    config.type("T", dtype)
        .constant("kDepth", chain.first_weights.channels)
        .constant("kBetween", chain.first_weights.columns)
        .constant("kColumns", chain.second_weights.columns)
        .constant("kWarpgroups", warpgroups)
        .constant("kAhead", ahead)
        .constant("kSharedBytes", chain.shared_bytes())
        .size("rows", chain.first.a.shape[1])
        .operand("input", chain.first.a)
        .operand("first_weights", Operand::whole(chain.first.b.slot, {}))
        .operand("second_weights", Operand::whole(chain.second.b.slot, {}));
    return config.source(group, "chain.cuh", definitions);
  }

  Chain chain_;
};

}  // namespace

void add_chain_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  if (problem.group.join != Join::Chain || problem.gpu.arch != 90) return;
  const Chain chain(problem.group);
  if (chain.shared_bytes() > problem.gpu.max_shared_bytes) return;
  const int64_t chunks = chain.first_weights.columns / kTile;
  // More warpgroups have fewer registers each to read ahead into.
  for (const auto& [warpgroups, most_ahead] : {std::pair(2, 4), std::pair(3, 2)}) {
    int64_t ahead = most_ahead;
    while (chunks % ahead != 0) --ahead;
    const auto build = [gpu = problem.gpu, &group = problem.group, chain, warpgroups = warpgroups, ahead] {
      return std::make_shared<ChainKernel>(gpu, group, chain, warpgroups, ahead);
    };
    tactics.push_back({fmt::format("hopper-chain-w{}-a{}", warpgroups, ahead), build});
  }
}

}  // namespace cupola::cuda
