// The commands that report on a file or on the machine: compile, inspect and doctor.
#include <cupola/partition.h>

#include <chrono>
#include <cupola/onnx.hpp>
#include <cupola/report.hpp>
#include <nlohmann/json.hpp>
#include <ostream>

#include "commands.hpp"
#include "input_spec.hpp"
#include "platform/files.hpp"
#include "terminal.hpp"
#include "torchscript.hpp"

namespace cupola::cli {
namespace {

using Json = nlohmann::json;
using Rows = std::vector<std::vector<std::string>>;

std::string plain(const Json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); }

std::string joined(const Json& list) {
  std::string text;
  for (const Json& each : list) text += (text.empty() ? "" : ", ") + plain(each);
  return text;
}

void print_section(std::string_view title, const Rows& rows) {
  if (rows.empty()) return;
  fmt::print("{}\n", title);
  print_table(rows);
}

void print_signature(const Json& report) {
  for (const char* role : {"inputs", "outputs", "state"}) {
    Rows rows;
    for (const Json& tensor : report.at(role)) {
      rows.push_back({tensor.at("name"), tensor.at("dtype"), "[" + joined(tensor.at("shape")) + "]",
                      tensor.value("written", false) ? "written" : ""});
    }
    print_section(role, rows);
  }
  Rows rows;
  for (const Json& size : report.at("sizes")) {
    const std::string most = size.at("max").is_null() ? "or more" : "to " + plain(size.at("max"));
    rows.push_back({size.at("name"), plain(size.at("min")) + " " + most, "tuned for " + plain(size.at("opt"))});
  }
  for (const Json& guard : report.at("guards")) rows.push_back({"needs", guard});
  print_section("sizes", rows);
}

void print_program(const Json& report) {
  print_signature(report);
  Rows operators, left;
  for (const auto& [name, count] : report.at("operators").items()) operators.push_back({name, plain(count)});
  for (const Json& node : report.at("partition").at("left")) {
    left.push_back({node.at("op"), node.at("module"), node.at("reason")});
  }
  print_section("operators", operators);
  print_section("left to PyTorch, so this file cannot become one engine", left);
  if (report.at("partition").at("steps").empty()) fmt::print("every operator is supported\n");
}

void print_precision(const Json& report) {
  const Json precision = report.value("precision", Json());
  if (precision.contains("summary")) fmt::print("{}\n", printable(plain(precision.at("summary"))));
}

void print_engine(const Json& report) {
  fmt::print("engine on {} ({})\n", plain(report.at("device")), plain(report.at("fingerprint")));
  print_precision(report);
  print_signature(report);
  Rows rows = {{"us", "work", "tactic", "modules"}};
  for (const Json& group : report.at("groups")) {
    const Json& seconds = group.at("seconds");
    rows.push_back({seconds.is_null() ? "-" : fmt::format("{:.1f}", seconds.get<double>() * 1e6), group.at("work"),
                    group.at("tactic"), joined(group.at("modules"))});
  }
  print_section(fmt::format("{} fused groups", rows.size() - 1), rows);
  const Json& memory = report.at("memory");
  print_section("memory", {{"weights", bytes_text(memory.at("weight_bytes"))},
                           {"state", bytes_text(memory.at("state_bytes"))},
                           {"each concurrent call", bytes_text(memory.at("arena_bytes"))}});
}

void draw(const std::string& text, const Arguments& arguments) {
  const std::filesystem::path name = path_from_utf8(arguments.file).filename();
  const std::string page = arguments.page->empty() ? to_utf8(name.stem()) + ".html" : *arguments.page;
  Json report = Json::parse(text);
  report["title"] = to_utf8(name);
  write_rendered(report.dump(-1, ' ', false, Json::error_handler_t::replace), "html", page, arguments);
  arguments.json ? print_json(report) : fmt::print("wrote {}\n", printable(page));
}

void check_output_path(const Arguments& arguments) {
  const std::filesystem::path output = path_from_utf8(arguments.output);
  std::error_code ignored;
  require_different(arguments.file, arguments.output);
  if (output.has_parent_path() && !std::filesystem::is_directory(output.parent_path(), ignored)) {
    fail("cannot write '{}': its folder does not exist", arguments.output);
  }
  if (!arguments.save_engine && (output.extension() == ".pt2" || output.extension() == ".ep")) {
    fail("'{}' names an exported program, which only Python writes: use .cupola or .ts, or pass --save-engine",
         arguments.output);
  }
}

}  // namespace

void require_different(const std::string& input, const std::string& output) {
  std::error_code ignored;
  if (std::filesystem::equivalent(path_from_utf8(input), path_from_utf8(output), ignored)) {
    fail("'{}' is both the input and the output", output);
  }
}

void write_rendered(const std::string& report, const char* format, const std::string& path,
                    const Arguments& arguments) {
  require_different(arguments.file, path);
  write_atomically(path_from_utf8(path), [&](std::ostream& out) { out << render(report, format); });
}

