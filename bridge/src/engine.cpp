#include "engine.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/randint.h>
#include <cupola/model.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <cstring>

#include "libtorch.hpp"

namespace cupola {
namespace bridge {
namespace {

constexpr std::pair<c10::ScalarType, cupola_dtype> kTypes[] = {{at::kFloat, {CUPOLA_TYPE_FLOAT, 32, 1}},
                                                               {at::kHalf, {CUPOLA_TYPE_FLOAT, 16, 1}},
                                                               {at::kDouble, {CUPOLA_TYPE_FLOAT, 64, 1}},
                                                               {at::kBFloat16, {CUPOLA_TYPE_BFLOAT, 16, 1}},
                                                               {at::kLong, {CUPOLA_TYPE_INT, 64, 1}},
                                                               {at::kInt, {CUPOLA_TYPE_INT, 32, 1}},
                                                               {at::kShort, {CUPOLA_TYPE_INT, 16, 1}},
                                                               {at::kChar, {CUPOLA_TYPE_INT, 8, 1}},
                                                               {at::kByte, {CUPOLA_TYPE_UINT, 8, 1}},
                                                               {at::kBool, {CUPOLA_TYPE_BOOL, 8, 1}},
                                                               {at::kFloat8_e4m3fn, {CUPOLA_TYPE_FLOAT8_E4M3FN, 8, 1}}};

c10::Device device_of(cupola_device device) {
  if (device.type == CUPOLA_DEVICE_CPU) return at::kCPU;
  return {at::kCUDA, static_cast<c10::DeviceIndex>(device.index)};
}

// The engine's file, and an empty tensor on its device, which torch::jit::load's device argument moves.
using SavedEngine = std::tuple<at::Tensor, at::Tensor>;

SavedEngine save_engine(const c10::intrusive_ptr<ScriptEngine>& self) {
  const std::string bytes = self->engine().serialize();
  const at::Tensor file = at::empty({std::ssize(bytes)}, at::kByte);
  std::memcpy(file.data_ptr(), bytes.data(), bytes.size());
  return {file, at::empty({0}, self->device())};
}

c10::intrusive_ptr<ScriptEngine> load_engine(const SavedEngine& saved) {
  const at::Tensor file = std::get<0>(saved).cpu().contiguous();
  const std::string_view bytes(static_cast<const char*>(file.const_data_ptr()), file.nbytes());
  return c10::make_intrusive<ScriptEngine>(Engine::deserialize(bytes, settings_on(std::get<1>(saved).device())));
}

std::vector<at::Tensor> execute_engine(std::vector<at::Tensor> inputs, const c10::intrusive_ptr<ScriptEngine>& engine) {
  return engine->run(std::move(inputs));
}

torch::Library* make_library() {
  using Self = const c10::intrusive_ptr<ScriptEngine>&;
  if (const std::string mismatch = libtorch_mismatch(); !mismatch.empty()) {
    // This may run before main, where an exception would abort a program that may never need an engine.
    cupola_log(CUPOLA_LOG_ERROR, mismatch.c_str());
    return nullptr;
  }
  auto* library = new torch::Library(torch::Library::FRAGMENT, "cupola", std::nullopt, __FILE__, __LINE__);
  library->class_<Input>("Input");
  library->class_<ScriptEngine>("Engine")
      .def("inspect", [](Self self) { return self->engine().inspect(); })
      .def("reset_state", [](Self self) { self->engine().reset_state(); })
      .def("synchronize", [](Self self) { self->engine().synchronize(current_stream(self->device())); })
      .def_pickle(
          [](Self self) { return save_engine(self); },
          [](SavedEngine saved) { return load_engine(saved); });  // NOLINT(performance-*): libtorch wants it by value
  // An engine may write to its inputs or only check them, so TorchScript must not move or drop a call.
  library->def(
      torch::schema("execute_engine(Tensor[] inputs, __torch__.torch.classes.cupola.Engine engine) -> Tensor[]",
                    c10::AliasAnalysisKind::CONSERVATIVE),
      &execute_engine);
  return library;
}

}  // namespace

cupola_dtype to_cupola(c10::ScalarType type) {
  for (const auto& [theirs, dtype] : kTypes) {
    if (theirs == type) return dtype;
  }
  throw Error(CUPOLA_UNSUPPORTED, c10::str("an engine cannot take a tensor of type ", type));
}

c10::ScalarType to_torch(cupola_dtype dtype) {
  for (const auto& [type, ours] : kTypes) {
    if (ours.code == dtype.code && ours.bits == dtype.bits) return type;
  }
  throw Error(CUPOLA_UNSUPPORTED, c10::str("libtorch has no type ", cupola_dtype_name(dtype)));
}

cupola_tensor view_of(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || !(tensor.is_cpu() || tensor.is_cuda())) {
    throw Error(CUPOLA_INVALID_ARGUMENT, "an engine takes only dense tensors on the CPU or a CUDA device");
  }
  return {tensor.data_ptr(),
          tensor.is_cpu() ? kCpu : cupola_device{CUPOLA_DEVICE_CUDA, tensor.device().index()},
          static_cast<int32_t>(tensor.dim()),
          to_cupola(tensor.scalar_type()),
          const_cast<int64_t*>(tensor.sizes().data()),
          const_cast<int64_t*>(tensor.strides().data()),
          0};
}

Settings settings_on(c10::Device device) {
  Settings settings;
  settings.set("device", device.str());
  return settings;
}

void require_registration() {
  if (const std::string mismatch = libtorch_mismatch(); !mismatch.empty()) throw Error(CUPOLA_UNAVAILABLE, mismatch);
  register_with_torch();
}

std::string message_of(const std::exception& error) {
  const auto* theirs = dynamic_cast<const c10::Error*>(&error);
  return theirs ? theirs->what_without_backtrace() : error.what();
}

ScriptEngine::ScriptEngine(Engine engine)
    : engine_(std::move(engine)),
      device_(device_of(engine_.device())),
      inputs_(engine_.inputs()),
      outputs_(engine_.outputs()) {}

std::vector<at::Tensor> ScriptEngine::run(std::vector<at::Tensor> inputs) const {
  std::vector<cupola_tensor> views;
  views.reserve(inputs.size());
  for (at::Tensor& input : inputs) {
    // As in libtorch, a scalar on the CPU may meet tensors on any device.
    if (input.defined() && input.dim() == 0 && input.is_cpu()) input = input.to(device_);
    if (input.defined()) input = input.resolve_neg();
    views.push_back(view_of(input));
  }
  // Seeding waits for the stream, which a caller's CUDA graph forbids, so on a GPU an engine keeps its own count.
  if (device_.is_cpu() && cupola_engine_is_random(engine_.handle()) != 0) {
    check(cupola_engine_seed(engine_.handle(), at::randint(int64_t{1} << 62, {}, at::kLong).item<int64_t>(), nullptr));
  }
  struct Results {
    const ScriptEngine& self;
    std::vector<at::Tensor> tensors;
    std::exception_ptr thrown;
  } results{*this, {}, {}};
  const cupola_output_fn allocate = [](void* user, size_t index, cupola_tensor* output) {
    auto& [self, tensors, thrown] = *static_cast<Results*>(user);
    try {
      const c10::IntArrayRef shape(output->shape, output->ndim);
      std::vector<int64_t> strides(shape.size());
      int64_t stride = 1;
      for (size_t place = shape.size(); place-- > 0;) {
        const int axis = self.outputs_[index].axis_order[place];
        strides[axis] = stride;
        stride *= std::max<int64_t>(shape[axis], 1);
      }
      tensors.push_back(at::empty_strided(shape, strides, at::device(self.device_).dtype(to_torch(output->dtype))));
      output->data = tensors.back().data_ptr();
      output->strides = const_cast<int64_t*>(tensors.back().strides().data());
      return 0;
    } catch (...) {
      thrown = std::current_exception();
      return 1;
    }
  };
  const cupola_status status = cupola_engine_run_allocating(engine_.handle(), views.data(), views.size(), allocate,
                                                            &results, current_stream(device_));
  if (results.thrown) std::rethrow_exception(results.thrown);
  check(status);
  // Autograd must know, or it would differentiate through values that have since been overwritten.
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs_[i].written != 0 && !inputs[i].is_inference()) inputs[i].unsafeGetTensorImpl()->bump_version();
  }
  return std::move(results.tensors);
}

std::vector<jit::Value*> insert_engine(jit::Module& module, jit::Graph& graph, Engine engine,
                                       const std::vector<jit::Value*>& inputs) {
  const size_t count = engine.outputs().size();
  const std::string name = "cupola_engine_" + std::to_string(module.type()->numAttributes());
  const c10::IValue object(c10::make_intrusive<ScriptEngine>(std::move(engine)));
  module.register_attribute(name, object.type(), object);
  jit::Value* list = graph.insertNode(graph.createList(c10::TensorType::get(), inputs))->output();
  jit::Value* results = graph.insert(c10::Symbol::fromQualString("cupola::execute_engine"),
                                     {list, graph.insertGetAttr(graph.inputs()[0], name)});
  if (count == 0) return {};
  return graph.insertNode(graph.createListUnpack(results, count))->outputs().vec();
}

}  // namespace bridge

void register_with_torch() {
  // It is never destroyed, since a module may outlive this file's statics.
  [[maybe_unused]] static const torch::Library* const library = bridge::make_library();
}

}  // namespace cupola
