// Text for a person at a terminal.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "platform/text.hpp"

namespace cupola::cli {

void print_table(const std::vector<std::vector<std::string>>& rows);
void print_json(const nlohmann::json& report);

// One line on standard error that is redrawn, and erased at the end. It is silent unless that is a terminal.
class ProgressLine {
 public:
  ProgressLine();
  ~ProgressLine();
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;

  void show(std::string_view phase, int done, int total);

 private:
  bool visible_;
  size_t width_ = 0;
};

}  // namespace cupola::cli
