// The C interface to weights, sequences and methods.
#include "cupola/model.h"

#include "api/support.hpp"
#include "api/tensor_import.hpp"

using namespace cupola;       // NOLINT(google-build-using-namespace)
using namespace cupola::api;  // NOLINT(google-build-using-namespace)

namespace {

Model& model_of(const cupola_engine* engine) { return *required(engine, "engine")->model; }

NamedTensors imported(const cupola_named_tensor* tensors, size_t count) {
  return import_tensors(required(tensors, count, "tensors")).tensors;
}

}  // namespace

size_t cupola_engine_weight_count(const cupola_engine* engine) {
  return engine != nullptr ? engine->model->weights().size() : 0;
}

cupola_status cupola_engine_weight(const cupola_engine* engine, size_t index, cupola_named_tensor* weight) {
  return guarded([&] {
    const auto& weights = model_of(engine).weights();
    if (index >= weights.size()) {
      fail(ErrorKind::InvalidArgument, "there is no weight {}: the engine has {}", index, weights.size());
    }
    const auto& [name, tensor] = weights[index];
    *required(weight, "weight") = {name.c_str(), {.device = kHost, .ndim = -1}};
    if (!tensor) return;
    weight->tensor.ndim = static_cast<int32_t>(tensor->shape.size());
    weight->tensor.dtype = external_dtype(tensor->dtype);
    weight->tensor.shape = const_cast<int64_t*>(tensor->shape.data());
  });
}

cupola_status cupola_engine_refit(const cupola_engine* engine, const cupola_named_tensor* tensors,
                                  size_t tensor_count) {
  return guarded([&] { model_of(engine).refit(imported(tensors, tensor_count), engine->state.get()); });
}

cupola_status cupola_engine_refit_from(const cupola_engine* engine, const cupola_program* program) {
  return guarded([&] {
    const NamedTensors tensors = tensors_of(required(program, "program")->program);
    for (const auto& [name, tensor] : tensors) require_unchanged(tensor.data);
    for (const auto& [name, held] : model_of(engine).weights()) {
      if (held && !tensors.contains(name)) fail(ErrorKind::InvalidArgument, "the program lacks the weight '{}'", name);
    }
    // The program's tensors may be borrowed, or in a file, and the engine must not need it afterwards.
    NamedTensors copies;
    for (const auto& [name, tensor] : tensors) copies[name] = copy_of(tensor);
    model_of(engine).refit(copies, engine->state.get());
  });
}

cupola_status cupola_engine_refit_copy(const cupola_engine* engine, const cupola_named_tensor* tensors,
                                       size_t tensor_count, cupola_engine** copy) {
  return guarded([&] {
    *required(copy, "copy") = nullptr;
    auto model = std::make_shared<Model>(model_of(engine), imported(tensors, tensor_count));
    *copy = new cupola_engine(std::move(model), engine->method, nullptr);
  });
}

cupola_status cupola_engine_new_sequence(const cupola_engine* engine, cupola_engine** sequence) {
  return guarded([&] {
    *required(sequence, "sequence") = nullptr;
    required(engine, "engine");
    *sequence = new cupola_engine(engine->model, engine->method, nullptr);
  });
}

size_t cupola_engine_method_count(const cupola_engine* engine) {
  return engine != nullptr ? engine->model->method_count() : 0;
}

const char* cupola_engine_method_name(const cupola_engine* engine, size_t index) {
  return index < cupola_engine_method_count(engine) ? engine->model->method(index).name.c_str() : nullptr;
}

cupola_status cupola_engine_method(const cupola_engine* engine, const char* name, cupola_engine** method) {
  return guarded([&] {
    *required(method, "method") = nullptr;
    const Model& model = model_of(engine);
    std::string names;
    for (size_t i = 0; i < model.method_count(); ++i) {
      if (model.method(i).name == required(name, "name")) {
        *method = new cupola_engine(engine->model, i, engine->state);
        return;
      }
      names += (i == 0 ? "" : ", ") + model.method(i).name;
    }
    fail(ErrorKind::InvalidArgument, "the engine has no method '{}'; it has {}", name, names);
  });
}
