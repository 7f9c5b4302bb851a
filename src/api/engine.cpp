// The C interface to engines.
#include "api/reports.hpp"
#include "api/support.hpp"
#include "runtime/tensorrt_engine.hpp"

using namespace cupola;       // NOLINT(google-build-using-namespace)
using namespace cupola::api;  // NOLINT(google-build-using-namespace)

namespace {

const cupola_engine& handle_of(const cupola_engine* handle) { return *required(handle, "engine"); }

std::shared_ptr<const Engine> to_run(const cupola_engine* handle) {
  const cupola_engine& checked = handle_of(handle);
  return checked.model->engine_to_run(checked.method);
}

void describe_port(const cupola_engine* handle, bool is_output, size_t index, cupola_port* result) {
  const Signature& signature = handle_of(handle).signature();
  const auto ports = is_output ? signature.outputs() : signature.inputs();
  if (index >= ports.size()) {
    fail(ErrorKind::InvalidArgument, "there is no {} {}: the engine has {}", is_output ? "output" : "input", index,
         ports.size());
  }
  const Port& port = ports[index];
  *result = {sized(result, "port").struct_size,
             port.name.c_str(),
             port.external,
             static_cast<int32_t>(port.shape.size()),
             port.fixed.data(),
             handle->symbolic[(is_output ? signature.inputs().size() : 0) + index].data(),
             port.min.data(),
             port.opt.data(),
             port.max.data(),
             port.order.data(),
             port.written ? 1 : 0};
}

}  // namespace

cupola_engine::cupola_engine(Blueprint blueprint, const Settings& settings, const Progress& progress)
    : cupola_engine(std::make_shared<Model>(std::move(blueprint), settings, progress), 0, nullptr) {}

cupola_engine::cupola_engine(std::shared_ptr<Model> its_model, size_t its_method, std::shared_ptr<State> its_state)
    : model(std::move(its_model)),
      method(its_method),
      state(its_state ? std::move(its_state) : model->make_state()),
      backend_name(backend_name_of(*engine())) {
  for (const auto ports : {signature().inputs(), signature().outputs()}) {
    for (const Port& port : ports) {
      std::vector<const char*>& sizes = symbolic.emplace_back();
      for (const std::string& size : port.symbolic) sizes.push_back(size.c_str());
    }
  }
}

void cupola_engine_destroy(cupola_engine* engine) { delete engine; }

cupola_status cupola_engine_save(const cupola_engine* engine, const char* path) {
  return guarded(
      [&] { save_engine_file(handle_of(engine).model->blueprint(), path_from_utf8(required(path, "path"))); });
}

cupola_status cupola_engine_serialize(const cupola_engine* engine, cupola_write_fn write, void* user) {
  return guarded([&] {
    write_engine_file(handle_of(engine).model->blueprint(),
                      [&](std::string_view bytes) { deliver(bytes, write, user); });
  });
}

cupola_status cupola_engine_load(const char* path, const cupola_settings* settings, cupola_engine** engine) {
  return guarded([&] {
    *required(engine, "engine") = nullptr;
    const MappedFile file = map_file(path_from_utf8(required(path, "path")));
    const Settings& given = settings_or_defaults(settings);
    *engine = new cupola_engine(read_engine_or_plan(file, fmt::format("'{}'", path), given), given, {});
  });
}

cupola_status cupola_engine_deserialize(const void* bytes, size_t size, const cupola_settings* settings,
                                        cupola_engine** engine) {
  return guarded([&] {
    *required(engine, "engine") = nullptr;
    const MappedFile copy{Tensor::allocate(DType::U8, {static_cast<int64_t>(size)}).data, size};
    std::ranges::copy(required(static_cast<const std::byte*>(bytes), size, "bytes"), copy.data.get());
    const Settings& given = settings_or_defaults(settings);
    *engine = new cupola_engine(read_engine_or_plan(copy, "the serialised engine", given), given, {});
  });
}

cupola_device cupola_engine_device(const cupola_engine* engine) {
  return engine != nullptr ? engine->model->device() : cupola_device{};
}

const char* cupola_engine_backend(const cupola_engine* engine) {
  return engine != nullptr ? engine->backend_name.c_str() : "";
}

const char* cupola_engine_metadata(const cupola_engine* engine, size_t* size) {
  if (size != nullptr) *size = engine != nullptr ? engine->model->method(engine->method).metadata.size() : 0;
  return engine != nullptr ? engine->model->method(engine->method).metadata.c_str() : "";
}

size_t cupola_engine_input_count(const cupola_engine* engine) {
  return engine != nullptr ? engine->signature().inputs().size() : 0;
}

size_t cupola_engine_output_count(const cupola_engine* engine) {
  return engine != nullptr ? engine->signature().outputs().size() : 0;
}

cupola_status cupola_engine_input(const cupola_engine* engine, size_t index, cupola_port* port) {
  return guarded([&] { describe_port(engine, /*is_output=*/false, index, port); });
}

cupola_status cupola_engine_output(const cupola_engine* engine, size_t index, cupola_port* port) {
  return guarded([&] { describe_port(engine, /*is_output=*/true, index, port); });
}

cupola_status cupola_engine_inspect(const cupola_engine* engine, cupola_write_fn write, void* user) {
  return guarded([&] {
    const std::string report = engine_report(*handle_of(engine).engine());
    deliver(report, write, user);
  });
}

cupola_status cupola_engine_output_shapes(const cupola_engine* engine, const cupola_tensor* inputs, size_t input_count,
                                          cupola_tensor* outputs, size_t output_count) {
  return guarded([&] {
    const Signature& signature = handle_of(engine).signature();
    const Sizes sizes = signature.check_inputs(required(inputs, input_count, "inputs"));
    signature.describe_outputs(required(outputs, output_count, "outputs"), sizes);
  });
}

cupola_status cupola_engine_run(const cupola_engine* engine, const cupola_tensor* inputs, size_t input_count,
                                const cupola_tensor* outputs, size_t output_count, void* stream) {
  return guarded([&] {
    to_run(engine)->runner().run(required(inputs, input_count, "inputs"), required(outputs, output_count, "outputs"),
                                 stream, engine->state.get());
  });
}

cupola_status cupola_engine_run_allocating(const cupola_engine* engine, const cupola_tensor* inputs, size_t input_count,
                                           cupola_output_fn allocate, void* user, void* stream) {
  return guarded([&] {
    const Signature& signature = handle_of(engine).signature();
    required(allocate, "allocate");
    std::vector<std::vector<int64_t>> shapes;
    std::vector<cupola_tensor> outputs;
    shapes.reserve(signature.outputs().size());
    for (const Port& port : signature.outputs())
      outputs.push_back({.shape = shapes.emplace_back(port.shape.size()).data()});
    const auto source = [&](Sizes sizes) {
      signature.describe_outputs(outputs, sizes, /*counted=*/true);
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (allocate(user, i, &outputs[i]) != 0) throw Cancelled();
      }
      return std::span<const cupola_tensor>(outputs);
    };
    to_run(engine)->runner().run_allocating(required(inputs, input_count, "inputs"), source, stream,
                                            engine->state.get());
  });
}

cupola_status cupola_engine_synchronize(const cupola_engine* engine, void* stream) {
  return guarded([&] {
    handle_of(engine).model->backend().synchronize(stream);
    to_run(engine)->runner().raise_pending_index_error();
  });
}

cupola_status cupola_engine_reset_state(const cupola_engine* engine) {
  return guarded([&] { handle_of(engine).engine()->runner().reset_state(engine->state.get()); });
}
