// report.h for C++.
#pragma once

#include <cupola/report.h>

#include <cupola/cupola.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace cupola {
inline namespace v1 {

inline std::string profile(const Engine& engine, const std::vector<cupola_tensor>& inputs = {},
                           void* stream = nullptr) {
  return detail::collect(cupola_engine_profile, engine.handle(), inputs.data(), inputs.size(), stream);
}

inline std::string inspect_engines(const Program& program, const CompileOptions& options = {}) {
  std::string text;
  program.call(options, [&](const cupola_program* handle, const cupola_compile_options* raw) {
    return cupola_program_inspect_engines(handle, raw, detail::append, &text);
  });
  return text;
}

inline std::string render(std::string_view json, const std::string& format) {
  return detail::collect(cupola_render, json.data(), json.size(), format.c_str());
}

}  // namespace v1
}  // namespace cupola
