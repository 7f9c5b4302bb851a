#include "platform/system.hpp"

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "platform/windows.hpp"

#ifdef _WIN32
#include <shellapi.h>
#else
#include <unistd.h>
#endif

namespace cupola {

std::filesystem::path path_from_utf8(std::string_view text) { return std::u8string(text.begin(), text.end()); }

std::string to_utf8(const std::filesystem::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

#ifdef _WIN32

std::optional<std::string> environment_variable(const std::string& name) {
  const std::wstring wide_name = path_from_utf8(name).native();
  std::wstring value(GetEnvironmentVariableW(wide_name.c_str(), nullptr, 0), L'\0');
  value.resize(GetEnvironmentVariableW(wide_name.c_str(), value.data(), static_cast<DWORD>(value.size())));
  if (value.empty()) return std::nullopt;
  return to_utf8(value);
}

void set_environment_variable(const std::string& name, const std::string& value) {
  SetEnvironmentVariableW(path_from_utf8(name).c_str(), path_from_utf8(value).c_str());
}

std::vector<std::string> program_arguments(int /*argc*/, char** /*argv*/) {
  int count = 0;
  wchar_t** wide = CommandLineToArgvW(GetCommandLineW(), &count);
  std::vector<std::string> arguments;
  for (int i = 1; wide != nullptr && i < count; ++i) arguments.push_back(to_utf8(wide[i]));
  LocalFree(wide);
  return arguments;
}

bool standard_error_is_terminal() {
  DWORD mode = 0;
  return GetConsoleMode(GetStdHandle(STD_ERROR_HANDLE), &mode) != 0;
}

std::string last_system_error() { return std::system_category().message(static_cast<int>(GetLastError())); }

#else

std::optional<std::string> environment_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

void set_environment_variable(const std::string& name, const std::string& value) {
  setenv(name.c_str(), value.c_str(), /*replace=*/1);
}

std::vector<std::string> program_arguments(int argc, char** argv) { return {argv + (argc > 0 ? 1 : 0), argv + argc}; }

bool standard_error_is_terminal() { return isatty(STDERR_FILENO) != 0; }

std::string last_system_error() { return std::generic_category().message(errno); }

#endif

}  // namespace cupola
