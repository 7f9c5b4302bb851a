// The cupola command: its arguments, and its exit status.
#include <cupola/extend.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>
#include <cstdio>
#include <map>

#include "commands.hpp"
#include "platform/system.hpp"
#include "terminal.hpp"
#include "torchscript.hpp"

namespace cupola::cli {
namespace {

constexpr int kFailure = 1, kWrongUsage = 2, kBridgeWanted = 69;

constexpr const char* kSpecHelp =
    "Input specs follow the file names: \"(1,3,224,224)\" or \"[(min);(opt);(max)]\", then optionally @f16 and %nhwc.";

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(1);
    app_.allow_windows_style_options(false);  // a path may start with a slash
    app_.set_version_flag("--version", cupola_version());

    CLI::App& compiling = add_command("compile", "Compile a .pt2 file or a TorchScript module", compile);
    compiling.add_option("program", arguments_.file, "A .pt2 file from torch.export.save, or a TorchScript module")
        ->required();
    compiling.add_option("output", arguments_.output, "The file to write: an engine (.cupola) or a module (.ts)");
    accept_specs(compiling);
    add_compile_flags(compiling);
    add_torchscript_flags(compiling);

    CLI::App& running = add_engine_command("run", "Run an engine on tensors in files", run);
    running.add_option("-o,--output", arguments_.output, "A folder for 0.npy, 1.npy..., or a .safetensors file")
        ->required();

    CLI::App& timing = add_engine_command("bench", "Measure an engine's latency and throughput", bench);
    timing.add_option("-n,--iterations", arguments_.iterations, "Calls to time")->check(CLI::Range(1, 100'000'000));
    timing.add_option("--warmup", arguments_.warmup, "Calls to make first")->check(CLI::Range(0, 100'000'000));
    accept_specs(timing);
    timing.footer("Inputs that are not given are random, at the tuned sizes or at shapes such as \"(4,128)\".");

    CLI::App& profiling = add_engine_command("profile", "Time each fused group of an engine", profile);
    profiling.add_option("--trace", arguments_.trace, "Write a trace for Perfetto to this file");
    accept_specs(profiling);
    profiling.footer(timing.get_footer());

    CLI::App& inspecting = add_command("inspect", "Describe an engine or a .pt2 file", inspect);
    inspecting.add_option("file", arguments_.file, "An engine or a .pt2 file")->required();
    CLI::Option* page = inspecting.add_option("--html")->type_name("[PAGE]")->expected(0, 1);
    page->description("Draw it in one page, which by default has the file's name with .html");
    inspecting.callback([this, page] {
      if (page->count() > 0) arguments_.page = page->results().back();
    });
    accept_specs(inspecting);
    add_partition_flags(inspecting);
    add_torch_libraries(inspecting);

    CLI::App& exporting = add_command("export-onnx", "Write the optimised graph as ONNX, for TensorRT", export_onnx);
    exporting.add_option("file", arguments_.file, "A .pt2 file or an engine")->required();
    exporting.add_option("onnx", arguments_.output, "The .onnx file to write")->required();
    exporting.add_option("--input-name", arguments_.input_names, "The next input's name")->allow_extra_args(false);
    exporting.add_option("--output-name", arguments_.output_names, "The next output's name")->allow_extra_args(false);
    exporting.add_flag("--external-data", arguments_.external_data, "Put the weights in a second file, at any size");
    accept_specs(exporting);
    add_compile_flags(exporting);

    add_command("doctor", "List the devices and libraries that were found", doctor);
  }

  int execute(std::vector<std::string> words) {
    std::ranges::reverse(words);  // as CLI11 takes them
    try {
      app_.parse(words);
      const CLI::App* command = app_.get_subcommands().front();
      arguments_.specs = command->remaining();
      for (const std::string& spec : arguments_.specs) {
        if (spec.starts_with('-')) throw CLI::ExtrasError({spec});
      }
      if (command->get_name() == "compile" && arguments_.output.empty() && arguments_.method.empty()) {
        throw CLI::RequiredError("output");
      }
      apply_device();
      commands_.at(command)(arguments_);
      return 0;
    } catch (const CLI::ParseError& error) {
      if (app_.get_subcommands().empty()) app_.failure_message(CLI::FailureMessage::help);
      return app_.exit(error) == 0 ? 0 : kWrongUsage;
    }
  }

 private:
  using Command = void (*)(Arguments&);

