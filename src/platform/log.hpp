// Messages for people, on standard error unless a sink is set.
#pragma once

#include <functional>
#include <string_view>

namespace cupola {

enum class LogLevel { InternalError, Error, Warning, Info, Debug, Graph };

void set_log_level(LogLevel level);  // Warning at first, or what CUPOLA_LOG names
LogLevel log_level();
void set_log_sink(std::function<void(LogLevel, std::string_view)> sink);
void log(LogLevel level, std::string_view message);
inline bool logs(LogLevel level) { return level <= log_level(); }

}  // namespace cupola
