// The process's surroundings. All text is UTF-8, whatever the system uses.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace cupola {

std::filesystem::path path_from_utf8(std::string_view text);
std::string to_utf8(const std::filesystem::path& path);

// None where the variable is unset or empty.
std::optional<std::string> environment_variable(const std::string& name);
void set_environment_variable(const std::string& name, const std::string& value);

// The program's arguments, without its name. Windows passes `main` a lossy copy, so there they are read afresh.
std::vector<std::string> program_arguments(int argc, char** argv);
bool standard_error_is_terminal();

// Why this thread's latest system call failed.
std::string last_system_error();

}  // namespace cupola
