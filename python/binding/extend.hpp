// Converters and plugins that are written in Python.
#pragma once

#include <nanobind/nanobind.h>

namespace cupola::python {

void bind_extensions(nanobind::module_& module);

}  // namespace cupola::python
