#include "backends/cuda/queue.hpp"

#include <atomic>
#include <optional>
#include <utility>

#include "backends/cuda/graph_switch.hpp"
#include "backends/cuda/launcher.hpp"
#include "ir/error.hpp"
#include "platform/log.hpp"

namespace cupola::cuda {
namespace {

bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus status{};
  CUPOLA_CU(cuStreamIsCapturing, stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// A handle does not identify a stream: one is reused after its stream's end, and one names a stream of each thread.
unsigned long long id_of(CUstream stream) {
  unsigned long long id = 0;
  CUPOLA_CU(cuStreamGetId, stream, &id);
  return id;
}

// What a queue shares with its sequences, which may outlive it.
struct QueueState {
  explicit QueueState(CUcontext context) : flag(context), idle(make_stream(context)) {}

  MappedFlag flag;
  Owned<CUstream> idle;
  std::optional<bool> capturing;  // known between `begin` and `end`
};

class CudaSequence final : public Sequence {
 public:
  CudaSequence(const Gpu& gpu, std::shared_ptr<QueueState> queue, Sizes sizes)
      : queue_(std::move(queue)),
        settings_(launch_settings(gpu, queue_->flag.device_address())),
        sizes_(sizes.begin(), sizes.end()) {}

  void run(std::span<const Launch> launches, Stream any_stream) override {
    if (launches.empty()) return;
    const auto stream = static_cast<CUstream>(any_stream);
    const ContextScope scope(settings_.context);
    // Inside the caller's capture, plain launches become nodes of the caller's graph.
    const bool capturing = queue_->capturing ? *queue_->capturing : is_capturing(stream);
    const bool plain = capturing || !graphs_enabled;
    if (!plain && is_worth_a_graph_ && !has_tried_graph_) record(launches);
    if (plain || !graph_) {
      // A lone kernel is launched sooner than its graph is patched and launched.
      is_worth_a_graph_ = !launch_plainly(settings_, launches, sizes_, stream);
      return;
    }
    graph_->patch(launches, sizes_);
    graph_->launch(stream);
  }

 private:
  // Not on the first run: a size that comes only once should not pay for a graph.
  void record(std::span<const Launch> launches) {
    has_tried_graph_ = true;
    try {
      graph_.emplace(settings_, launches, sizes_, queue_->idle.get());
      log(LogLevel::Debug, fmt::format("recorded a CUDA graph of {} launches", launches.size()));
    } catch (const Error& error) {
      log(LogLevel::Warning, fmt::format("Running without a CUDA graph, which is slower: {}", error.what()));
    }
  }

  std::shared_ptr<QueueState> queue_;
  LaunchSettings settings_;
  std::vector<int64_t> sizes_;
  bool is_worth_a_graph_ = false;
  bool has_tried_graph_ = false;
  std::optional<LaunchGraph> graph_;
};

class CudaQueue final : public Queue {
 public:
  explicit CudaQueue(const Gpu& gpu)
      : gpu_(gpu),
        context_(primary_context(gpu.ordinal)),
        state_(std::make_shared<QueueState>(context_)),
        finished_(make_event(context_, CU_EVENT_DISABLE_TIMING)) {}

  ~CudaQueue() override {
    try {
      wait_on_host();  // running kernels may still write the flag
    } catch (const Error& error) {
      log(LogLevel::Debug, error.what());
    }
  }

  bool begin(Stream any_stream) override {
    const auto stream = static_cast<CUstream>(any_stream);
    const ContextScope scope(context_);
    const bool capturing = is_capturing(stream);
    if (capturing) {
      wait_on_host();  // a graph cannot wait for work outside it
    } else {
      stream_id_ = id_of(stream);
      if (finished_on_ && finished_on_ != stream_id_) CUPOLA_CU(cuStreamWaitEvent, stream, finished_.get(), 0);
    }
    state_->capturing = capturing;
    return !capturing;
  }

  void end(Stream stream) override {
    if (std::exchange(state_->capturing, std::nullopt).value_or(true)) return;
    const ContextScope scope(context_);
    CUPOLA_CU(cuEventRecord, finished_.get(), static_cast<CUstream>(stream));
    finished_on_ = stream_id_;
  }

  std::unique_ptr<Sequence> prepare(std::span<const Launch> /*launches*/, Sizes sizes) override {
    return std::make_unique<CudaSequence>(gpu_, state_, sizes);
  }

  bool take_index_error() override { return state_->flag.take(); }

 private:
  void wait_on_host() {
    if (!finished_on_) return;
    const SetupScope scope(context_);
    CUPOLA_CU(cuEventSynchronize, finished_.get());
    finished_on_.reset();
  }

  Gpu gpu_;
  CUcontext context_;
  std::shared_ptr<QueueState> state_;
  Owned<CUevent> finished_;                        // the end of the latest call
  std::optional<unsigned long long> finished_on_;  // its stream
  unsigned long long stream_id_ = 0;               // of the call in progress
};

}  // namespace

std::unique_ptr<Queue> make_cuda_queue(const Gpu& gpu) { return std::make_unique<CudaQueue>(gpu); }

MappedFlag::MappedFlag(CUcontext context) : memory_(map_memory(context, sizeof(int))) {
  new (memory_.host.get()) int(0);
}

bool MappedFlag::take() const {
  const std::atomic_ref<int> flag(*static_cast<int*>(memory_.host.get()));
  return flag.load() != 0 && flag.exchange(0) != 0;
}

}  // namespace cupola::cuda
