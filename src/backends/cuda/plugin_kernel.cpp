// A user's kernel. It is launched as a library's is: in full stream order, and never on the caller's memory, whose
// address changes between the replays of a graph.
#include <algorithm>

#include "backends/cuda/strided_copy.hpp"
#include "backends/cuda/tactics.hpp"
#include "plan/arena.hpp"
#include "plan/plugin_launch.hpp"

namespace cupola::cuda {
namespace {

class PluginKernel final : public CudaKernel {
 public:
  PluginKernel(const Gpu& gpu, Group group)
      : group_(std::move(group)), core_(std::get<PluginCore>(group_.core)), gpu_(std::max(gpu.ordinal, 0)) {
    if (std::ranges::any_of(group_.slots, &Slot::external)) copy_.emplace(gpu);
  }

  bool is_capturable() const override { return core_.call->plugin->capturable; }

  size_t workspace_bytes(Sizes sizes) const override {
    const PluginLaunch launch = describe_launch(group_, sizes, gpu_);
    size_t bytes = launch.workspace_bytes;
    for (size_t i = 0; i < launch.tensors.size(); ++i) {
      if (slot_of(i).external) bytes += staged_bytes(launch.tensors[i]);
    }
    return bytes;
  }

  void enqueue(Launcher& launcher, const Call& call) const override {
    std::vector<void*> addresses;
    auto* unused = static_cast<std::byte*>(call.workspace);
    for (size_t i = 0; i < core_.operands.size(); ++i) {
      addresses.push_back(slot_of(i).external ? unused : call.slots[core_.operands[i].slot]);
      if (slot_of(i).external) unused += staged_bytes(plugin_tensor(group_, core_.operands[i], call.sizes));
    }
    copy_externals(launcher, call, addresses, false);
    launcher.call_library([&](CUstream stream) {
      PluginLaunch launch = describe_launch(group_, call.sizes, gpu_);
      for (size_t i = 0; i < addresses.size(); ++i) launch.tensors[i].data = addresses[i];
      launch.workspace = unused;
      launch.stream = stream;
      core_.call->plugin->run(launch);
    });
    copy_externals(launcher, call, addresses, true);
  }

 private:
  const Slot& slot_of(size_t operand) const { return group_.slots[core_.operands[operand].slot]; }

  static size_t staged_bytes(const PluginTensor& tensor) {
    size_t bytes = size_of(tensor.dtype);
    for (const int64_t size : tensor.shape) bytes *= static_cast<size_t>(size);
    return align_for_device(bytes);
  }

  void copy_externals(Launcher& launcher, const Call& call, std::span<void* const> addresses, bool results) const {
    constexpr int64_t kUnitStride[] = {1};
    for (size_t i = 0; i < addresses.size(); ++i) {
      if (!slot_of(i).external || slot_of(i).written != results) continue;
      const Operand& operand = core_.operands[i];
      const StridedMemory theirs{call.slots[operand.slot], kUnitStride}, ours{addresses[i], kUnitStride};
      const int64_t count[] = {evaluate(element_count(operand.shape), call.sizes)};
      copy_->enqueue(launcher, results ? theirs : ours, results ? ours : theirs, count, size_of(slot_of(i).dtype));
    }
  }

  Group group_;
  const PluginCore& core_;
  int gpu_;
  std::optional<StridedCopy> copy_;
};

}  // namespace

void add_plugin_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  const auto* core = std::get_if<PluginCore>(&problem.group.core);
  if (core == nullptr) return;
  require_kernel(*core, true);
  tactics.push_back(
      {"plugin", [gpu = problem.gpu, &group = problem.group] { return std::make_shared<PluginKernel>(gpu, group); }});
}

}  // namespace cupola::cuda
