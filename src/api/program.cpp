// The C interface to programs, and to compiling them.
#include <charconv>
#include <deque>
#include <numeric>

#include "api/blueprint.hpp"
#include "api/extension_call.hpp"
#include "api/reports.hpp"
#include "api/support.hpp"
#include "api/tensor_import.hpp"
#include "cupola/model.h"
#include "cupola/partition.h"
#include "cupola/report.h"
#include "import/exported_program.hpp"
#include "lower/partition.hpp"
#include "lower/table.hpp"
#include "platform/log.hpp"
#include "precision/precision.hpp"
#include "runtime/overlaps.hpp"
#include "runtime/tensorrt_engine.hpp"

struct cupola_partition {
  cupola::Partition partition;
  std::shared_ptr<void> borrowed;
};

namespace cupola::api {
namespace {

aten::InputSpec convert_spec(const cupola_input_spec& given, const aten::Input& input) {
  aten::InputSpec spec;
  const size_t rank = input.shape.size();
  if (given.ndim >= 0) {
    if (static_cast<size_t>(given.ndim) != rank) {
      fail(ErrorKind::InvalidArgument, "input '{}' has rank {}, but its spec has rank {}", input.name, rank,
           given.ndim);
    }
    const auto sizes = [&](const int64_t* shape) {
      const auto chosen = required(shape != nullptr ? shape : given.opt_shape, rank, "opt_shape");
      return std::vector<int64_t>(chosen.begin(), chosen.end());
    };
    spec.min = sizes(given.min_shape);
    spec.opt = sizes(given.opt_shape);
    spec.max = sizes(given.max_shape);
  }
  if (given.dtype.bits != 0) spec.dtype = require_dtype(given.dtype);
  if (given.channels_last != 0) {
    if (rank < 3) fail(ErrorKind::InvalidArgument, "input '{}' of rank {} cannot be channels-last", input.name, rank);
    spec.order.resize(rank);
    std::iota(spec.order.begin(), spec.order.end(), 0);
    std::rotate(spec.order.begin() + 1, spec.order.begin() + 2, spec.order.end());
  }
  return spec;
}

void apply_specs(aten::Program& program, const cupola_compile_options& options) {
  if (options.input_count == 0) return;
  std::vector<const aten::Input*> inputs;
  std::string names;
  for (const aten::Input& input : program.inputs) {
    if (input.constant) continue;
    names += (inputs.empty() ? "" : ", ") + input.name;
    inputs.push_back(&input);
  }
  std::vector<aten::InputSpec> specs(inputs.size());
  std::vector<bool> given(inputs.size());
  const auto* next = reinterpret_cast<const std::byte*>(options.inputs);
  for (size_t position = 0; position < options.input_count; ++position) {
    const cupola_input_spec& spec = sized(reinterpret_cast<const cupola_input_spec*>(next), "inputs");
    next += spec.struct_size;
    const auto is_named = [&](const aten::Input* input) { return input->name == spec.name; };
    const size_t index = spec.name == nullptr ? position : std::ranges::find_if(inputs, is_named) - inputs.begin();
    if (index >= inputs.size()) {
      fail(ErrorKind::InvalidArgument, "input spec {} has no input: the program's inputs are ({})",
           spec.name == nullptr ? std::to_string(position + 1) : fmt::format("'{}'", spec.name), names);
    }
    if (given[index]) fail(ErrorKind::InvalidArgument, "input '{}' has two specs", inputs[index]->name);
    given[index] = true;
    specs[index] = convert_spec(spec, *inputs[index]);
  }
  aten::apply_input_specs(program, specs);
}

// One call that compiles or examines a program, with its options applied.
class Request {
 public:
  Request(const cupola_program* source, const cupola_compile_options* options)
      : Request(required(source, "program")->program, options) {
    apply_specs(program_, options_);
  }
  Request(aten::Program program, const cupola_compile_options* options)
      : options_(options != nullptr ? sized(options, "options") : cupola_compile_options{}),
        program_(std::move(program)) {
    begin_compilation();
    if (settings().flag("debug") && !logs(LogLevel::Debug)) {
      level_before_ = log_level();
      set_log_level(LogLevel::Debug);
    }
  }
  ~Request() {
    if (level_before_) set_log_level(*level_before_);
  }
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;

  const Settings& settings() const { return settings_or_defaults(options_.settings); }
  const aten::Program& program() const { return program_; }

  Progress progress() const {
    if (options_.progress == nullptr) return {};
    return [this](std::string_view phase, int done, int total) {
      if (options_.progress(options_.user, std::string(phase).c_str(), done, total) != 0) throw Cancelled();
    };
  }

  PartitionOptions partition_options() const {
    return {settings().count("min_block_size"),
            settings().list("torch_executed_ops"),
            settings().list("torch_executed_modules"),
            settings().flag("require_full_compilation"),
            false,
            settings().text("backend") == kTensorRt ? tensorrt_obstacle : nullptr};
  }

