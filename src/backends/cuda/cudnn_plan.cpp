#include "backends/cuda/cudnn_plan.hpp"

#include <algorithm>
#include <array>

#include "backends/cuda/driver.hpp"
#include "backends/cuda/library_kernel.hpp"
#include "platform/log.hpp"

namespace cupola::cuda {
namespace {

// More than any version has, so that a library newer than our headers fits too.
constexpr size_t kMostNotes = 64;

template <class Note>
std::vector<Note> notes_of(const CudnnDescriptor& engine, cudnnBackendAttributeName_t name,
                           cudnnBackendAttributeType_t type) {
  std::vector<Note> notes(kMostNotes);
  notes.resize(engine.get(name, type, notes.size(), notes.data()));
  return notes;
}

bool passes(const CudnnDescriptor& config, const EngineFilter& filter) {
  const CudnnDescriptor engine = config.get(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
  bool keeps_nan = false;
  for (const int note : notes_of<int>(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE)) {
    switch (note) {
      case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC:
      case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
      case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION:
      case CUDNN_NUMERICAL_NOTE_FFT:
      case CUDNN_NUMERICAL_NOTE_WINOGRAD: return false;
      case CUDNN_NUMERICAL_NOTE_TENSOR_CORE:
        if (!filter.may_use_tensor_cores) return false;
        break;
      case CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP: keeps_nan = true; break;
      default: break;
    }
  }
  if (filter.must_keep_nan && !keeps_nan) return false;
  const std::vector<int> behaviour = notes_of<int>(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE);
  return filter.may_compile || std::ranges::count(behaviour, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) == 0;
}

// The best first. Where cuDNN has nothing for the graph, that is no error.
std::vector<CudnnDescriptor> engine_configs(const CudnnDescriptor& operations, cudnnBackendHeurMode_t mode) {
  try {
    CudnnDescriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristic.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, operations)
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
        .finalize();
    const size_t count = heuristic.get(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr);
    if (count == 0) return {};
    return heuristic.get(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Unsupported) throw;
    log(LogLevel::Debug, error.what());
    return {};
  }
}

}  // namespace

struct CudnnDescriptor::State {
  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    if (raw != nullptr) opened_cudnn().find()->cudnnBackendDestroyDescriptor(raw);
  }

  cudnnBackendDescriptorType_t type{};
  cudnnBackendDescriptor_t raw = nullptr;
  std::vector<CudnnDescriptor> kept;
};

CudnnDescriptor::CudnnDescriptor(cudnnBackendDescriptorType_t type) : state_(std::make_shared<State>()) {
  state_->type = type;
  CUPOLA_CUDNN(cudnnBackendCreateDescriptor, type, &state_->raw);
}

cudnnBackendDescriptor_t CudnnDescriptor::raw() const { return state_->raw; }

CudnnDescriptor& CudnnDescriptor::set_array(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                            size_t count, const void* values) {
  check(cudnn().cudnnBackendSetAttribute(raw(), name, type, static_cast<int64_t>(count), values),
        fmt::format("cudnnBackendSetAttribute {}", int{name}));
  return *this;
}

CudnnDescriptor& CudnnDescriptor::set(cudnnBackendAttributeName_t name, std::span<const int64_t> values) {
  return set_array(name, CUDNN_TYPE_INT64, values.size(), values.data());
}

CudnnDescriptor& CudnnDescriptor::set(cudnnBackendAttributeName_t name, std::span<const CudnnDescriptor> parts) {
  std::vector<cudnnBackendDescriptor_t> raws;
  for (const CudnnDescriptor& part : parts) raws.push_back(state_->kept.emplace_back(part).raw());
  return set_array(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, raws.size(), raws.data());
}

CudnnDescriptor& CudnnDescriptor::finalize() {
  check(cudnn().cudnnBackendFinalize(raw()),
        fmt::format("cudnnBackendFinalize of descriptor type {}", int{state_->type}));
  return *this;
}

size_t CudnnDescriptor::get(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, size_t room,
                            void* values) const {
  int64_t count = 0;
  check(cudnn().cudnnBackendGetAttribute(raw(), name, type, static_cast<int64_t>(room), &count, values),
        fmt::format("cudnnBackendGetAttribute {}", int{name}));
  return static_cast<size_t>(count);
}

std::vector<CudnnDescriptor> CudnnDescriptor::get(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t type,
                                                  size_t room) const {
  std::vector<CudnnDescriptor> parts;
  std::vector<cudnnBackendDescriptor_t> raws;
  for (size_t i = 0; i < room; ++i) {
    raws.push_back(parts.emplace_back(type).raw());
    parts.back().state_->kept.push_back(*this);
  }
  const size_t count = std::min(room, get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, room, raws.data()));
  parts.erase(parts.begin() + static_cast<ptrdiff_t>(count), parts.end());
  return parts;
}

CudnnTensor CudnnTensor::permuted(std::span<const int> order) const {
  CudnnTensor result{.type = type};
  for (const int axis : order) {
    result.shape.push_back(shape[axis]);
    result.strides.push_back(strides[axis]);
  }
  return result;
}

