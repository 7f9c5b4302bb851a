// Input specs as the command line writes them.
#pragma once

#include <cupola/cupola.hpp>
#include <string>
#include <vector>

namespace cupola::cli {

// Each is "(1,3,224,224)" or "[(min);(opt);(max)]", then optionally "@f16" and "%nhwc", and may begin with "name=".
std::vector<InputSpec> parse_input_specs(const std::vector<std::string>& texts);

}  // namespace cupola::cli
