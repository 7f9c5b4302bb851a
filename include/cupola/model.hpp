// New weights, more sequences, and several methods, for C++17 and later. cupola/model.h describes each function.
#pragma once

#include <cupola/model.h>

#include <cupola/cupola.hpp>
#include <map>
#include <string>
#include <vector>

namespace cupola {
inline namespace v1 {

using Weights = std::map<std::string, cupola_tensor>;

namespace detail {

inline std::vector<cupola_named_tensor> named(const Weights& weights) {
  std::vector<cupola_named_tensor> tensors;
  tensors.reserve(weights.size());
  for (const auto& [name, tensor] : weights) tensors.push_back({name.c_str(), tensor});
  return tensors;
}

// Calls a function whose last argument receives an engine.
template <class Function, class... Arguments>
Engine engine_from(Function function, Arguments... arguments) {
  cupola_engine* made = nullptr;
  check(function(arguments..., &made));
  return Engine(made);
}

}  // namespace detail

// Their types and shapes, with no data.
inline Weights weights(const Engine& engine) {
  Weights all;
  for (size_t i = 0; i < cupola_engine_weight_count(engine.handle()); ++i) {
    cupola_named_tensor weight{};
    check(cupola_engine_weight(engine.handle(), i, &weight));
    all[weight.name] = weight.tensor;
  }
  return all;
}

inline void refit(const Engine& engine, const Weights& weights) {
  const std::vector<cupola_named_tensor> tensors = detail::named(weights);
  check(cupola_engine_refit(engine.handle(), tensors.data(), tensors.size()));
}

inline void refit(const Engine& engine, const Program& program) {
  check(cupola_engine_refit_from(engine.handle(), program.handle()));
}

inline Engine refit_copy(const Engine& engine, const Weights& weights) {
  const std::vector<cupola_named_tensor> tensors = detail::named(weights);
  return detail::engine_from(cupola_engine_refit_copy, engine.handle(), tensors.data(), tensors.size());
}

inline Engine new_sequence(const Engine& engine) {
  return detail::engine_from(cupola_engine_new_sequence, engine.handle());
}

struct Method {
  std::string name;
  const Program& program;
};

// Each method keeps the sizes that it was exported with.
inline Engine compile_methods(const std::vector<Method>& methods, const Settings& settings = {}) {
  cupola_compile_options options{};
  options.struct_size = sizeof(options);
  options.settings = settings.handle();
  std::vector<cupola_method> raw;
  raw.reserve(methods.size());
  for (const Method& each : methods) {
    raw.push_back({sizeof(cupola_method), each.name.c_str(), each.program.handle(), &options});
  }
  return detail::engine_from(cupola_compile_methods, raw.data(), raw.size());
}

inline std::vector<std::string> method_names(const Engine& engine) {
  std::vector<std::string> names;
  while (const char* name = cupola_engine_method_name(engine.handle(), names.size())) names.emplace_back(name);
  return names;
}

inline Engine method(const Engine& engine, const std::string& name) {
  return detail::engine_from(cupola_engine_method, engine.handle(), name.c_str());
}

}  // namespace v1
}  // namespace cupola