  CLI::App& add_command(const char* name, const char* help, Command body) {
    CLI::App& command = *app_.add_subcommand(name, help);
    commands_[&command] = body;
    command.add_flag("--json", arguments_.json, "Report as JSON");
    add_setting(command, "--backend", "backend", "auto, cuda, cpu or tensorrt");
    command.add_option("-d,--device,--device-type", device_, "cpu, gpu, cuda:<number> or dla");
    command.add_option("--gpu-id", gpu_, "The GPU's number")->check(CLI::NonNegativeNumber);
    add_repeated(command, "--set", "Any setting, as name=value", [this](const std::string& pair) {
      const size_t equals = pair.find('=');
      if (equals == std::string::npos) throw CLI::ValidationError("--set", "expected name=value, got " + pair);
      arguments_.settings.set(pair.substr(0, equals), pair.substr(equals + 1));
    });
    add_repeated(command, "--custom-converters", "A shared library of converters and plugins to load",
                 [](const std::string& path) { check(cupola_load_extensions(path.c_str())); });
    add_log_level(command, "-v,--verbose", CUPOLA_LOG_DEBUG, "Log every choice");
    add_log_level(command, "--i,--info", CUPOLA_LOG_INFO, "Log the main steps");
    add_log_level(command, "-w,--warnings", CUPOLA_LOG_ERROR, "Turn warnings off");
    return command;
  }

  CLI::App& add_engine_command(const char* name, const char* help, Command body) {
    CLI::App& command = add_command(name, help, body);
    command.add_option("engine", arguments_.file, "An engine file")->required();
    command.add_option("--input", arguments_.inputs, "A .npy or safetensors file, or name=file");
    return command;
  }

  void add_compile_flags(CLI::App& command) {
    add_setting(command, "-O,--optimization-level", "optimization_level", "0 times nothing; 3 is the default");
    add_setting(command, "--workspace-size", "workspace_size", "The most scratch bytes for one kernel");
    add_switch(command, "--disable-tf32", "disable_tf32", "Never use TF32 for float32 work");
    add_switch(command, "--require-full-compilation", "require_full_compilation", "Refuse unsupported operators");
    add_partition_flags(command);
    command.add_flag("--save-engine", arguments_.save_engine,
                     "Write an engine whatever the output's name; for TensorRT, its own plan");
    add_repeated(command, "-p,--enable-precision", "A type that the model may be lowered to",
                 [this](const std::string& name) { append("enabled_precisions", cupola_dtype_name(dtype(name))); });
    add_setting(command, "--calibration-cache-file", "calibration_cache_file",
                "Is written where there is calibration data, and else read");
    add_repeated(command, "--calibration-data", "One batch, in a .npy or safetensors file",
                 [this](const std::string& path) { arguments_.calibration_files.push_back(path); });
    add_setting(command, "--accuracy-budget", "accuracy_budget", "The relative error that lower precision may cost");
    add_setting(command, "--weight-precision", "weight_precision", "int8 or int4, for the weights alone");
    // These steer TensorRT. The settings table says what each does here.
    const char* unused = "Accepted, with no effect";
    add_switch(command, "--sparse-weights", "sparse_weights", "For TensorRT: use 2:4 sparsity");
    add_switch(command, "--truncate,--truncate-long-double,--truncate-64bit", "truncate_long_and_double", unused);
    add_switch(command, "--allow-shape-tensors", "allow_shape_tensors", unused);
    add_setting(command, "--engine-capability", "engine_capability", "Only standard is accepted");
    add_setting(command, "--dla-sram-size", "dla_sram_size", "Bytes of a DLA's own memory");
    add_setting(command, "--dla-local-dram-size", "dla_local_dram_size", "Bytes for a DLA's activations");
    add_setting(command, "--dla-global-dram-size", "dla_global_dram_size", "Bytes for a DLA's weights");
  }

  void add_torchscript_flags(CLI::App& command) {
    add_setting(command, "--num-avg-timing-iters", "num_avg_timing_iters", "How often each tactic is timed");
    add_switch(command, "--build-debuggable-engine", "debug", "Log every choice while compiling");
    add_torch_libraries(command);
    command.add_flag("--embed-engine", arguments_.embed_engine, "Put an engine file in a new TorchScript module");
    command.add_option("--check-method-support", arguments_.method,
                       "Only say whether this method's operators are known");
    command.add_option("--atol", arguments_.atol, "The difference from TorchScript's result that is allowed")
        ->check(CLI::NonNegativeNumber);
    command.add_option("--rtol", arguments_.rtol, "The same, as a share of the largest value")
        ->check(CLI::NonNegativeNumber);
    command.add_flag_callback(
        "--no-threshold-check", [this] { arguments_.settings.set("check", "false"); },
        "Do not compare with TorchScript's result");
    command.add_option("--dla-core", dla_core_, "The DLA's number")->check(CLI::NonNegativeNumber);
    command.add_flag("--allow-gpu-fallback", allow_gpu_fallback_, "Run on the GPU what a DLA lacks");
  }

