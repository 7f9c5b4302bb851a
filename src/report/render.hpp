// Other forms of the JSON reports: tables, a trace and a page.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace cupola::report {

// `format` is one of those that cupola/report.h lists.
std::string render(std::string_view json, std::string_view format);

// The sums of a profile's groups for each module, those inside it included, in order of first use.
// A group counts for the first of its modules.
nlohmann::json module_totals(const nlohmann::json& groups);

// In ASCII, so that no name can steer a terminal. Bytes that are not UTF-8 are replaced.
std::string json_text(const nlohmann::json& json);

}  // namespace cupola::report
