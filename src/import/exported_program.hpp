// Reads what torch.export produces. A damaged or foreign file throws BadFile.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "import/aten_graph.hpp"

namespace cupola::aten {

// `json` is the serialised ExportedProgram (models/<name>.json of a .pt2). `tensors` holds the parameters, buffers
// and tensor constants by their state_dict names. Tensors with the same address, type and shape count as one.
Program read_exported_program(std::string_view json, const std::map<std::string, Tensor>& tensors);

// Dense weights alias the mapped file. Nothing is ever unpickled.
Program read_pt2(const std::filesystem::path& path);

}  // namespace cupola::aten
