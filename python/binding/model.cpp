// An engine's weights, sequences and methods.
#include <cupola/model.h>
#include <cupola/snapshot.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <vector>

#include "engine.hpp"

namespace cupola::python {
namespace {

// `make(&handle)` is a call of the C interface.
template <class Make>
Engine* new_engine(const Make& make) {
  cupola_engine* handle = nullptr;
  check_unlocked([&] { return make(&handle); });
  return new Engine(handle);
}

nb::dict weight_types(const Engine& engine) {
  const Torch torch;
  nb::dict types;
  for (size_t i = 0; i < cupola_engine_weight_count(engine.handle()); ++i) {
    cupola_named_tensor weight{};
    check(cupola_engine_weight(engine.handle(), i, &weight));
    types[weight.name] = weight.tensor.ndim < 0 ? nb::none() : torch.dtype(weight.tensor.dtype);
  }
  return types;
}

std::vector<std::string> method_names(const Engine& engine) {
  std::vector<std::string> names;
  while (const char* name = cupola_engine_method_name(engine.handle(), names.size())) names.emplace_back(name);
  return names;
}

}  // namespace

std::vector<cupola_named_tensor> named_views(const nb::dict& tensors) {
  const Torch torch;
  std::vector<cupola_named_tensor> named;
  for (const auto& [key, tensor] : tensors) {
    const char* name = nb::cast<const char*>(key);
    named.push_back({name, torch.view(tensor, name)});
  }
  return named;
}

void bind_model(nb::class_<Engine>& engine) {
  engine.def_prop_ro("weights", weight_types)
      .def_prop_ro("methods", method_names)
      .def_prop_ro("method_name",
                   [](const Engine& self) {
                     return cupola_engine_method_name(self.handle(), cupola_engine_method_index(self.handle()));
                   })
      .def("get_state",
           [](const Engine& self) {
             const std::string bytes =
                 collect([&](auto write, void* user) { return cupola_engine_get_state(self.handle(), write, user); });
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("set_state",
           [](const Engine& self, const nb::bytes& bytes) {
             const std::string_view data(bytes.c_str(), bytes.size());
             check_unlocked([&] { return cupola_engine_set_state(self.handle(), data.data(), data.size()); });
           })
      .def("refit",
           [](const Engine& self, const nb::dict& tensors) {
             const std::vector<cupola_named_tensor> named = named_views(tensors);
             check_unlocked([&] { return cupola_engine_refit(self.handle(), named.data(), named.size()); });
           })
      .def("refit_copy",
           [](const Engine& self, const nb::dict& tensors) {
             const std::vector<cupola_named_tensor> named = named_views(tensors);
             return new_engine([&](cupola_engine** copy) {
               return cupola_engine_refit_copy(self.handle(), named.data(), named.size(), copy);
             });
           })
      .def("new_sequence",
           [](const Engine& self) {
             return new_engine([&](cupola_engine** made) { return cupola_engine_new_sequence(self.handle(), made); });
           })
      .def("method", [](const Engine& self, const char* name) {
        return new_engine([&](cupola_engine** made) { return cupola_engine_method(self.handle(), name, made); });
      });
}

}  // namespace cupola::python
