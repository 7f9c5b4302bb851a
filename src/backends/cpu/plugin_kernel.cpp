// A user's kernel, called on the thread that runs the engine.
#include "backends/cpu/plugin_kernel.hpp"

#include "backends/cpu/kernel.hpp"
#include "plan/plugin_launch.hpp"

namespace cupola::cpu {
namespace {

constexpr int kNoGpu = -1;

class PluginJob final : public Job {
 public:
  PluginJob(Group group, Sizes sizes)
      : group_(std::move(group)),
        sizes_(sizes.begin(), sizes.end()),
        launch_(describe_launch(group_, sizes_, kNoGpu)) {}

  size_t scratch_bytes() const override { return 0; }

  void run(const Call& call) const override {
    const auto& core = std::get<PluginCore>(group_.core);
    PluginLaunch launch = launch_;
    for (size_t i = 0; i < core.operands.size(); ++i) launch.tensors[i].data = call.slots[core.operands[i].slot];
    launch.workspace = call.workspace;
    core.call->plugin->run(launch);
  }

 private:
  Group group_;
  std::vector<int64_t> sizes_;
  PluginLaunch launch_;
};

class PluginKernel final : public CpuKernel {
 public:
  explicit PluginKernel(Group group) : group_(std::move(group)) {}

  size_t workspace_bytes(Sizes sizes) const override { return describe_launch(group_, sizes, kNoGpu).workspace_bytes; }
  std::unique_ptr<Job> bind(Sizes sizes) const override { return std::make_unique<PluginJob>(group_, sizes); }

 private:
  Group group_;
};

}  // namespace

Tactic plugin_tactic(const Group& group) {
  require_kernel(std::get<PluginCore>(group.core), false);
  return {"plugin", [&group] { return std::make_shared<PluginKernel>(group); }};
}

}  // namespace cupola::cpu
