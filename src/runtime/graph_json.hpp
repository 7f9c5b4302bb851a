// The primitive graph as JSON, for the engine file.
#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>

#include "ir/graph.hpp"
#include "platform/files.hpp"

namespace cupola {

// A tensor's bytes live outside the JSON, in a numbered blob.
nlohmann::json graph_to_json(const Graph& graph, const std::function<size_t(const Tensor&)>& store_blob);
// Throws Error or nlohmann::json::exception unless it gives a graph that verifies.
Graph graph_from_json(const nlohmann::json& json, const std::vector<MappedFile>& blobs);

}  // namespace cupola
