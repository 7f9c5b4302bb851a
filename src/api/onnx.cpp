// The C interface to the ONNX export, and to TensorRT's plans.
#include "cupola/onnx.h"

#include "api/blueprint.hpp"
#include "onnx/export.hpp"
#include "plan/evaluate.hpp"
#include "runtime/tensorrt_engine.hpp"

using namespace cupola;       // NOLINT(google-build-using-namespace)
using namespace cupola::api;  // NOLINT(google-build-using-namespace)

namespace {

std::vector<std::string> names_in(const char* const* names, size_t count, std::string_view field) {
  std::vector<std::string> list;
  for (const char* name : required(names, count, field)) list.emplace_back(required(name, field));
  return list;
}

void write_onnx(const Graph& graph, const char* path, const cupola_onnx_options* given) {
  const cupola_onnx_options options = given != nullptr ? sized(given, "onnx_options") : cupola_onnx_options{};
  const onnx::Names names = {names_in(options.input_names, options.input_name_count, "input_names"),
                             names_in(options.output_names, options.output_name_count, "output_names")};
  require_weights_unchanged(graph);
  onnx::save(onnx::export_graph(onnx::without_idle_random_state(graph), make_evaluator(backend_for(kHost)), names),
             path_from_utf8(required(path, "path")), options.external_data != 0 ? 0 : onnx::kMostInlineBytes);
}

}  // namespace

cupola_status cupola_program_export_onnx(const cupola_program* program, const cupola_compile_options* options,
                                         const char* path, const cupola_onnx_options* onnx_options) {
  return guarded([&] {
    onnx::require_protobuf();
    write_onnx(blueprint_of(program, options).graph, path, onnx_options);
  });
}

cupola_status cupola_engine_export_onnx(const cupola_engine* engine, const char* path,
                                        const cupola_onnx_options* onnx_options) {
  return guarded([&] {
    const Graph graph = required(engine, "engine")->engine()->blueprint().graph;
    write_onnx(graph, path, onnx_options);
  });
}

cupola_status cupola_engine_serialize_native(const cupola_engine* engine, cupola_write_fn write, void* user) {
  if (std::string_view(cupola_engine_backend(engine)) != kTensorRt) return cupola_engine_serialize(engine, write, user);
  return guarded([&] {
    if (engine->model->method_count() > 1) {
      fail(ErrorKind::Unsupported, "a TensorRT plan holds one method, and this model has {}",
           engine->model->method_count());
    }
    const std::string plan = *tensorrt_plan_of(*engine->engine());
    deliver(plan, write, user);
  });
}
