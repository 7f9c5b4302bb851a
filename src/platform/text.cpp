#include "platform/text.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace cupola {
namespace {

// The length in UTF-8 of the control character that `text` starts with, or 0.
size_t control_length(std::string_view text) {
  const auto between = [&](std::string_view first, std::string_view last) {
    const std::string_view start = text.substr(0, first.size());
    return start >= first && start <= last;
  };
  if (static_cast<unsigned char>(text[0]) < ' ' || text[0] == '\x7f') return 1;
  if (between("\xc2\x80", "\xc2\x9f")) return 2;
  // These break a line, or turn its direction round.
  // NOLINTNEXTLINE(misc-misleading-bidirectional)
  return between("\xe2\x80\xa8", "\xe2\x80\xae") || between("\xe2\x81\xa6", "\xe2\x81\xa9") ? 3 : 0;
}

std::string escaped(std::string_view text, bool keep_line_ends) {
  std::string result;
  while (!text.empty()) {
    const size_t length = keep_line_ends && text[0] == '\n' ? 0 : control_length(text);
    for (const char byte : text.substr(0, length)) result += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
    if (length == 0) result += text[0];
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

}  // namespace

std::string printable(std::string_view text) { return escaped(text, /*keep_line_ends=*/true); }

std::string bytes_text(uint64_t bytes) {
  constexpr double kStep = 1024;
  auto amount = static_cast<double>(bytes);
  if (amount < kStep) return fmt::format("{} B", bytes);
  std::string_view prefixes = "KMGTPE";
  for (amount /= kStep; amount >= kStep; amount /= kStep) prefixes.remove_prefix(1);
  return fmt::format("{:.1f} {}iB", amount, prefixes.front());
}

std::string table_text(const std::vector<std::vector<std::string>>& rows, size_t numbers) {
  // One long cell must not widen every line.
  constexpr size_t kWidestColumn = 72;
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::clamp(escaped(row[i], /*keep_line_ends=*/false).size(), widths[i], kWidestColumn);
    }
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = escaped(row[i], /*keep_line_ends=*/false);
      const std::string padding(widths[i] - std::min(widths[i], cell.size()), ' ');
      line += "  " + (i < numbers ? padding + cell : cell + padding);
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

}  // namespace cupola
