#include "terminal.hpp"

#include <cupola/cupola.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "platform/system.hpp"

namespace cupola::cli {

void print_table(const std::vector<std::vector<std::string>>& rows) { fmt::print("{}", table_text(rows)); }

void print_json(const nlohmann::json& report) {
  fmt::print("{}\n", report.dump(2, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace));
}

// Log lines would tear it.
ProgressLine::ProgressLine() : visible_(standard_error_is_terminal() && cupola_get_log_level() < CUPOLA_LOG_INFO) {}

ProgressLine::~ProgressLine() {
  if (width_ > 0) std::fputs((std::string(width_, ' ') + "\r").c_str(), stderr);
}

void ProgressLine::show(std::string_view phase, int done, int total) {
  constexpr int kBarWidth = 24;
  if (!visible_) return;
  const std::string bar(total > 0 ? kBarWidth * done / total : 0, '#');
  const std::string line = fmt::format("[{:<{}}] {} {}/{}", bar, kBarWidth, phase, done, total);
  width_ = std::max(width_, line.size());
  fmt::print(stderr, "{:<{}}\r", line, width_);
  std::fflush(stderr);
}

}  // namespace cupola::cli
