// cupola export-onnx.
#include <cupola/onnx.hpp>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "input_spec.hpp"
#include "platform/files.hpp"
#include "terminal.hpp"

namespace cupola::cli {

void export_onnx(Arguments& arguments) {
  const std::filesystem::path source = path_from_utf8(arguments.file), output = path_from_utf8(arguments.output);
  for (const char* suffix : {"", ".data"}) require_different(arguments.file, arguments.output + suffix);
  const OnnxOptions names{arguments.input_names, arguments.output_names, arguments.external_data};
  if (map_file(source).text().starts_with("PK")) {
    add_calibration_data(arguments);
    CompileOptions options{std::move(arguments.settings), parse_input_specs(arguments.specs)};
    ProgressLine line;
    options.progress = [&](std::string_view phase, int done, int total) { line.show(phase, done, total); };
    export_onnx(Program::load(arguments.file), arguments.output, options, names);
  } else {
    if (!arguments.specs.empty()) fail("input specs apply to a .pt2 file, not to an engine");
    bool lowers = !arguments.calibration_files.empty();
    for (const char* name : {"enabled_precisions", "weight_precision", "accuracy_budget", "calibration_cache_file"}) {
      lowers |= arguments.settings.get(name) != Settings().get(name);
    }
    if (lowers) fail("an engine has its precision already: export the .pt2 file to change it");
    // Only its graph is wanted.
    arguments.settings.set("backend", "cpu").set("optimization_level", "0");
    export_onnx(Engine::load(arguments.file, arguments.settings), arguments.output, names);
  }
  const uintmax_t bytes = std::filesystem::file_size(output);
  if (arguments.json) return print_json({{"path", arguments.output}, {"file_bytes", bytes}});
  fmt::print("wrote {} ({})\n", printable(arguments.output), bytes_text(bytes));
}

}  // namespace cupola::cli
