// What `inspect` and `doctor` say, as JSON. docs/cli.md lists the fields.
#pragma once

#include <string>
#include <vector>

#include "lower/partition.hpp"
#include "runtime/engine.hpp"

namespace cupola::api {

std::string engine_report(const Engine& engine);
std::string program_report(const aten::Program& program, const PartitionOptions& options);
std::string partition_report(const Partition& partition);
std::string partition_report(const Partition& partition, const std::vector<std::string>& engine_reports);
std::string doctor_report();

}  // namespace cupola::api