  Blueprint blueprint(bool for_onnx = false) const {
    refuse_torch_executed(program_, partition_options());
    return blueprint(settings(), for_onnx);
  }

  Blueprint blueprint(const Settings& settings, bool for_onnx = false) const {
    for (const aten::Weight& weight : program_.weights) require_unchanged(weight.tensor.data);
    const auto metadata = required(options_.metadata, options_.metadata_size, "metadata");
    Graph graph = lower(precision::mark_exclusions(program_, settings));
    auto weights = find_weights(graph, tensors_of(program_));
    Blueprint blueprint = make_blueprint(std::move(graph), settings, {metadata.begin(), metadata.end()});
    blueprint.weights = std::move(weights);
    precision::lower_precision(blueprint, settings, progress(), for_onnx || settings.text("backend") == kTensorRt);
    note_consumed_weights(blueprint);
    std::vector<WeightSource> sources;
    for (const aten::Weight& weight : program_.weights) {
      sources.push_back({weight.name, weight.tensor, weight.source.begin, weight.source.end});
    }
    note_overlaps(blueprint, std::move(sources));
    return blueprint;
  }

 private:
  cupola_compile_options options_;
  aten::Program program_;
  std::optional<LogLevel> level_before_;
};

int parse_architecture(std::string_view name) {
  std::string_view digits = name.starts_with("sm_") ? name.substr(3) : name;
  if (digits.ends_with('a')) digits.remove_suffix(1);
  int number = 0;
  const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (parsed.ec != std::errc() || parsed.ptr != digits.data() + digits.size()) {
    fail(ErrorKind::InvalidArgument, "unknown architecture '{}': expected a name such as sm_87 or sm_90a", name);
  }
  return number;
}

}  // namespace

Blueprint blueprint_of(const cupola_program* program, const cupola_compile_options* options) {
  return Request(program, options).blueprint(/*for_onnx=*/true);
}

}  // namespace cupola::api

using namespace cupola;       // NOLINT(google-build-using-namespace)
using namespace cupola::api;  // NOLINT(google-build-using-namespace)

cupola_status cupola_program_load(const char* pt2_path, cupola_program** program) {
  return guarded([&] {
    *required(program, "program") = nullptr;
    *program = new cupola_program{aten::read_pt2(path_from_utf8(required(pt2_path, "pt2_path"))), nullptr};
  });
}

cupola_status cupola_program_create(const cupola_export* source, cupola_program** program) {
  return cupola_program_create_beside(source, nullptr, program);
}

cupola_status cupola_program_create_beside(const cupola_export* source, const cupola_program* sibling,
                                           cupola_program** program) {
  return guarded([&] {
    const cupola_export& given = sized(source, "source");
    std::shared_ptr<void> borrowed;
    if (given.release != nullptr) {
      borrowed = {&borrowed, [release = given.release, user = given.user](void* /*unused*/) { release(user); }};
    }
    *required(program, "program") = nullptr;
    auto [tensors, sources] = import_tensors(required(given.tensors, given.tensor_count, "tensors"), borrowed);
    for (const aten::Weight& weight :
         sibling != nullptr ? std::span(sibling->program.weights) : std::span<const aten::Weight>()) {
      if (tensors.emplace(weight.name, weight.tensor).second) sources[weight.name] = weight.source;
    }
    const std::string_view json(required(given.json, "json"), given.json_size);
    aten::Program read = aten::read_exported_program(json, tensors);
    for (aten::Weight& weight : read.weights) weight.source = sources.at(weight.name);
    *program = new cupola_program{std::move(read), borrowed};
  });
}

void cupola_program_destroy(cupola_program* program) { delete program; }

cupola_status cupola_compile(const cupola_program* program, const cupola_compile_options* options,
                             cupola_engine** engine) {
  return guarded([&] {
    *required(engine, "engine") = nullptr;
    const Request request(program, options);
    if (request.settings().flag("dryrun")) {
      fail(ErrorKind::InvalidArgument, "a dry run makes no engine: inspect the program instead of compiling it");
    }
    *engine = new cupola_engine(request.blueprint(), request.settings(), request.progress());
  });
}

cupola_status cupola_compile_methods(const cupola_method* methods, size_t method_count, cupola_engine** engine) {
  return guarded([&] {
    *required(engine, "engine") = nullptr;
    if (method_count == 0) fail(ErrorKind::InvalidArgument, "there is no method to compile");
    NamedTensors shared;
    std::deque<Request> requests;
    std::vector<Blueprint> blueprints;
    for (const auto* next = reinterpret_cast<const std::byte*>(methods); blueprints.size() < method_count;) {
      const cupola_method& method = sized(reinterpret_cast<const cupola_method*>(next), "methods");
      next += method.struct_size;
      cupola_program program = *required(method.program, "program");
      share_weights(program.program, shared);
      blueprints.push_back(requests.emplace_back(&program, method.options).blueprint());
      blueprints.back().method = required(method.name, "name");
    }
    blueprints[0].other_methods.assign(blueprints.begin() + 1, blueprints.end());
    *engine = new cupola_engine(std::move(blueprints[0]), requests[0].settings(), requests[0].progress());
  });
}

