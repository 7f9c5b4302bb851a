// The buffers of a plan, as JSON: which group uses which, and where each lies in the arena.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "plan/plan.hpp"

namespace cupola::api {

// Adds "buffers" to the report, and "reads" and "writes" to each of its "groups": the steps that have a kernel.
void add_buffers(nlohmann::json& report, const Graph& graph, const Plan& plan);

}  // namespace cupola::api
