#include <cupola/torch.hpp>
#include <iostream>
#include <mutex>

namespace cupola::logging {
namespace {

struct Style {
  std::mutex mutex;
  std::string prefix = "[Cupola] ";
  bool colored = false;
};

// Never destroyed, since the core may log while the process ends.
Style& style() {
  static auto* const instance = new Style;
  return *instance;
}

void write_styled(void* /*user*/, cupola_log_level level, const char* message) {
  constexpr const char* kNames[] = {"internal error", "error", "warning", "info", "debug", "graph"};
  constexpr const char* kColors[] = {"\033[31m", "\033[31m", "\033[33m", "\033[32m", "\033[35m", "\033[36m"};
  const std::scoped_lock lock(style().mutex);
  const bool colored = style().colored;
  std::cerr << style().prefix << (colored ? kColors[level] : "") << kNames[level] << (colored ? "\033[0m" : "") << ": "
            << message << '\n';
}

template <class T>
T get_style(T Style::*field) {
  const std::scoped_lock lock(style().mutex);
  return style().*field;
}

template <class T>
void set_style(T Style::*field, T value) {
  cupola_set_log_sink(write_styled, nullptr);
  const std::scoped_lock lock(style().mutex);
  style().*field = std::move(value);
}

}  // namespace

void log(Level level, const std::string& message) { cupola_log(static_cast<cupola_log_level>(level), message.c_str()); }
Level get_reportable_log_level() { return static_cast<Level>(cupola_get_log_level()); }
void set_reportable_log_level(Level level) { cupola_set_log_level(static_cast<cupola_log_level>(level)); }
std::string get_logging_prefix() { return get_style(&Style::prefix); }
void set_logging_prefix(std::string prefix) { set_style(&Style::prefix, std::move(prefix)); }
bool get_is_colored_output_on() { return get_style(&Style::colored); }
void set_is_colored_output_on(bool colored) { set_style(&Style::colored, colored); }

}  // namespace cupola::logging
