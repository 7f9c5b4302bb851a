// Every setting, defined once. Python, C, C++ and the command line all reach this table by name.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ir/tensor.hpp"

namespace cupola {

// The inputs of one call, in host memory.
using Batch = std::vector<Tensor>;

class Settings {
 public:
  // `value` is JSON, or a string without its quotes. Throws where the name is unknown, the value has the wrong type,
  // or it switches on something that does not exist.
  void set(std::string_view name, std::string_view value);

  std::string json(std::string_view name) const;
  bool flag(std::string_view name) const;
  int64_t count(std::string_view name) const;
  std::string text(std::string_view name) const;  // empty where it is null
  std::vector<std::string> list(std::string_view name) const;

  // What lower precision is measured on: the calibration data, and the example inputs, which stand in for it where no
  // scales are needed.
  std::vector<Batch> calibration, examples;

 private:
  std::map<std::string, std::string, std::less<>> values_;  // as JSON
};

// The table, as JSON.
std::string describe_settings();

}  // namespace cupola
