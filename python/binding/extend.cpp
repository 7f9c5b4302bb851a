#include "extend.hpp"

#include <cupola/extend.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "status.hpp"

namespace cupola::python {
namespace {

// A tensor or a dynamic number, while converting.
struct Symbolic {
  cupola_value raw;
  nb::object dtype, shape;
};

// The layout of DLPack's DLManagedTensor.
struct ManagedTensor {
  cupola_tensor tensor;
  void* owner;
  void (*deleter)(ManagedTensor*);
  std::vector<int64_t> shape, strides;
};

std::span<const cupola_value> items_of(const cupola_value& value) { return {value.items, value.count}; }

// What a Python callback gets. It is of no use once that has returned.
class Call {
 public:
  enum class Stage : uint8_t { Converting, Sizing, Running };

  Call(cupola_call* raw, Stage stage) : raw_(raw), stage_(stage), torch_(nb::module_::import_("torch")) {}

  cupola_call& raw() const {
    if (raw_ == nullptr) raise(CUPOLA_INVALID_ARGUMENT, "this call has ended");
    return *raw_;
  }
  void end() { raw_ = nullptr; }

  nb::list arguments() const { return to_python({raw().arguments, raw().argument_count}); }
  nb::list results() const { return to_python({raw().results, raw().result_count}); }
  nb::object workspace() const {
    return tensor(raw().workspace, {CUPOLA_TYPE_UINT, 8, 1}, {static_cast<int64_t>(raw().workspace_size)});
  }
  nb::object device() const {
    const nb::object make = torch_.attr("device");
    return raw().device.type == CUPOLA_DEVICE_CUDA ? make("cuda", raw().device.index) : make("cpu");
  }

  nb::object apply_operator(const char* name, const nb::list& arguments) {
    const cupola_value all = from_python(arguments);
    cupola_value result{};
    check(cupola_call_operator(&raw(), name, all.items, all.count, &result));
    return to_python(result);
  }
  nb::object apply_program(const nb::capsule& program, const nb::list& inputs) {
    const cupola_value all = from_python(inputs);
    cupola_value result{};
    check(
        cupola_call_program(&raw(), static_cast<const cupola_program*>(program.data()), all.items, all.count, &result));
    return to_python(result);
  }
  void give(nb::handle result) {
    const cupola_value value = from_python(result);
    check(cupola_call_return(&raw(), &value));
  }

 private:
  nb::object dtype(cupola_dtype type) const { return torch_.attr(cupola_dtype_name(type)); }

  // On the engine's own memory.
  nb::object tensor(void* data, cupola_dtype type, const std::vector<int64_t>& shape) const {
    std::vector<int64_t> strides(shape.size());
    int64_t count = 1;
    for (size_t axis = shape.size(); axis-- > 0; count *= shape[axis]) strides[axis] = count;
    if (stage_ == Stage::Sizing || count == 0) {
      const nb::object place = stage_ == Stage::Sizing ? nb::object(nb::str("meta")) : device();
      return torch_.attr("empty")(shape, nb::arg("dtype") = dtype(type), nb::arg("device") = place);
    }
    auto* managed = new ManagedTensor{{}, nullptr, [](ManagedTensor* self) { delete self; }, shape, strides};
    managed->tensor = {data, raw().device,          static_cast<int32_t>(shape.size()),
                       type, managed->shape.data(), managed->strides.data(),
                       0};
    // The consumer renames the capsule when it takes the tensor over.
    const nb::object capsule = nb::steal(PyCapsule_New(managed, "dltensor", [](PyObject* self) {
      if (PyCapsule_IsValid(self, "dltensor") != 0)
        delete static_cast<ManagedTensor*>(PyCapsule_GetPointer(self, "dltensor"));
    }));
    return torch_.attr("from_dlpack")(capsule);
  }

  nb::list to_python(std::span<const cupola_value> values) const {
    nb::list list;
    for (const cupola_value& value : values) list.append(to_python(value));
    return list;
  }

  nb::object to_python(const cupola_value& value) const {
    switch (value.kind) {
      case CUPOLA_VALUE_DEFAULT: return nb::ellipsis();
      case CUPOLA_VALUE_NONE: return nb::none();
      case CUPOLA_VALUE_BOOL: return nb::bool_(value.integer != 0);
      case CUPOLA_VALUE_INT: return nb::int_(value.integer);
      case CUPOLA_VALUE_FLOAT: return nb::float_(value.real);
      case CUPOLA_VALUE_TEXT: return nb::str(value.text);
      case CUPOLA_VALUE_DTYPE: return dtype(value.dtype);
      case CUPOLA_VALUE_LIST: return to_python(items_of(value));
      case CUPOLA_VALUE_TENSOR: break;
      default: return nb::cast(Symbolic{value, nb::none(), nb::none()});
    }
    if (stage_ == Stage::Converting) return nb::cast(Symbolic{value, dtype(value.dtype), to_python(items_of(value))});
    std::vector<int64_t> shape;
    for (const cupola_value& size : items_of(value)) shape.push_back(size.integer);
    return tensor(value.data, value.dtype, shape);
  }

