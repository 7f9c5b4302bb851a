// The commands, apart from the parsing of their arguments. Each throws on failure.
#pragma once

#include <fmt/core.h>

#include <cupola/cupola.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace cupola::cli {

struct Arguments {
  std::string file, output;
  std::string trace;
  std::optional<std::string> page;  // empty for the default name
  std::vector<std::string> specs, inputs, calibration_files;
  Settings settings;
  bool json = false;
  bool save_engine = false, embed_engine = false;
  std::string method;  // whose support is to be checked
  std::optional<double> atol, rtol;
  std::vector<std::string> torch_libraries;
  std::vector<std::string> input_names, output_names;
  bool external_data = false;
  int iterations = 200, warmup = 10;
};

// The engine of the .pt2 file.
Engine compile_program(const Arguments& arguments);
void add_calibration_data(Arguments& arguments);

void compile(Arguments& arguments);
void run(Arguments& arguments);
void bench(Arguments& arguments);
void profile(Arguments& arguments);
void inspect(Arguments& arguments);
void export_onnx(Arguments& arguments);
void doctor(Arguments& arguments);

void require_different(const std::string& input, const std::string& output);
// Writes a report to a file in one of cupola_render's formats, unless that file is the one that it describes.
void write_rendered(const std::string& report, const char* format, const std::string& path, const Arguments& arguments);

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw std::runtime_error(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace cupola::cli
