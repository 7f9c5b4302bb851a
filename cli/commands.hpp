// The commands, apart from the parsing of their arguments. Each throws on failure.
#pragma once

#include <fmt/core.h>

#include <cupola/cupola.hpp>
#include <stdexcept>
#include <string>
#include <vector>

namespace cupola::cli {

struct Arguments {
  std::string file, output;
  std::vector<std::string> specs, inputs;
  Settings settings;
  bool json = false;
  bool save_engine = false;
  int iterations = 200, warmup = 10;
};

void compile(Arguments& arguments);
void run(Arguments& arguments);
void bench(Arguments& arguments);
void inspect(Arguments& arguments);
void doctor(Arguments& arguments);

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw std::runtime_error(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace cupola::cli
