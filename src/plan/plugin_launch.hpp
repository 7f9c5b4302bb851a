// What the backends share in running a group whose core is a plugin.
#pragma once

#include "fuse/group.hpp"
#include "ir/plugin.hpp"

namespace cupola {

// Throws Unsupported where the plugin has no kernel for this kind of device.
inline void require_kernel(const PluginCore& core, bool on_gpu) {
  const Plugin& plugin = *core.call->plugin;
  if (on_gpu ? plugin.runs_on_cuda : plugin.runs_on_cpu) return;
  fail(ErrorKind::Unsupported, "the plugin '{}' has no {} kernel: register one, or run the model on the {}",
       plugin.name, on_gpu ? "CUDA" : "CPU", on_gpu ? "CPU" : "GPU");
}

inline PluginTensor plugin_tensor(const Group& group, const Operand& operand, Sizes sizes) {
  return {group.slots[operand.slot].dtype, evaluate(operand.shape, sizes)};
}

// All but its addresses and stream. It refers to the group and the sizes.
inline PluginLaunch describe_launch(const Group& group, Sizes sizes, int gpu) {
  const auto& core = std::get<PluginCore>(group.core);
  PluginLaunch launch{*core.call, {}, sizes, gpu};
  for (const Operand& operand : core.operands) launch.tensors.push_back(plugin_tensor(group, operand, sizes));
  launch.workspace_bytes = core.call->plugin->workspace_bytes(launch);
  return launch;
}

}  // namespace cupola
