// How users name operators and modules in settings.
#pragma once

#include <string>

#include "import/aten_graph.hpp"

namespace cupola {

// "torch.ops.aten.add.Tensor" is one overload; "aten::add" and "aten.add" are all. Each covers its in-place form.
bool names_operator(std::string entry, const aten::Node& node);
// By its path in the model, or by its class, with or without the package.
bool names_module(const std::string& entry, const aten::Node& node);

}  // namespace cupola
