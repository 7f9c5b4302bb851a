#include "terminal.hpp"

#include <cupola/cupola.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "platform/system.hpp"

namespace cupola::cli {

std::string printable(std::string_view text) {
  std::string result;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    const bool control = (code < ' ' && letter != '\n') || code == 0x7f;
    result += control ? fmt::format("\\x{:02x}", code) : std::string(1, letter);
  }
  return result;
}

std::string bytes_text(uint64_t bytes) {
  constexpr double kStep = 1024;
  auto amount = static_cast<double>(bytes);
  if (amount < kStep) return fmt::format("{} B", bytes);
  std::string_view prefixes = "KMGTPE";
  for (amount /= kStep; amount >= kStep; amount /= kStep) prefixes.remove_prefix(1);
  return fmt::format("{:.1f} {}iB", amount, prefixes.front());
}

void print_table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], printable(row[i]).size());
  }
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) line += fmt::format("  {:<{}}", printable(row[i]), widths[i]);
    fmt::print("{}\n", line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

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
