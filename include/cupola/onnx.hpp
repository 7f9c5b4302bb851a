// onnx.h for C++.
#pragma once

#include <cupola/onnx.h>

#include <cupola/cupola.hpp>
#include <string>
#include <vector>

namespace cupola {
inline namespace v1 {

struct OnnxOptions {
  std::vector<std::string> input_names, output_names;
  bool external_data = false;
};

namespace detail {

// Calls `function` with the options as C sees them.
template <class Function>
cupola_status with_raw(const OnnxOptions& options, const Function& function) {
  const auto pointers = [](const std::vector<std::string>& names) {
    std::vector<const char*> list;
    list.reserve(names.size());
    for (const std::string& name : names) list.push_back(name.c_str());
    return list;
  };
  const std::vector<const char*> inputs = pointers(options.input_names), outputs = pointers(options.output_names);
  const cupola_onnx_options raw = {sizeof(raw),    inputs.data(),  inputs.size(),
                                   outputs.data(), outputs.size(), options.external_data ? 1 : 0};
  return function(&raw);
}

}  // namespace detail

inline void export_onnx(const Program& program, const std::string& path, const CompileOptions& options = {},
                        const OnnxOptions& onnx_options = {}) {
  program.call(options, [&](const cupola_program* handle, const cupola_compile_options* compiling) {
    return detail::with_raw(onnx_options, [&](const cupola_onnx_options* raw) {
      return cupola_program_export_onnx(handle, compiling, path.c_str(), raw);
    });
  });
}

inline void export_onnx(const Engine& engine, const std::string& path, const OnnxOptions& onnx_options = {}) {
  check(detail::with_raw(onnx_options, [&](const cupola_onnx_options* raw) {
    return cupola_engine_export_onnx(engine.handle(), path.c_str(), raw);
  }));
}

inline std::string serialize_native(const Engine& engine) {
  return detail::collect(cupola_engine_serialize_native, engine.handle());
}

}  // namespace v1
}  // namespace cupola
