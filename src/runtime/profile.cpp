#include "runtime/profile.hpp"

#include <algorithm>
#include <map>

#include "ir/error.hpp"
#include "plan/launch_times.hpp"
#include "plan/samples.hpp"

namespace cupola {
namespace {

class Profiler {
 public:
  Profiler(const Graph& graph, const Plan& plan, const Signature& signature, Backend& backend, Sizes sizes,
           std::span<const TensorRef> given, Stream stream)
      : graph_(graph),
        plan_(plan),
        signature_(signature),
        backend_(backend),
        given_(given),
        stream_(stream),
        result_{{sizes.begin(), sizes.end()}} {}

  Profile run() {
    for (size_t i = 0; i < graph_.inputs.size(); ++i) {
      inputs_.push_back(allocate(input_bytes(i)));
      fill_input(i);
    }
    std::span<const Count> pending = plan_.schedule().counts;
    for (int phase = 0; phase <= plan_.schedule().last_phase(); ++phase) {
      time_phase(phase);
      while (!pending.empty() && pending.front().phase == phase) {
        const Count next = pending.front();
        pending = pending.subspan(1);
        int64_t value = 0;
        backend_.download(&value, outputs_[next.output], sizeof(value));
        signature_.take_count(result_.sizes, next.symbol, value, pending);
      }
    }
    return std::move(result_);
  }

 private:
  void* allocate(size_t bytes) { return memory_.emplace_back(backend_.allocate(std::max<size_t>(bytes, 1))).get(); }

  size_t input_bytes(size_t input) const {
    const Node& node = graph_[graph_.inputs[input].node];
    return static_cast<size_t>(evaluate(element_count(node.shape), result_.sizes)) * size_of(node.dtype);
  }

  void fill_input(size_t input) {
    const size_t bytes = input_bytes(input);
    if (bytes == 0) return;
    const DType dtype = graph_[graph_.inputs[input].node].dtype;
    if (const auto& state = graph_.inputs[input].initial_state) {
      return backend_.upload(inputs_[input], state->data.get(), bytes);
    }
    // Integers of 0 and 1 suit both indices and masks.
    if (given_.empty()) return fill_random(backend_, {static_cast<std::byte*>(inputs_[input]), bytes}, dtype, input, 2);

    const TensorRef& tensor = given_[input];
    const Port& port = signature_.inputs()[input];
    if (tensor.data == nullptr) fail(ErrorKind::InvalidArgument, "{}: its data pointer is null", port.label);
    std::vector<int64_t> ours(tensor.ndim), theirs(tensor.ndim);
    fill_dense_strides(shape_of(tensor), port.order, ours);
    fill_strides(tensor, theirs);
    backend_.copy({inputs_[input], ours}, {address_of(tensor), theirs}, shape_of(tensor), size_of(dtype), stream_);
    backend_.synchronize(stream_);
  }

  // A position that each run advances would soon leave its tensor. Floats do not steer the work, and may be large.
  void restore_counters() {
    for (const Update& update : graph_.updates) {
      if (!is_float(graph_[update.node].dtype)) fill_input(update.input);
    }
  }

  void allocate_outputs(int phase) {
    const Schedule& schedule = plan_.schedule();
    for (const Step& step : schedule.steps) {
      for (const int id : step.buffers) {
        const Buffer& buffer = schedule.buffers[id];
        if (step.phase != phase || buffer.kind != Buffer::Kind::Output) continue;
        outputs_.resize(std::max<size_t>(outputs_.size(), buffer.index + 1));
        if (outputs_[buffer.index] == nullptr) outputs_[buffer.index] = allocate(bytes_of(buffer, result_.sizes));
      }
    }
  }

  void time_phase(int phase) {
    const Sizes sizes = result_.sizes;
    allocate_outputs(phase);
    Binding binding = plan_.bind(sizes, phase);
    const std::span<const Launch> launches = binding.launches();
    if (launches.empty()) return;
    const Memory arena = backend_.allocate(std::max<size_t>(binding.arena_bytes(), 1));
    binding.set_arena(arena.get());
    binding.set_externals(inputs_, outputs_);

    const std::vector<double> seconds = time_launches(backend_, launches, sizes, [this] { restore_counters(); });
    restore_counters();
    result_.seconds += backend_.time_pieces(std::span(&launches, 1), sizes)[0];

    std::map<int, StepProfile> steps;
    for (size_t i = 0; i < launches.size(); ++i) {
      StepProfile& step = steps[binding.steps()[i]];
      ++step.runs;
      step.seconds += seconds[i];
    }
    for (auto& [id, step] : steps) {
      step.step = id;
      step.work = work_of(plan_.schedule().steps[id].group, sizes);
      step.work.bytes *= static_cast<double>(step.runs);
      step.work.flops *= static_cast<double>(step.runs);
      result_.steps.push_back(step);
    }
  }

  const Graph& graph_;
  const Plan& plan_;
  const Signature& signature_;
  Backend& backend_;
  std::span<const TensorRef> given_;
  Stream stream_;
  Profile result_;
  std::vector<Memory> memory_;
  std::vector<void*> inputs_, outputs_;
};

}  // namespace

Profile profile(const Graph& graph, const Plan& plan, const Signature& signature, Backend& backend, Sizes sizes,
                std::span<const TensorRef> inputs, Stream stream) {
  return Profiler(graph, plan, signature, backend, sizes, inputs, stream).run();
}

}  // namespace cupola