Engine compile_program(const Arguments& arguments) {
  if (arguments.atol || arguments.rtol) {
    cupola_log(CUPOLA_LOG_WARNING, "--atol and --rtol have no effect: only PyTorch could run the .pt2 file to compare");
  }
  ProgressLine line;
  CompileOptions options{{}, parse_input_specs(arguments.specs)};
  check(cupola_settings_assign(const_cast<cupola_settings*>(options.settings.handle()), arguments.settings.handle()));
  options.progress = [&](std::string_view phase, int done, int total) { line.show(phase, done, total); };
  return Program::load(arguments.file).compile(options);
}

void compile(Arguments& arguments) {
  const auto start = std::chrono::steady_clock::now();
  if (!arguments.method.empty()) return check_method_support(arguments);
  check_output_path(arguments);
  add_calibration_data(arguments);
  Json report = {{"kind", writes_engine(arguments) ? "engine" : "torchscript"}};
  cupola_log(CUPOLA_LOG_INFO, fmt::format("compiling '{}' into '{}'", arguments.file, arguments.output).c_str());
  if (involves_torchscript(arguments)) {
    const std::string bytes = compile_with_libtorch(arguments);
    write_atomically(path_from_utf8(arguments.output), [&](std::ostream& out) { out << bytes; });
  } else {
    const Engine engine = compile_program(arguments);
    if (arguments.save_engine && engine.backend() == "tensorrt") {
      write_atomically(path_from_utf8(arguments.output), [&](std::ostream& out) { out << serialize_native(engine); });
    } else {
      engine.save(arguments.output);
    }
    report = Json::parse(engine.inspect());
  }
  report["path"] = arguments.output;
  report["file_bytes"] = std::filesystem::file_size(path_from_utf8(arguments.output));
  report["compile_seconds"] = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  if (arguments.json) return print_json(report);
  print_precision(report);
  fmt::print("wrote {} ({}){} in {:.1f} s\n", arguments.output, bytes_text(report["file_bytes"]),
             report.contains("device") ? " for " + plain(report["device"]) : "",
             report["compile_seconds"].get<double>());
}

void inspect(Arguments& arguments) {
  if (is_torchscript(arguments.file)) {
    if (arguments.page) fail("--html draws an engine or a .pt2 file: compile the module with --save-engine first");
    const Json report = Json::parse(inspect_torchscript(arguments));
    return arguments.json ? print_json(report) : print_program(report);
  }
  if (map_file(path_from_utf8(arguments.file)).text().starts_with("PK")) {
    const CompileOptions options{std::move(arguments.settings), parse_input_specs(arguments.specs)};
    if (arguments.page) return draw(inspect_engines(Program::load(arguments.file), options), arguments);
    const Json report = Json::parse(Program::load(arguments.file).inspect(options));
    return arguments.json ? print_json(report) : print_program(report);
  }
  if (!arguments.specs.empty()) fail("input specs apply to a .pt2 file, not to an engine");
  const std::string report = Engine::load(arguments.file, arguments.settings).inspect();
  if (arguments.page) return draw(report, arguments);
  arguments.json ? print_json(Json::parse(report)) : print_engine(Json::parse(report));
}

void doctor(Arguments& arguments) {
  const Json report = Json::parse(cupola::doctor());
  if (arguments.json) {
    print_json(report);
  } else {
    const Json& cache = report.at("cache");
    print_section("Cupola " + plain(report.at("version")),
                  {{"library", report.at("library")},
                   {"default device", report.at("default_device")},
                   {"CPU threads", plain(report.at("threads"))},
                   {"cache", plain(cache.at("directory")) + ", up to " + bytes_text(cache.at("limit_bytes"))}});
    Rows backends, findings;
    std::string problems;
    for (const Json& backend : report.at("backends")) {
      backends.push_back({backend.at("name"), backend.at("usable") ? "ok" : "unusable", backend.at("fingerprint")});
    }
    for (const Json& found : report.at("findings")) {
      const char* missing = found.at("required") ? "unusable" : "unusable (optional)";
      findings.push_back(
          {found.at("name"), found.at("usable") ? "ok" : missing, found.at("version"), found.at("path")});
      if (!plain(found.at("problem")).empty()) problems += "\n" + plain(found.at("problem")) + "\n";
    }
    print_section("backends", backends);
    print_section("libraries and GPUs", findings);
    fmt::print("{}", printable(problems));
  }
  const Json wanted = Json::parse(arguments.settings.get("backend"));
  for (const Json& backend : report.at("backends")) {
    if (backend.at("name") != wanted || backend.at("usable")) continue;
    fail("the {} backend cannot be used: {}", plain(wanted), plain(backend.at("problem")));
  }
}

}  // namespace cupola::cli
