// Runs a TensorRT plan.
#include "backends/tensorrt/adapter.hpp"
#include "backends/tensorrt/library.hpp"

#if CUPOLA_TENSORRT_VERSION != 0

#include <list>

#include "backends/cuda/queue.hpp"
#include "backends/tensorrt/nvinfer.hpp"

namespace cupola::tensorrt {
namespace {

Dimensions sizes_of(const nvinfer1::Dims& dims) {
  require(dims.nbDims >= 0, "work out a shape from those of the inputs", ErrorKind::InvalidArgument);
  return {dims.d, dims.d + dims.nbDims};
}

std::optional<DType> dtype_of(nvinfer1::DataType type) {
  using enum nvinfer1::DataType;
  constexpr std::pair<nvinfer1::DataType, DType> kTypes[] = {
      // NOLINT(modernize-avoid-c-arrays)
      {kFLOAT, DType::F32}, {kHALF, DType::F16},  {kBF16, DType::BF16}, {kFP8, DType::F8E4M3}, {kINT8, DType::I8},
      {kUINT8, DType::U8},  {kINT32, DType::I32}, {kINT64, DType::I64}, {kBOOL, DType::Bool}};
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == type) return ours;
  }
  return std::nullopt;
}

PlanTensor describe(const nvinfer1::ICudaEngine& engine, const char* name) {
  const std::optional<DType> dtype = dtype_of(engine.getTensorDataType(name));
  const auto refuse_if = [&](bool fault, std::string_view why) {
    if (fault) fail(ErrorKind::Unsupported, "the TensorRT plan's tensor '{}' {}", name, why);
  };
  refuse_if(!dtype, "has a type that Cupola lacks");
  refuse_if(engine.getTensorFormat(name, 0) != nvinfer1::TensorFormat::kLINEAR, "is not row-major");
  refuse_if(engine.getTensorLocation(name) != nvinfer1::TensorLocation::kDEVICE, "is a shape tensor, on the host");
#if NV_TENSORRT_MAJOR > 10 || NV_TENSORRT_MINOR >= 15
  refuse_if(engine.getAliasedInputTensor(name) != nullptr, "must share the memory of an input");
#endif
  PlanTensor tensor{name, engine.getTensorIOMode(name) == nvinfer1::TensorIOMode::kINPUT, *dtype,
                    sizes_of(engine.getTensorShape(name))};
  tensor.range = {tensor.shape, tensor.shape, tensor.shape};
  if (tensor.is_input && std::ranges::count(tensor.shape, -1) > 0) {
    using enum nvinfer1::OptProfileSelector;
    tensor.range = {sizes_of(engine.getProfileShape(name, 0, kMIN)), sizes_of(engine.getProfileShape(name, 0, kOPT)),
                    sizes_of(engine.getProfileShape(name, 0, kMAX))};
  }
  return tensor;
}

class PlanExecutor final : public Executor {
 public:
  PlanExecutor(std::string_view plan, int gpu, std::optional<int> dla_core)
      : gpu_(cuda::describe_device(gpu).gpu), context_(cuda::primary_context(gpu)) {
    const auto make_runtime = CUPOLA_TENSORRT_FUNCTION(library(), createInferRuntime_INTERNAL);
    const cuda::SetupScope scope(context_);
    register_standard_plugins();
    nvinfer1::ILogger* logger = &Logger::instance();
    Logger::instance().take_errors();
    runtime_ = on_gpu(owned(static_cast<nvinfer1::IRuntime*>(make_runtime(logger, NV_TENSORRT_VERSION)), "start"));
    if (dla_core) {
      require_dla_core(*dla_core, runtime_->getNbDLACores());
      runtime_->setDLACore(*dla_core);
    }
    engine_ =
        on_gpu(owned(runtime_->deserializeCudaEngine(plan.data(), plan.size()), "load the plan", ErrorKind::BadFile));
    for (int i = 0; i < engine_->getNbIOTensors(); ++i)
      tensors_.push_back(describe(*engine_, engine_->getIOTensorName(i)));
  }

  std::span<const PlanTensor> tensors() const override { return tensors_; }