cudnnDataType_t cudnn_type(DType dtype) {
  if (dtype == DType::F32) return CUDNN_DATA_FLOAT;
  return dtype == DType::F16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
}

CudnnTensor cudnn_tensor(std::vector<int64_t> shape, std::vector<int64_t> strides, cudnnDataType_t type) {
  int64_t span = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) strides[axis] = span;
    span = std::max(span, shape[axis] * strides[axis]);
  }
  return {std::move(shape), std::move(strides), type};
}

CudnnTensor dense_cudnn_tensor(const std::vector<int64_t>& shape, cudnnDataType_t type) {
  return cudnn_tensor(shape, evaluate(dense_strides(Shape(shape.begin(), shape.end())), {}), type);
}

CudnnDescriptor CudnnGraph::tensor(const CudnnTensor& tensor, bool is_virtual, bool by_value) {
  const int64_t id = next_id_++;
  if (!is_virtual) bound_ids_.push_back(id);
  CudnnDescriptor made(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  made.set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, tensor.type)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, tensor.shape)
      .set(CUDNN_ATTR_TENSOR_STRIDES, tensor.strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, kLibraryAlignment);
  if (is_virtual) made.set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, true);
  if (by_value) made.set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, true);
  return made.finalize();
}

CudnnDescriptor CudnnGraph::in_memory(const CudnnTensor& described) { return tensor(described, false, false); }

CudnnDescriptor CudnnGraph::host_float(size_t rank) {
  return tensor(dense_cudnn_tensor(std::vector<int64_t>(rank, 1), CUDNN_DATA_FLOAT), false, true);
}

CudnnDescriptor CudnnGraph::between(const CudnnTensor& described) { return tensor(described, true, false); }

CudnnDescriptor CudnnGraph::pointwise(const Pointwise& what, const std::vector<CudnnDescriptor>& inputs,
                                      CudnnDescriptor result) {
  CudnnDescriptor function(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  function.set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, what.mode)
      .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, what.compute);
  if (what.mode == CUDNN_POINTWISE_GEN_INDEX) function.set(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, what.axis);
  if (what.mode == CUDNN_POINTWISE_RELU_FWD) {
    function.set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION, CUDNN_PROPAGATE_NAN);
  }
  CudnnDescriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function.finalize());
  constexpr std::array kPorts = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC, CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                 CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
  for (size_t i = 0; i < inputs.size(); ++i) operation.set(kPorts.at(i), inputs[i]);
  add(operation.set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result)
          .set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, CUDNN_TYPE_FLOAT, 1.0F)
          .set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, CUDNN_TYPE_FLOAT, what.second_scale));
  return result;
}

std::shared_ptr<const CudnnPlan> CudnnPlan::find(int ordinal, const CudnnGraph& graph, const EngineFilter& filter) {
  const SetupScope scope(primary_context(ordinal));
  const std::shared_ptr<cudnnContext> handle = borrow_cudnn_handle(ordinal);
  // The stream that the handle last ran on may be gone.
  CUPOLA_CUDNN(cudnnSetStream, handle.get(), nullptr);
  CudnnDescriptor operations(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  operations.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, graph.operations())
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle.get())
      .finalize();

  int offered = 0;
  int allowed = 0;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const CudnnDescriptor& config : engine_configs(operations, mode)) {
      ++offered;
      if (!passes(config, filter) || allowed++ % filter.hands != filter.hand) continue;
      try {
        CudnnDescriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
        plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config)
            .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle.get())
            .finalize();
        auto found = std::make_shared<const CudnnPlan>(ordinal, plan, graph.bound_ids());
        if (found->scratch_bytes() <= filter.most_scratch) return found;
      } catch (const Error& error) {
        log(LogLevel::Debug, error.what());  // the heuristic offers engines that then refuse the graph
      }
    }
  }
  log(LogLevel::Debug, fmt::format("cuDNN offered {} engines for {} operations; {} were allowed and none was taken",
                                   offered, graph.operations().size(), allowed));
  return nullptr;
}

CudnnPlan::CudnnPlan(int ordinal, CudnnDescriptor plan, std::vector<int64_t> ids)
    : ordinal_(ordinal), plan_(std::move(plan)), ids_(std::move(ids)) {
  int64_t bytes = 0;
  plan_.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &bytes);
  scratch_bytes_ = static_cast<size_t>(bytes);
}

void CudnnPlan::run(std::span<void* const> addresses, void* scratch, CUstream stream) const {
  CudnnDescriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set_array(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses.size(), addresses.data())
      .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids_)
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, scratch)
      .finalize();
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<cudnnContext> handle = borrow_cudnn_handle(ordinal_);
  CUPOLA_CUDNN(cudnnSetStream, handle.get(), stream);
  CUPOLA_CUDNN(cudnnBackendExecute, handle.get(), plan_.raw(), pack.raw());
}

}  // namespace cupola::cuda
