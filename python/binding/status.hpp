// Turns the C interface's statuses and text into Python's exceptions and strings.
#pragma once

#include <nanobind/nanobind.h>

#include <cupola/cupola.hpp>
#include <string>

namespace cupola::python {

namespace nb = nanobind;

// Needs the GIL.
[[noreturn]] inline void raise(cupola_status status, const std::string& message) {
  const nb::object type = nb::module_::import_("cupola._errors").attr("for_status")(static_cast<int>(status));
  // A message may quote bytes of a damaged file.
  const nb::object text = nb::bytes(message.data(), message.size()).attr("decode")("utf-8", "replace");
  PyErr_SetObject(type.ptr(), text.ptr());
  throw nb::python_error();
}

inline void check(cupola_status status) {
  if (status != CUPOLA_OK) raise(status, cupola_last_error());
}

// Lets other Python threads run during `call`.
template <class Call>
void check_unlocked(const Call& call) {
  cupola_status status = CUPOLA_OK;
  {
    const nb::gil_scoped_release unlocked;
    status = call();
  }
  check(status);
}

// What `call(write, user)` writes.
template <class Call>
std::string collect(const Call& call) {
  std::string text;
  check_unlocked([&] { return call(detail::append, &text); });
  return text;
}

// A std::unique_ptr's deleter for a handle.
template <auto destroy>
struct Destroy {
  template <class Handle>
  void operator()(Handle* handle) const {
    destroy(handle);
  }
};

}  // namespace cupola::python