  void infer_shapes(std::span<PluginTensor> tensors) const override {
    const cuda::ContextScope scope(context_);
    const Loan lane(*this, nullptr);
    set_input_shapes(*lane->context, tensors);
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (!tensors_[i].is_input) tensors[i].shape = output_shape(*lane->context, i);
    }
  }

  void enqueue(std::span<const PluginTensor> tensors, void* stream) const override {
    const cuda::ContextScope scope(context_);
    const Loan lane(*this, stream);
    nvinfer1::IExecutionContext& context = *lane->context;
    set_input_shapes(context, tensors);
    for (size_t i = 0; i < tensors.size(); ++i) {
      const std::string& name = tensors_[i].name;
      if (!tensors_[i].is_input && output_shape(context, i) != tensors[i].shape) {
        fail(ErrorKind::Internal, "TensorRT gives '{}' another shape than Cupola does", name);
      }
      require(context.setTensorAddress(name.c_str(), tensors[i].data), "take the address of a tensor");
    }
    lane->stream = stream;
    lane->is_captured = !lane->queue->begin(stream);
    const bool queued = context.enqueueV3(static_cast<cudaStream_t>(stream));
    lane->queue->end(stream);
    require(queued, "run the plan");
  }

 private:
  // A context serves one thread at a time, and its memory one call. The queue puts its calls in order, and waits for
  // the last before the context goes.
  struct Lane {
    std::shared_ptr<nvinfer1::IExecutionContext> context;
    std::unique_ptr<Queue> queue;
    void* stream = nullptr;
    bool is_captured = false;  // the caller's CUDA graph uses it from then on
  };

  class Loan {
   public:
    Loan(const PlanExecutor& owner, void* stream) : owner_(owner), lane_(owner.borrow(stream)) {}
    ~Loan() {
      const std::scoped_lock lock(owner_.mutex_);
      auto& lanes = lane_.front().is_captured ? owner_.captured_ : owner_.idle_;
      lanes.splice(lanes.begin(), lane_);
    }
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    Lane* operator->() const { return &lane_.front(); }

   private:
    const PlanExecutor& owner_;
    mutable std::list<Lane> lane_;
  };

  // A context that has run is better than a new one, also on another stream: only then can a call be captured.
  std::list<Lane> borrow(void* stream) const {
    std::list<Lane> lane;
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) {
      const cuda::SetupScope scope(context_);
      lane.push_back(
          {on_gpu(owned(engine_->createExecutionContext(), "make an execution context")), cuda::make_cuda_queue(gpu_)});
      return lane;
    }
    const auto same = std::ranges::find(idle_, stream, &Lane::stream);
    lane.splice(lane.begin(), idle_, same != idle_.end() ? same : idle_.begin());
    return lane;
  }

  template <class T>
  std::shared_ptr<T> on_gpu(std::unique_ptr<T> object) const {
    return cuda::own(context_, object.release(), [](T* dying) { delete dying; });
  }

  void set_input_shapes(nvinfer1::IExecutionContext& context, std::span<const PluginTensor> tensors) const {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (!tensors_[i].is_input) continue;
      require(context.setInputShape(tensors_[i].name.c_str(), to_dims(tensors[i].shape)), "take the shape of an input",
              ErrorKind::InvalidArgument);
    }
  }

  Dimensions output_shape(const nvinfer1::IExecutionContext& context, size_t index) const {
    Dimensions shape = sizes_of(context.getTensorShape(tensors_[index].name.c_str()));
    if (std::ranges::count(shape, -1) == 0) return shape;
    fail(ErrorKind::Unsupported, "the size of the TensorRT plan's output '{}' depends on data", tensors_[index].name);
  }

  cuda::Gpu gpu_;
  CUcontext context_;
  // Each must outlive the next.
  std::shared_ptr<nvinfer1::IRuntime> runtime_;
  std::shared_ptr<nvinfer1::ICudaEngine> engine_;
  mutable std::list<Lane> idle_, captured_;
  mutable std::mutex mutex_;
  std::vector<PlanTensor> tensors_;
};

}  // namespace

std::shared_ptr<const Executor> load_plan(std::string_view plan, int gpu, std::optional<int> dla_core) {
  return std::make_shared<PlanExecutor>(plan, gpu, dla_core);
}

}  // namespace cupola::tensorrt

#else

std::shared_ptr<const cupola::tensorrt::Executor> cupola::tensorrt::load_plan(std::string_view /*plan*/, int /*gpu*/,
                                                                              std::optional<int> /*dla_core*/) {
  library();  // throws
  return nullptr;
}

#endif
