#include "runtime/state.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "ir/error.hpp"
#include "plan/arena.hpp"
#include "platform/files.hpp"
#include "platform/log.hpp"
#include "runtime/weights.hpp"

namespace cupola {
namespace {

bool is_state(const GraphInput& input) { return input.initial_state.has_value(); }

bool counts_draws(const GraphInput& input) {
  return is_state(input) && input.name == "random_state" && input.initial_state->dtype == DType::I64 &&
         input.initial_state->shape.empty();
}

struct SharedBuffer {
  std::string name;
  Tensor given, own;
};

// Each graph makes up its own count of random draws. With two counts, two methods would draw the same numbers.
void join_random_states(std::span<Graph* const> graphs) {
  std::optional<Tensor> first;
  for (Graph* graph : graphs) {
    for (GraphInput& input : graph->inputs) {
      if (!counts_draws(input)) continue;
      if (!first) first = input.initial_state;
      if (have_equal_values(*first, *input.initial_state)) input.initial_state = first;
    }
  }
}

std::vector<SharedBuffer> written_buffers(std::span<Graph* const> graphs) {
  std::vector<SharedBuffer> buffers;
  for (const Graph* graph : graphs) {
    for (const GraphInput& input : graph->inputs) {
      if (!input.initial_state) continue;
      const Tensor& first = *input.initial_state;
      if (std::ranges::any_of(buffers, [&](const SharedBuffer& known) { return is_same_tensor(known.given, first); })) {
        continue;
      }
      // A reset uploads it again, when its file may be long gone.
      require_unchanged(first.data);
      buffers.push_back({input.name, first, copy_of(first)});
    }
  }
  return buffers;
}

// The node that stands for the buffer: its input, a constant that the graph only reads, or else a new input.
NodeId claim_node(Graph& graph, std::span<const GraphInput> state, const Tensor& buffer) {
  for (const GraphInput& input : state) {
    if (is_same_tensor(*input.initial_state, buffer)) return input.node;
  }
  NodeId first = -1;
  for (NodeId id = 0; id < graph.size(); ++id) {
    Node& node = graph.nodes[id];
    if (node.prim != Prim::Constant || !is_same_tensor(node.as<ConstantAttr>().tensor, buffer)) continue;
    if (first < 0) {
      first = id;
      node = {Prim::Input, node.dtype, node.shape, {}, {}, node.module};
    } else {
      node = {Prim::View, node.dtype, node.shape, {first}, axes_of(node.shape), node.module};
    }
  }
  if (first >= 0) return first;
  graph.nodes.push_back({Prim::Input, buffer.dtype, Shape(buffer.shape.begin(), buffer.shape.end()), {}, {}, {}});
  return graph.size() - 1;
}

}  // namespace

bool has_state(const Graph& graph) { return std::ranges::any_of(graph.inputs, is_state); }

bool is_random(const Graph& graph) { return std::ranges::any_of(graph.inputs, counts_draws); }

void share_state(std::span<Blueprint> methods) {
  std::vector<Graph*> graphs;
  for (Blueprint& method : methods) {
    graphs.push_back(&method.graph);
    for (Graph& alternative : method.graph.alternatives) graphs.push_back(&alternative);
  }
  join_random_states(graphs);
  const std::vector<SharedBuffer> buffers = written_buffers(graphs);
  for (Graph* graph : graphs) {
    const std::vector<GraphInput> old = graph->inputs;
    std::erase_if(graph->inputs, is_state);
    const auto state = std::span(old).subspan(graph->inputs.size());
    for (const SharedBuffer& buffer : buffers) {
      graph->inputs.push_back({buffer.name, claim_node(*graph, state, buffer.given), {}, buffer.own});
    }
    for (Update& update : graph->updates) {
      const auto input = std::ranges::find(graph->inputs, old[update.input].node, &GraphInput::node);
      if (input == graph->inputs.end()) fail(ErrorKind::BadFile, "two of the model's buffers share their memory");
      update.input = static_cast<int>(input - graph->inputs.begin());
    }
  }
  for (Blueprint& method : methods) {
    for (auto& [name, weight] : method.weights) {
      const auto buffer = std::ranges::find_if(
          buffers, [&tensor = weight.tensor](const SharedBuffer& each) { return is_same_tensor(each.given, tensor); });
      if (buffer != buffers.end()) weight.tensor = buffer->own;
    }
  }
}

State::State(const Graph& graph, Backend& backend) : backend_(backend), queue_(backend.make_queue()) {
  std::vector<size_t> offsets;
  size_t bytes = 0;
  for (const GraphInput& input : graph.inputs) {
    if (!input.initial_state) continue;
    offsets.push_back(bytes);
    bytes += align_for_device(std::max<size_t>(input.initial_state->bytes(), 1));
  }
  memory_ = backend.allocate(std::max(bytes, kDeviceAlignment));
  for (const size_t offset : offsets) addresses_.push_back(static_cast<std::byte*>(memory_.get()) + offset);
  upload(graph, {});
}

void State::reset(const Graph& graph, const std::vector<bool>& which) {
  const Turn turn(*this, nullptr);
  backend_.synchronize(nullptr);
  upload(graph, which);
}

void State::seed(const Graph& graph, uint64_t count, Stream stream) {
  const Turn turn(*this, stream);
  backend_.synchronize(stream);
  const auto state = std::span(graph.inputs).last(addresses_.size());
  for (size_t i = 0; i < state.size(); ++i) {
    if (counts_draws(state[i])) backend_.upload(addresses_[i], &count, sizeof count);
  }
}

void State::upload(const Graph& graph, const std::vector<bool>& which) {
  const auto state = std::span(graph.inputs).last(addresses_.size());
  for (size_t i = 0; i < state.size(); ++i) {
    const Tensor& first = state[i].initial_state.value();
    if (first.bytes() > 0 && (which.empty() || which[i])) {
      backend_.upload(addresses_[i], first.data.get(), first.bytes());
    }
  }
}

State::Turn::Turn(State& state, Stream stream) : state_(state), stream_(stream), lock_(state.mutex_) {
  state.queue_->begin(stream);
}

State::Turn::~Turn() {
  try {
    state_.queue_->end(stream_);
  } catch (const Error& error) {
    log(LogLevel::Error, error.what());  // the device has failed, and the next call will say so
  }
}

}  // namespace cupola
