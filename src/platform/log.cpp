#include "platform/log.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>
#include <string>

#include "platform/system.hpp"
#include "platform/text.hpp"

namespace cupola {
namespace {

constexpr std::array<std::string_view, 6> kLevelNames = {"internal_error", "error", "warning",
                                                         "info",           "debug", "graph"};

LogLevel level_from_environment() {
  const auto found = std::ranges::find(kLevelNames, environment_variable("CUPOLA_LOG").value_or(""));
  return found == kLevelNames.end() ? LogLevel::Warning : static_cast<LogLevel>(found - kLevelNames.begin());
}

struct Logger {
  std::atomic<LogLevel> level = level_from_environment();
  std::mutex mutex;
  std::function<void(LogLevel, std::string_view)> sink;
};

// Never destroyed, since other destructors may log while the process exits.
Logger& logger() {
  static auto* instance = new Logger;
  return *instance;
}

}  // namespace

void set_log_level(LogLevel level) { logger().level = level; }

LogLevel log_level() { return logger().level; }

void set_log_sink(std::function<void(LogLevel, std::string_view)> sink) {
  const std::lock_guard lock(logger().mutex);
  logger().sink.swap(sink);
}

void log(LogLevel level, std::string_view message) {
  if (!logs(level)) return;
  // The sink runs unlocked: it may wait for a lock of its own, such as Python's.
  std::unique_lock lock(logger().mutex);
  const auto sink = logger().sink;
  lock.unlock();
  if (sink) return sink(level, message);
  std::string line = "cupola ";
  line.append(kLevelNames.at(static_cast<size_t>(level))).append(": ").append(printable(message)).append("\n");
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace cupola
