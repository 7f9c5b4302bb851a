#include "plan/evaluate.hpp"

#include "ir/error.hpp"
#include "plan/plan.hpp"
#include "plan/stage.hpp"
#include "platform/pages.hpp"

namespace cupola {

std::vector<Tensor> run_graph(const Graph& graph, Backend& backend, std::span<const Tensor> inputs, Sizes sizes) {
  if (inputs.size() != graph.inputs.size()) {
    fail(ErrorKind::InvalidArgument, "the graph takes {} inputs, but got {}", graph.inputs.size(), inputs.size());
  }
  const Plan plan(fuse(graph), backend, sizes, {.tuning = Tuning::None, .borrow_constants = true});
  if (!plan.schedule().counts.empty()) fail(ErrorKind::Unsupported, "only an engine can run a graph that has counts");
  Stage stage(plan.schedule(), backend, sizes);
  for (const Buffer& buffer : plan.schedule().buffers) {
    if (buffer.kind != Buffer::Kind::Input) continue;
    const Tensor& input = inputs[buffer.index];
    if (input.dtype != buffer.dtype || input.bytes() != bytes_of(buffer, sizes)) {
      fail(ErrorKind::InvalidArgument, "input '{}' has the wrong type or size", graph.inputs[buffer.index].name);
    }
    if (input.bytes() > 0) backend.upload(stage.address(buffer), input.data.get(), input.bytes());
  }

  std::vector<Tensor> outputs;
  for (const GraphOutput& output : graph.outputs) {
    outputs.push_back(Tensor::allocate(graph[output.node].dtype, evaluate(graph[output.node].shape, sizes)));
    prefer_large_pages(outputs.back().data.get(), outputs.back().bytes());
  }
  std::vector<const Buffer*> downloads;
  for (const Buffer& buffer : plan.schedule().buffers) {
    if (buffer.kind != Buffer::Kind::Output || outputs[buffer.index].bytes() == 0) continue;
    if (backend.uses_host_memory()) {
      stage.move_output(buffer.index, outputs[buffer.index].data.get());
    } else {
      downloads.push_back(&buffer);
    }
  }

  stage.load(plan.steps());
  if (!stage.run(*backend.make_queue())) fail(ErrorKind::IndexOutOfRange, "an index is out of range");
  for (const Buffer* buffer : downloads) {
    const Tensor& output = outputs[buffer->index];
    backend.download(output.data.get(), stage.address(*buffer), output.bytes());
  }
  return outputs;
}

}  // namespace cupola
