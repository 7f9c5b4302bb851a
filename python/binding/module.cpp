// cupola._native: the C interface, for the package's own use. _native.pyi lists what it offers.
#include <cupola/digest.h>
#include <cupola/model.h>
#include <cupola/partition.h>
#include <cupola/precision.h>
#include <cupola/process.h>
#include <cupola/ranges.h>
#include <cupola/report.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cupola/onnx.hpp>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "engine.hpp"
#include "extend.hpp"

namespace cupola::python {
namespace {

class Settings {
 public:
  Settings() {
    cupola_settings* settings = nullptr;
    check(cupola_settings_create(&settings));
    settings_.reset(settings);
  }
  cupola_settings* handle() const { return settings_.get(); }

 private:
  std::unique_ptr<cupola_settings, Destroy<cupola_settings_destroy>> settings_;
};

using Shape = std::vector<int64_t>;
using Names = std::vector<std::string>;
// The smallest, optimal and largest shapes, and whether calls will pass it channels-last.
using InputSpec = std::tuple<Shape, Shape, Shape, bool>;

// A program with the sizes and settings to build it for.
class Program {
 public:
  // No shapes leaves an input as it was exported.
  Program(const nb::bytes& json, const nb::dict& tensors, std::vector<InputSpec> inputs, const Settings& settings,
          const Program* sibling)
      : inputs_(std::move(inputs)), settings_(settings.handle()) {
    const std::vector<cupola_named_tensor> named = named_views(tensors);
    const cupola_export source{.struct_size = sizeof(cupola_export),
                               .json = json.c_str(),
                               .json_size = json.size(),
                               .tensors = named.data(),
                               .tensor_count = named.size()};
    cupola_program* program = nullptr;
    check_unlocked([&] {
      return cupola_program_create_beside(&source, sibling != nullptr ? sibling->program_.get() : nullptr, &program);
    });
    program_.reset(program);

    for (const auto& [min, opt, max, channels_last] : inputs_) {
      if (min.size() != opt.size() || max.size() != opt.size()) raise(CUPOLA_INVALID_ARGUMENT, "ranks differ");
      specs_.push_back({.struct_size = sizeof(cupola_input_spec),
                        .ndim = opt.empty() ? -1 : static_cast<int32_t>(opt.size()),
                        .min_shape = min.data(),
                        .opt_shape = opt.data(),
                        .max_shape = max.data(),
                        .channels_last = channels_last ? 1 : 0});
    }
  }

  // `progress(phase, done, total)` returns whether to go on.
  cupola_compile_options options(const nb::bytes& metadata, const nb::callable& progress) const {
    cupola_compile_options options = this->options();
    options.metadata = metadata.c_str();
    options.metadata_size = metadata.size();
    options.user = progress.ptr();
    options.progress = [](void* user, const char* phase, int32_t done, int32_t total) {
      const nb::gil_scoped_acquire locked;
      try {
        return nb::handle(static_cast<PyObject*>(user))(phase, done, total).is(Py_True) ? 0 : 1;
      } catch (nb::python_error& error) {
        error.discard_as_unraisable("Cupola's progress report");
        return 1;
      }
    };
    return options;
  }

  // Each method is a name, a program and its metadata.
  static Engine* compile_methods(const std::vector<std::tuple<std::string, const Program*, nb::bytes>>& given,
                                 const nb::callable& progress) {
    std::vector<cupola_compile_options> options;
    std::vector<cupola_method> methods;
    options.reserve(given.size());
    for (const auto& [name, program, metadata] : given) {
      options.push_back(program->options(metadata, progress));
      methods.push_back({sizeof(cupola_method), name.c_str(), program->program_.get(), &options.back()});
    }
    cupola_engine* engine = nullptr;
    check_unlocked([&] { return cupola_compile_methods(methods.data(), methods.size(), &engine); });
    return new Engine(engine);
  }

  // `step` is one of the partition's, or -1 for the whole.
  Engine* compile(const nb::bytes& metadata, const nb::callable& progress, int step) const {
    const cupola_compile_options options = this->options(metadata, progress);
    cupola_engine* engine = nullptr;
    check_unlocked([&] {
      return step < 0 ? cupola_compile(program_.get(), &options, &engine)
                      : cupola_partition_compile(partition_.get(), step, &options, &engine);
    });
    return new Engine(engine);
  }

  void add_profile(const std::vector<Shape>& shapes) {
    std::vector<cupola_input_spec> specs;
    specs.reserve(shapes.size());
    for (const Shape& shape : shapes) {
      specs.push_back({sizeof(cupola_input_spec), nullptr, static_cast<int32_t>(shape.size()), nullptr, shape.data()});
    }
    check(cupola_program_add_profile(program_.get(), specs.data(), specs.size()));
  }