  cupola_value from_python(nb::handle object) {
    if (object.is_none()) return {CUPOLA_VALUE_NONE};
    if (nb::isinstance<Symbolic>(object)) {
      const cupola_value& value = nb::cast<const Symbolic&>(object).raw;
      return {.kind = value.kind, .handle = value.handle};
    }
    if (nb::isinstance<nb::int_>(object)) {
      const bool is_bool = nb::isinstance<nb::bool_>(object);
      return {.kind = is_bool ? CUPOLA_VALUE_BOOL : CUPOLA_VALUE_INT,
              .integer = is_bool ? int64_t{nb::cast<bool>(object)} : nb::cast<int64_t>(object)};
    }
    if (nb::isinstance<nb::float_>(object)) return {.kind = CUPOLA_VALUE_FLOAT, .real = nb::cast<double>(object)};
    if (!nb::isinstance<nb::list>(object) && !nb::isinstance<nb::tuple>(object)) {
      raise(CUPOLA_INVALID_ARGUMENT,
            std::string("expected tensors and numbers, got a ") + nb::inst_name(object).c_str());
    }
    std::vector<cupola_value>& items = lists_.emplace_back();
    for (const nb::handle item : object) items.push_back(from_python(item));
    return {.kind = CUPOLA_VALUE_LIST, .items = items.data(), .count = items.size()};
  }

  cupola_call* raw_;
  Stage stage_;
  nb::object torch_;
  std::deque<std::vector<cupola_value>> lists_;
};

// Each takes a Call, and returns None, or a status and a message.
struct Callbacks {
  nb::object convert, cpu, cuda, workspace;
};

template <nb::object Callbacks::*Member, Call::Stage kStage>
cupola_status call_python(void* user, cupola_call* raw) {
  const nb::gil_scoped_acquire locked;
  nb::object call;
  cupola_status status = CUPOLA_OK;
  try {
    call = nb::cast(Call(raw, kStage));
    const nb::object failure = (static_cast<Callbacks*>(user)->*Member)(call);
    if (!failure.is_none()) {
      status =
          cupola_call_fail(raw, static_cast<cupola_status>(nb::cast<int>(failure[0])), nb::str(failure[1]).c_str());
    }
  } catch (const nb::python_error& error) {
    // Python raises it again once the engine has returned.
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    status = cupola_call_fail(raw, CUPOLA_INVALID_ARGUMENT, nb::inst_name(error.value()).c_str());
  }
  if (call.is_valid()) nb::cast<Call&>(call).end();
  return status;
}

void register_extension(const char* name, const char* parameters, const nb::object& convert, const nb::object& cpu,
                        const nb::object& cuda, const nb::object& workspace, bool capturable, int32_t version) {
  using enum Call::Stage;
  const cupola_extension extension{
      .struct_size = sizeof(cupola_extension),
      .name = name,
      .parameters = parameters,
      .convert = call_python<&Callbacks::convert, Converting>,
      .cpu = cpu.is_none() ? nullptr : call_python<&Callbacks::cpu, Running>,
      .cuda = cuda.is_none() ? nullptr : call_python<&Callbacks::cuda, Running>,
      .workspace = workspace.is_none() ? nullptr : call_python<&Callbacks::workspace, Sizing>,
      .capturable = capturable ? 1 : 0,
      .version = version,
      .release =
          [](void* user) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire locked;
            delete static_cast<Callbacks*>(user);
          },
      .user = new Callbacks{convert, cpu, cuda, workspace}};
  check(cupola_register(&extension));
}

}  // namespace

void bind_extensions(nb::module_& module) {
  nb::class_<Symbolic>(module, "Symbolic")
      .def_ro("dtype", &Symbolic::dtype)
      .def_ro("shape", &Symbolic::shape)
      .def_prop_ro("range", [](const Symbolic& self) -> nb::object {
        if (self.raw.kind != CUPOLA_VALUE_SIZE) return nb::none();
        return nb::make_tuple(self.raw.min, self.raw.integer, self.raw.max);
      });
  nb::class_<Call>(module, "Call")
      .def("arguments", &Call::arguments)
      .def("results", &Call::results)
      .def("workspace", &Call::workspace)
      .def("apply_operator", &Call::apply_operator)
      .def("apply_program", &Call::apply_program)
      .def("give", &Call::give, nb::arg("result").none())
      .def("ask_for_workspace", [](const Call& self, size_t bytes) { self.raw().workspace_size = bytes; })
      .def_prop_ro("device", &Call::device)
      .def_prop_ro("compilation", [](const Call& self) { return self.raw().compilation; })
      .def_prop_ro("stream", [](const Call& self) { return reinterpret_cast<uintptr_t>(self.raw().stream); });
  module.def("register_extension", register_extension, nb::arg("name"), nb::arg("parameters"), nb::arg("convert"),
             nb::arg("cpu") = nb::none(), nb::arg("cuda") = nb::none(), nb::arg("workspace") = nb::none(),
             nb::arg("capturable") = false, nb::arg("version") = 0);
  module.def("unregister_extension", [](const char* name) { check(cupola_unregister(name)); });
  module.def("load_extensions", [](const char* path) { check_unlocked([&] { return cupola_load_extensions(path); }); });
}

}  // namespace cupola::python