cupola_status cupola_program_inspect(const cupola_program* program, const cupola_compile_options* options,
                                     cupola_write_fn write, void* user) {
  return guarded([&] {
    const Request request(program, options);
    PartitionOptions asked = request.partition_options();
    asked.require_full_compilation = false;  // the report says what stands in its way
    deliver(program_report(request.program(), asked), write, user);
  });
}

cupola_status cupola_program_inspect_engines(const cupola_program* program, const cupola_compile_options* options,
                                             cupola_write_fn write, void* user) {
  return guarded([&] {
    const Request request(program, options);
    const auto report_of = [](const Request& part, const Settings& settings) {
      return engine_report(Engine(part.blueprint(settings), settings, part.progress()));
    };
    const Partition parts = partition(request.program(), request.partition_options());
    if (parts.steps.empty()) return deliver(report_of(request, request.settings()), write, user);
    std::vector<std::string> engines;
    for (const PartitionStep& step : parts.steps) {
      if (step.kind != PartitionStep::Kind::Engine) continue;
      engines.push_back(report_of(Request(step.program, options), request.settings()));
    }
    deliver(partition_report(parts, engines), write, user);
  });
}

int32_t cupola_has_lowering(const char* name) {
  const auto find = [&] {
    if (!is_extended(required(name, "name"))) lowering::find_operator(name);
  };
  return guarded(find) == CUPOLA_OK ? 1 : 0;
}

cupola_status cupola_settings_assign(cupola_settings* to, const cupola_settings* from) {
  return guarded([&] { required(to, "to")->values = settings_or_defaults(from); });
}

cupola_status cupola_partition_create(const cupola_program* program, const cupola_compile_options* options,
                                      int32_t is_fragment, cupola_partition** partition) {
  return guarded([&] {
    *required(partition, "partition") = nullptr;
    const Request request(program, options);
    PartitionOptions asked = request.partition_options();
    asked.is_fragment = is_fragment != 0;
    Partition parts = cupola::partition(request.program(), asked);
    if (!parts.left.empty()) log(parts.is_only_small ? LogLevel::Info : LogLevel::Warning, summarise(parts));
    for (const std::string& entry : parts.unmatched) {
      if (asked.is_fragment) break;  // it may name something in another fragment
      log(LogLevel::Warning, fmt::format("'{}' is to run in PyTorch, but names no operator or module here", entry));
    }
    *partition = new cupola_partition{std::move(parts), program->borrowed};
  });
}

void cupola_partition_destroy(cupola_partition* partition) { delete partition; }

cupola_status cupola_partition_describe(const cupola_partition* partition, cupola_write_fn write, void* user) {
  return guarded([&] { deliver(partition_report(required(partition, "partition")->partition), write, user); });
}

cupola_status cupola_partition_compile(const cupola_partition* partition, size_t step,
                                       const cupola_compile_options* options, cupola_engine** engine) {
  return guarded([&] {
    *required(engine, "engine") = nullptr;
    const std::vector<PartitionStep>& steps = required(partition, "partition")->partition.steps;
    if (step >= steps.size() || steps[step].kind == PartitionStep::Kind::PyTorch) {
      fail(ErrorKind::InvalidArgument, "step {} of the partition is not an engine or a check", step);
    }
    const Request request(steps[step].program, options);
    Settings settings = request.settings();
    if (steps[step].kind == PartitionStep::Kind::Check) {
      // It has nothing to time, or to compute in any precision.
      settings.set("optimization_level", "0");
      settings.calibration.clear();
      for (const char* name :
           {"enabled_precisions", "weight_precision", "autocast_excluded_nodes", "autocast_excluded_ops"})
        settings.set(name, "null");
    }
    *engine = new cupola_engine(request.blueprint(settings), settings, request.progress());
  });
}

cupola_status cupola_program_compile_cuda_kernels(const cupola_program* program, const cupola_compile_options* options,
                                                  const char* architecture, size_t* kernel_count) {
  return guarded([&] {
    const int number = parse_architecture(required(architecture, "architecture"));
    const Request request(program, options);
    const Blueprint blueprint = request.blueprint();
    const Schedule schedule = make_schedule(blueprint, cuda::target_for(number), request.progress());
    const int count = cuda::build_without_device(schedule, blueprint.graph.size_hints(), number);
    if (kernel_count != nullptr) *kernel_count = static_cast<size_t>(count);
  });
}