  std::string find_gap() const {
    return collect([&](auto write, void* user) {
      return cupola_program_find_gap(program_.get(), specs_.data(), specs_.size(), write, user);
    });
  }

  void add_export(const Program& other) {
    check_unlocked([&] { return cupola_program_add_export(program_.get(), other.program_.get()); });
  }

  std::string partition(bool is_fragment) {
    const cupola_compile_options options = this->options();
    cupola_partition* partition = nullptr;
    check_unlocked([&] { return cupola_partition_create(program_.get(), &options, is_fragment ? 1 : 0, &partition); });
    partition_.reset(partition);
    return collect([&](auto write, void* user) { return cupola_partition_describe(partition, write, user); });
  }

  std::string inspect() const {
    const cupola_compile_options options = this->options();
    return collect(
        [&](auto write, void* user) { return cupola_program_inspect(program_.get(), &options, write, user); });
  }

  void export_onnx(const char* path, Names inputs, Names outputs, bool external_data) const {
    const cupola_compile_options options = this->options();
    const auto call = [&](auto* onnx) { return cupola_program_export_onnx(program_.get(), &options, path, onnx); };
    check_unlocked([&] { return detail::with_raw({std::move(inputs), std::move(outputs), external_data}, call); });
  }

  size_t compile_cuda_kernels(const char* architecture) const {
    const cupola_compile_options options = this->options();
    size_t count = 0;
    check_unlocked([&] { return cupola_program_compile_cuda_kernels(program_.get(), &options, architecture, &count); });
    return count;
  }

  cupola_program* handle() const { return program_.get(); }

 private:
  cupola_compile_options options() const {
    return {.struct_size = sizeof(cupola_compile_options),
            .settings = settings_,
            .inputs = specs_.data(),
            .input_count = specs_.size()};
  }

