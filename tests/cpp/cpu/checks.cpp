#include "cpu/checks.hpp"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <set>

#include "backends/cpu/backend.hpp"
#include "backends/cpu/routines.hpp"
#include "cases/step_runner.hpp"
#include "cpu/reference.hpp"
#include "plan/samples.hpp"
#include "platform/system.hpp"

namespace cupola::testing {
namespace {

// The steps of a wave may run in any order, and this is the one that shows a dependence among them.
std::vector<Step> with_waves_reversed(std::vector<Step> steps) {
  for (auto first = steps.begin(); first != steps.end();) {
    const auto end = std::find_if(first + 1, steps.end(),
                                  [&](const Step& step) { return step.wave < 0 || step.wave != first->wave; });
    std::reverse(first, end);
    first = end;
  }
  return steps;
}

}  // namespace

void for_each_instruction_set(const std::function<void()>& check) {
  std::set<std::string> seen;
  // Highway takes the best that we compiled of those left, and better sets have lower bits.
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    hwy::GetChosenTarget().Update(targets);
    const std::string name = cpu::vector_routines().instruction_set;
    SCOPED_TRACE(name);
    if (seen.insert(name).second) check();
  }
  hwy::SetSupportedTargetsForTest(0);
  hwy::GetChosenTarget().Update(hwy::SupportedTargets());
}

std::vector<Tensor> run_guarded(const Graph& graph, const std::vector<Tensor>& inputs, Sizes sizes,
                                const Preferred& preferred, const FuseOptions& options) {
  const Schedule schedule = fuse(graph, options);
  std::vector<Tensor> buffers, outputs(graph.outputs.size());
  for (const Buffer& buffer : schedule.buffers) {
    Tensor& tensor = buffers.emplace_back(Tensor::allocate(buffer.dtype, {evaluate(buffer.count, sizes)}));
    std::fill_n(tensor.data.get(), tensor.bytes(), kPoison);
    if (buffer.kind == Buffer::Kind::Input) tensor.data = inputs[buffer.index].data;
  }
  const auto backend = cpu::make_backend();
  const auto queue = backend->make_queue();
  std::vector<Step> steps;
  for (const Step& whole : with_waves_reversed(schedule.steps)) {
    if (is_empty(whole.group, sizes)) continue;
    for (Group& part : without_pairs_or_stages(whole.group)) steps.push_back({std::move(part), whole.buffers});
  }
  for (const Step& step : steps) {
    if (is_empty(step.group, sizes)) continue;
    SlotContents before;
    for (const int buffer : step.buffers) before.push_back(buffers[buffer]);
    auto kernel = preferred ? preferred(step.group, sizes) : nullptr;
    if (!kernel) kernel = backend->tactics(step.group, sizes).front().build();
    const SlotContents after = StepRunner(schedule, step, *backend, *queue, sizes).run(kernel, before);
    for (size_t slot = 0; slot < after.size(); ++slot) {
      if (step.group.slots[slot].written) buffers[step.buffers[slot]] = after[slot];
    }
  }
  for (size_t id = 0; id < buffers.size(); ++id) {
    if (schedule.buffers[id].kind == Buffer::Kind::Output) outputs[schedule.buffers[id].index] = buffers[id];
  }
  return outputs;
}

std::vector<Tensor> inputs_of(const Model& model, Sizes sizes) {
  std::vector<Tensor> inputs;
  for (const GraphInput& input : model.graph.inputs) {
    const Node& node = model.graph[input.node];
    inputs.push_back(
        make_tensor(node.dtype, evaluate(node.shape, sizes), model.input_values[inputs.size()], input.node));
  }
  return inputs;
}

void compare(const std::vector<Tensor>& expected, const std::vector<Tensor>& actual, const std::vector<int64_t>& sizes,
             double tolerance) {
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto fault = difference(expected[i], actual[i], tolerance);
    ASSERT_FALSE(fault) << "output " << i << " at " << ::testing::PrintToString(sizes) << ": " << *fault;
  }
}

double tolerance_for(const Graph& graph) {
  const auto has = [&](DType dtype) { return std::ranges::count(graph.nodes, dtype, &Node::dtype) > 0; };
  return has(DType::BF16) ? 1.6e-2 : has(DType::F16) ? 2e-3 : has(DType::F32) ? 2e-6 : 1e-13;
}

void check(const Model& model, double tolerance, const Preferred& preferred) {
  for (const std::vector<int64_t>& sizes : model.runs) {
    const std::vector<Tensor> inputs = inputs_of(model, sizes), expected = evaluate_plainly(model.graph, inputs, sizes);
    for_each_instruction_set(
        [&] { compare(expected, run_guarded(model.graph, inputs, sizes, preferred), sizes, tolerance); });
  }
}

int64_t cost_of(const Model& model) {
  int64_t cost = 0;
  for (const std::vector<int64_t>& sizes : model.runs) {
    for (const Node& node : model.graph.nodes) {
      const auto count = [&](std::span<const Expr> shape) { return evaluate(element_count(shape), sizes); };
      int64_t depth = 1;
      if (node.prim == Prim::MatMul) depth = count(std::span(model.graph[node.inputs[0]].shape).last(1));
      if (node.prim == Prim::Conv) depth = count(std::span(model.graph[node.inputs[1]].shape).subspan(1));
      if (node.prim == Prim::Attention) depth = count(std::span(model.graph[node.inputs[1]].shape).subspan(1, 1));
      cost += count(node.shape) * (1 + depth / 8);
    }
  }
  return cost;
}

bool is_light_run() { return environment_variable("CUPOLA_TEST_LIGHT").has_value(); }

}  // namespace cupola::testing
