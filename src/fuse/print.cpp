// The text forms of a group.
#include <algorithm>

#include "fuse/program.hpp"
#include "ir/error.hpp"
#include "ir/plugin.hpp"

namespace cupola {
namespace {

using Code = Instruction::Code;

std::string dimensions(std::span<const Expr> shape) {
  std::string text;
  for (const Expr& size : shape) {
    text += text.empty() ? "" : "x";
    text += size.is_constant() ? to_string(size) : "(" + to_string(size) + ")";
  }
  return text.empty() ? "1" : text;
}

struct CoreSettings {
  std::string operator()(std::monostate) const { return "loops"; }
  std::string operator()(const MatMulCore& core) const { return core.allow_tf32 ? "matmul tf32" : "matmul"; }
  std::string operator()(const ConvCore& core) const {
    return (core.allow_tf32 ? "conv tf32 " : "conv ") + to_string(Attr(core.attr));
  }
  std::string operator()(const NormMatMulCore& core) const { return "matmul after " + to_string(Attr(core.norm)); }
  std::string operator()(const AttentionCore& core) const { return "attention " + to_string(Attr(core.attr)); }
  std::string operator()(const ScanCore& core) const { return fmt::format("scan {}", info(core.op).name); }
  std::string operator()(const SortCore& core) const { return core.descending ? "sort descending" : "sort"; }
  std::string operator()(const PluginCore& core) const { return "plugin " + to_string(*core.call); }
};

struct CoreSummary {
  const Program& program;

  std::string operator()(std::monostate) const {
    const std::span loops(program.loops);
    if (program.outer == program.rank()) return "pointwise " + dimensions(loops);
    return "reduce " + dimensions(loops.first(program.outer)) + " over " + dimensions(loops.subspan(program.outer));
  }
  std::string operator()(const MatMulCore& core) const {
    const Shape sizes = {core.a.shape[0], core.a.shape[1], core.b.shape[1], core.a.shape[2]};
    return "matmul " + dimensions(std::span(sizes).subspan(sizes[0] == 1 ? 1 : 0));
  }
  std::string operator()(const ConvCore& core) const {
    const auto kernel = std::span(core.weight.shape).subspan(1, core.attr.stride.size());
    const std::string groups = core.attr.groups > 1 ? fmt::format(" in {} groups", core.attr.groups) : "";
    return "conv " + dimensions(kernel) + " " + dimensions(core.x.shape) + " to " + dimensions(core.output) + groups;
  }
  std::string operator()(const NormMatMulCore& core) const { return "norm, " + (*this)(core.product); }
  std::string operator()(const AttentionCore& core) const {
    return fmt::format("attention {} on {} keys{}{}", dimensions(core.q.shape), to_string(core.k.shape[1]),
                       core.attr.causal ? ", causal" : "", core.mask ? ", masked" : "");
  }
  std::string operator()(const ScanCore& core) const { return "scan " + dimensions(core.x.shape); }
  std::string operator()(const SortCore& core) const { return "sort " + dimensions(core.x.shape); }
  std::string operator()(const PluginCore& core) const {
    return "plugin " + core.call->plugin->name + " " + dimensions(core.call->results[0].shape);
  }
};

std::string to_string(const Instruction& instruction) {
  const auto element = [&] { return fmt::format("b{}[{}]", instruction.slot, to_string(instruction.index)); };
  const std::string_view op = info(instruction.op).name;
  switch (instruction.code) {
    case Code::Constant: return to_string(Attr(instruction.value));
    case Code::Index: return "index " + to_string(instruction.index);
    case Code::Load: return "load " + element();
    case Code::Accumulator: return instruction.index == 0 ? "accumulator" : "second accumulator";
    case Code::Apply: return std::string(op);
    case Code::Cast: return fmt::format("cast {}", name_of(instruction.narrow));
    case Code::Saturate: return fmt::format("saturate {}", name_of(instruction.narrow));
    case Code::Reduce: return fmt::format("reduce {}", op);
    case Code::Check: return "check";
    case Code::Store: return "store " + element();
    case Code::Combine: return fmt::format("combine {} {}", op, element());
  }
  return {};
}

}  // namespace

std::string to_string(const Group& group) {
  std::string text;
  for (size_t i = 0; i < group.slots.size(); ++i) {
    const Slot& slot = group.slots[i];
    text +=
        fmt::format("b{}: {}[{}]{}{}{}\n", i, name_of(slot.dtype), to_string(slot.count),
                    slot.constant ? " constant" : "", slot.external ? " external" : "", slot.written ? " written" : "");
    if (slot.stride != 0) text += fmt::format("  moves by {}\n", to_string(slot.stride));
    if (slot.follows >= 0) text += fmt::format("  follows b{}\n", slot.follows);
  }
  if (group.trips) text += fmt::format("{} trips\n", to_string(*group.trips));
  for (const Group& stage : group.before) text += to_string(stage);
  const std::span loops(group.program.loops);
  text += fmt::format("{} {} {}\n", std::visit(CoreSettings{}, group.core), to_string(loops.first(group.program.outer)),
                      to_string(loops.subspan(group.program.outer)));
  for (const Operand* operand : operands_of(group.core)) {
    text += fmt::format("  b{} + {}: {} by {}\n", operand->slot, to_string(operand->offset),
                        to_string(std::span(operand->shape)), to_string(std::span(operand->strides)));
  }
  if (const int64_t distance = pair_distance(group.core)) text += fmt::format("  pairs {} apart\n", distance);
  if (const auto& statistics = group.statistics)
    text += fmt::format("  b{} measures b{}\n", statistics->slot, statistics->source);
  for (size_t i = 0; i < group.program.code.size(); ++i) {
    const Instruction& instruction = group.program.code[i];
    text += fmt::format("  v{}: {} = {}", i, name_of(instruction.type), to_string(instruction));
    for (const int arg : instruction.args) text += arg < 0 ? "" : fmt::format(" v{}", arg);
    text += '\n';
  }
  return text;
}

std::string describe(const Group& group) {
  constexpr size_t kMostNames = 6;
  std::string text = std::visit(CoreSummary{group.program}, group.core);
  if (is_narrow(group) && !group.program.code.empty()) {
    const auto operands = operands_of(group.core);
    text += fmt::format(" in {} by {}", name_of(group.slots[operands[0]->slot].dtype),
                        operands.size() > 2 ? "int4" : name_of(group.slots[operands[1]->slot].dtype));
  }
  if (pair_distance(group.core) != 0) text += " in pairs";
  if (group.trips) {
    const Group& product = group.before.empty() ? group : group.before[0];
    text = fmt::format("{} trips of {}", dimensions({&*group.trips, 1}),
                       std::visit(CoreSummary{product.program}, product.core));
  } else if (group.join == Join::PooledImage) {
    text = describe(group.before[0]) + ", pooled";
  } else if (group.join == Join::Chain) {
    text = describe(group.before[0]) + ", then " + text;
  } else if (group.join == Join::Excitation) {
    text = "squeeze and excite " + dimensions(group.program.loops);
  }
  size_t names = 0;
  for (const Instruction& instruction : group.program.code) {
    if (instruction.code != Code::Apply) continue;
    if (++names > kMostNames) return text + "...";
    text += fmt::format("{} {}", names == 1 ? " +" : ",", info(instruction.op).name);
  }
  return text;
}

}  // namespace cupola
