// Pieces of torch.export's JSON schema that both the graph and the weight indexes use.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string_view>
#include <vector>

#include "import/aten_graph.hpp"

namespace cupola::aten {

// The type of a TensorMeta. Throws Unsupported, naming `owner`, for a type or layout that we lack.
DType dtype_of_tensor(const nlohmann::json& meta, std::string_view owner);
std::optional<DType> dtype_of_code(int code);

// A SymInt's value, or its value in the example that was exported.
std::optional<int64_t> hint_of(const nlohmann::json& size);

// Nothing for a tensor of a type that we lack.
std::optional<TensorType> read_tensor_type(const nlohmann::json& meta);

Argument read_argument(const nlohmann::json& argument);
Body read_body(const nlohmann::json& graph);

}  // namespace cupola::aten