  void add_torch_libraries(CLI::App& command) {
    add_repeated(command, "--custom-torch-ops", "A shared library of operators that the TorchScript module calls",
                 [this](const std::string& path) { arguments_.torch_libraries.push_back(path); });
  }

  void add_partition_flags(CLI::App& command) {
    add_setting(command, "--mbs,--min-block-size", "min_block_size", "The fewest operators that get an engine");
    add_repeated(command, "--teo,--torch-executed-op", "An operator to leave to PyTorch",
                 [this](const std::string& name) { append("torch_executed_ops", name); });
    add_repeated(command, "--tem,--torch-executed-mod", "A module to leave to PyTorch",
                 [this](const std::string& name) { append("torch_executed_modules", name); });
  }

  void append(const char* setting, std::string_view entry) {
    std::string& entries = lists_[setting];
    entries += fmt::format("{}{:?}", entries.empty() ? "" : ",", entry);
    arguments_.settings.set(setting, "[" + entries + "]");
  }

  // As a list of positionals, CLI11 would split a spec in square brackets at its commas.
  static void accept_specs(CLI::App& command) { command.allow_extras()->footer(kSpecHelp); }

  static void add_repeated(CLI::App& command, const char* flags, const char* help,
                           const std::function<void(std::string)>& take) {
    command.add_option(flags)->description(help)->type_name("TEXT")->take_all()->each(take);
  }

  static void add_log_level(CLI::App& command, const char* flags, cupola_log_level level, const char* help) {
    command
        .add_flag_callback(
            flags, [level] { cupola_set_log_level(level); }, help)
        ->trigger_on_parse();
  }

  void add_setting(CLI::App& command, const char* flags, const char* name, const char* help) {
    add_repeated(command, flags, help,
                 [this, name](const std::string& value) { arguments_.settings.set(name, value); });
  }

  void add_switch(CLI::App& command, const char* flags, const char* name, const char* help) {
    command.add_flag_callback(
        flags, [this, name] { arguments_.settings.set(name, "true"); }, help);
  }

  void apply_device() {
    if (!device_.empty()) arguments_.settings.set("device", device_);
    const auto for_dla = [&](const char* flag, const char* name, const std::string& value) {
      if (arguments_.settings.get("dla_core") != "null") return static_cast<void>(arguments_.settings.set(name, value));
      cupola_log(CUPOLA_LOG_WARNING, fmt::format("{} has no effect. It applies only to a DLA.", flag).c_str());
    };
    if (dla_core_ >= 0) for_dla("--dla-core", "dla_core", std::to_string(dla_core_));
    if (allow_gpu_fallback_) for_dla("--allow-gpu-fallback", "allow_gpu_fallback", "true");
    if (gpu_ < 0) return;
    const std::string numbered = fmt::format("\"cuda:{}\"", gpu_), named = arguments_.settings.get("device");
    const bool unnumbered = device_.find(':') == std::string::npos && named != "\"cpu\"";
    if (!unnumbered && named != numbered) fail("--gpu-id {} contradicts the device {}", gpu_, named);
    arguments_.settings.set("device", numbered);
  }

  CLI::App app_{"Compiles PyTorch models into fast inference engines, and runs them.", "cupola"};
  std::map<const CLI::App*, Command> commands_;
  Arguments arguments_;
  std::map<std::string, std::string> lists_;  // for each setting, its entries so far
  std::string device_;
  int gpu_ = -1, dla_core_ = -1;
  bool allow_gpu_fallback_ = false;
};

}  // namespace
}  // namespace cupola::cli

int main(int argc, char** argv) {
  using namespace cupola::cli;  // NOLINT(google-build-using-namespace)
#ifdef SIGXFSZ
  // A write past the user's limit on file sizes then fails with a message, and its temporary file is removed.
  std::signal(SIGXFSZ, SIG_IGN);
#endif
  try {
    std::vector<std::string> words = cupola::program_arguments(argc, argv);
    const std::string_view name = argc > 0 ? argv[0] : "";
    if (name.ends_with("torchtrtc") || name.ends_with("torchtrtc.exe")) words.insert(words.begin(), "compile");
    const int status = CommandLine().execute(std::move(words));
    if (std::fflush(stdout) != 0) fail("cannot write to standard output");
    return status;
  } catch (const BridgeWanted&) {
    return kBridgeWanted;
  } catch (const std::exception& error) {
    std::fputs(("cupola: " + cupola::printable(error.what()) + "\n").c_str(), stderr);
    return kFailure;
  }
}
