// Takes in the caller's named tensors, from the host or a GPU.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>

#include "import/aten_graph.hpp"
#include "runtime/weights.hpp"

namespace cupola::api {

struct ImportedTensors {
  NamedTensors tensors;  // tied weights stay tied, also where they are copied
  std::map<std::string, aten::ByteRange> sources;
};

// Where `borrowed` is given, dense and aligned host memory is used where it lies, and keeps that alive.
ImportedTensors import_tensors(std::span<const cupola_named_tensor> given, const std::shared_ptr<void>& borrowed = {});

NamedTensors tensors_of(const aten::Program& program);
// Gives the program the tensors that earlier methods have under its weights' names, and adds its own for later ones.
void share_weights(aten::Program& program, NamedTensors& shared);

}  // namespace cupola::api
