#include "plan/evaluate.hpp"

#include "ir/error.hpp"
#include "plan/plan.hpp"
#include "plan/stage.hpp"

namespace cupola {

std::vector<Tensor> run_graph(const Graph& graph, Backend& backend, std::span<const Tensor> inputs, Sizes sizes) {
  if (inputs.size() != graph.inputs.size()) {
    fail(ErrorKind::InvalidArgument, "the graph takes {} inputs, but got {}", graph.inputs.size(), inputs.size());
  }
  const Plan plan(fuse(graph), backend, sizes, {.tuning = Tuning::None, .read_cache = false, .write_cache = false});
  Stage stage(plan.schedule(), backend, sizes);
  for (const Buffer& buffer : plan.schedule().buffers) {
    if (buffer.kind != Buffer::Kind::Input) continue;
    const Tensor& input = inputs[buffer.index];
    if (input.dtype != buffer.dtype || input.bytes() != bytes_of(buffer, sizes)) {
      fail(ErrorKind::InvalidArgument, "input '{}' has the wrong type or size", graph.inputs[buffer.index].name);
    }
    if (input.bytes() > 0) backend.upload(stage.address(buffer), input.data.get(), input.bytes());
  }

  stage.load(plan.steps());
  if (!stage.run(*backend.make_queue())) fail(ErrorKind::IndexOutOfRange, "an index is out of range");

  std::vector<Tensor> outputs;
  for (const GraphOutput& output : graph.outputs) {
    outputs.push_back(Tensor::allocate(graph[output.node].dtype, evaluate(graph[output.node].shape, sizes)));
  }
  for (const Buffer& buffer : plan.schedule().buffers) {
    if (buffer.kind != Buffer::Kind::Output) continue;
    const Tensor& output = outputs[buffer.index];
    if (output.bytes() > 0) backend.download(output.data.get(), stage.address(buffer), output.bytes());
  }
  return outputs;
}

}  // namespace cupola