  std::unique_ptr<cupola_program, Destroy<cupola_program_destroy>> program_;
  std::unique_ptr<cupola_partition, Destroy<cupola_partition_destroy>> partition_;
  std::vector<InputSpec> inputs_;
  std::vector<cupola_input_spec> specs_;  // point into inputs_
  const cupola_settings* settings_;
};

std::string digest(const nb::list& tensors, nb::handle meanwhile) {
  const Torch torch;
  std::vector<cupola_tensor> views;
  views.reserve(tensors.size());
  for (const nb::handle tensor : tensors) views.push_back(torch.view(tensor, "weight"));
  void* const stream = views.empty() ? nullptr : torch.current_stream(views[0].device);
  struct Pending {
    nb::handle function;
    std::exception_ptr thrown;
  } pending{meanwhile, {}};
  const auto call = +[](void* user) {
    auto& [function, thrown] = *static_cast<Pending*>(user);
    const nb::gil_scoped_acquire locked;
    try {
      function();
    } catch (...) {
      thrown = std::current_exception();
    }
  };
  std::string text = collect([&](auto write, void* user) {
    return cupola_digest(views.data(), views.size(), stream, meanwhile.is_none() ? nullptr : call, &pending, write,
                         user);
  });
  if (pending.thrown) std::rethrow_exception(pending.thrown);
  return text;
}

void bind_settings(nb::module_& module) {
  nb::class_<Settings>(module, "Settings")
      .def(nb::init<>())
      .def_prop_ro("address", [](const Settings& self) { return reinterpret_cast<uintptr_t>(self.handle()); })
      .def("set", [](Settings& self, const char* name,
                     const char* json) { check(cupola_settings_set(self.handle(), name, json)); })
      .def("add_batch",
           [](Settings& self, const nb::list& tensors, bool is_calibration) {
             const Torch torch;
             std::vector<cupola_tensor> views;
             for (const nb::handle tensor : tensors) views.push_back(torch.view(tensor, "batch"));
             check(cupola_settings_add_batch(self.handle(),
                                             is_calibration ? CUPOLA_BATCH_CALIBRATION : CUPOLA_BATCH_EXAMPLE,
                                             views.data(), views.size()));
           })
      .def("clear_batches", [](Settings& self) { check(cupola_settings_clear_batches(self.handle())); })
      .def("get", [](const Settings& self, const char* name) {
        return collect([&](auto write, void* user) { return cupola_settings_get(self.handle(), name, write, user); });
      });
}

void bind_engine(nb::module_& module) {
  nb::class_<Engine> engines(module, "Engine");
  bind_model(engines);
  engines.def("run", &Engine::run)
      .def("check_shapes", &Engine::check_shapes)
      .def("profile", &Engine::profile)
      .def("synchronize", &Engine::synchronize)
      .def("seed", &Engine::seed)
      .def_prop_ro("is_random", [](const Engine& self) { return cupola_engine_is_random(self.handle()) != 0; })
      .def_prop_ro("device", &Engine::device)
      .def_prop_ro("inputs", &Engine::inputs)
      .def_prop_ro("outputs", &Engine::outputs)
      .def_prop_ro("backend", [](const Engine& self) { return cupola_engine_backend(self.handle()); })
      .def_prop_ro("metadata",
                   [](const Engine& self) {
                     size_t size = 0;
                     const char* bytes = cupola_engine_metadata(self.handle(), &size);
                     return nb::bytes(bytes, size);
                   })
      .def("reset_state",
           [](const Engine& self) { check_unlocked([&] { return cupola_engine_reset_state(self.handle()); }); })
      .def("inspect",
           [](const Engine& self) {
             return collect([&](auto write, void* user) { return cupola_engine_inspect(self.handle(), write, user); });
           })
      .def("save", [](const Engine& self,
                      const char* path) { check_unlocked([&] { return cupola_engine_save(self.handle(), path); }); })
      .def("export_onnx",
           [](const Engine& self, const char* path, Names inputs, Names outputs, bool external_data) {
             const auto call = [&](auto* onnx) { return cupola_engine_export_onnx(self.handle(), path, onnx); };
             check_unlocked([&] {
               return detail::with_raw({std::move(inputs), std::move(outputs), external_data}, call);
             });
           })
      .def("serialize_native",
           [](const Engine& self) {
             const std::string bytes = collect(
                 [&](auto write, void* user) { return cupola_engine_serialize_native(self.handle(), write, user); });
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("serialize", [](const Engine& self) {
        const std::string bytes =
            collect([&](auto write, void* user) { return cupola_engine_serialize(self.handle(), write, user); });
        return nb::bytes(bytes.data(), bytes.size());
      });

  module.def("load", [](const char* path, const Settings& settings) {
    cupola_engine* engine = nullptr;
    check_unlocked([&] { return cupola_engine_load(path, settings.handle(), &engine); });
    return new Engine(engine);
  });
  module.def("deserialize", [](const nb::bytes& bytes, const Settings& settings) {
    const std::string_view data(bytes.c_str(), bytes.size());
    cupola_engine* engine = nullptr;
    check_unlocked([&] { return cupola_engine_deserialize(data.data(), data.size(), settings.handle(), &engine); });
    return new Engine(engine);
  });
}

}  // namespace

void bind(nb::module_& module) {
  bind_settings(module);
  bind_engine(module);
  bind_extensions(module);
  nb::class_<Program>(module, "Program")
      .def(nb::init<const nb::bytes&, const nb::dict&, std::vector<InputSpec>, const Settings&, const Program*>(),
           nb::arg("json"), nb::arg("tensors"), nb::arg("inputs"), nb::arg("settings"),
           nb::arg("sibling").none() = nb::none(), nb::keep_alive<1, 5>())
      .def("compile", &Program::compile, nb::arg("metadata"), nb::arg("progress"), nb::arg("step") = -1)
      .def_prop_ro("handle", [](const Program& self) { return nb::capsule(self.handle()); })
      .def("add_profile", &Program::add_profile)
      .def("find_gap", &Program::find_gap)
      .def("add_export", &Program::add_export)
      .def("partition", &Program::partition)
      .def("export_onnx", &Program::export_onnx)
      .def("inspect", &Program::inspect)
      .def("compile_cuda_kernels", &Program::compile_cuda_kernels);

  module.def("compile_methods", &Program::compile_methods);
  module.def("render", [](const std::string& json, const char* format) {
    return collect(
        [&](auto write, void* user) { return cupola_render(json.data(), json.size(), format, write, user); });
  });
  module.def("digest", digest, nb::arg("tensors"), nb::arg("meanwhile").none() = nb::none());
  module.def("version", cupola_version);
  module.def("library_path", [] { return collect(cupola_library_path); });
  module.def("cache_directory", [] { return collect(cupola_cache_directory); });
  module.def("get_cuda_graphs", [] { return cupola_get_cuda_graphs() != 0; });
  module.def("set_cuda_graphs", [](bool enabled) { cupola_set_cuda_graphs(enabled ? 1 : 0); });
  module.def("get_log_level", [] { return static_cast<int>(cupola_get_log_level()); });
  module.def("set_log_level", [](int level) { cupola_set_log_level(static_cast<cupola_log_level>(level)); });
  module.def("log", [](int level, const char* message) { cupola_log(static_cast<cupola_log_level>(level), message); });
}

}  // namespace cupola::python

NB_MODULE(_native, module) {
  // Engines held by a model that outlives the interpreter are no leak of ours.
  nanobind::set_leak_warnings(false);
  cupola::python::bind(module);
}
