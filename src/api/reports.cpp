#include "api/reports.hpp"

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "api/buffer_report.hpp"
#include "backends/cpu/onednn_library.hpp"
#include "backends/tensorrt/library.hpp"
#include "ir/error.hpp"
#include "lower/lower.hpp"
#include "plan/sized_kernel.hpp"
#include "platform/cache.hpp"
#include "platform/parallel.hpp"
#include "platform/shared_library.hpp"
#include "report/render.hpp"
#include "runtime/tensorrt_engine.hpp"

namespace cupola::api {
namespace {

using Json = nlohmann::json;

std::string text_of(const Json& json) { return report::json_text(json); }

Json tensor_json(const std::string& name, DType dtype, const Shape& shape, const std::vector<Symbol>& symbols) {
  Json sizes = Json::array();
  for (const Expr& size : shape) {
    const auto symbol_name = [&](const Atom& atom) { return symbols.at(atom.id).name; };
    sizes.push_back(size.is_constant() ? Json(size.constant()) : Json(to_string(size, symbol_name)));
  }
  return {{"name", name}, {"dtype", name_of(dtype)}, {"shape", sizes}};
}

void add_sizes(Json& report, const std::vector<Symbol>& symbols, const std::vector<Guard>& guards) {
  report["sizes"] = report["guards"] = Json::array();
  for (const auto& [name, min, max, hint, profiles] : symbols) {
    report["sizes"].push_back(
        {{"name", name}, {"min", min}, {"opt", hint}, {"max", max < kUnbounded ? Json(max) : Json()}});
    if (!profiles.empty()) report["sizes"].back()["profiles"] = profiles;
  }
  for (const Guard& guard : guards) report["guards"].push_back(guard.text);
}

void add_signature(Json& report, const Graph& graph) {
  report["inputs"] = report["outputs"] = report["state"] = Json::array();
  std::set<int> written;
  for (const Update& update : graph.updates) written.insert(update.input);
  for (int i = 0; i < std::ssize(graph.inputs); ++i) {
    const GraphInput& input = graph.inputs[i];
    Json json = tensor_json(input.name, graph[input.node].dtype, graph[input.node].shape, graph.symbols);
    json["written"] = written.contains(i);
    report[input.initial_state ? "state" : "inputs"].push_back(std::move(json));
  }
  for (const auto& [name, id, symbol] : graph.outputs) {
    if (!symbol) report["outputs"].push_back(tensor_json(name, graph[id].dtype, graph[id].shape, graph.symbols));
  }
  add_sizes(report, graph.symbols, graph.guards);
}

void count_operators(const aten::Body& body, std::map<std::string, int>& counts) {
  for (const aten::Node& node : body.nodes) {
    ++counts[display_name(node)];
    for (const aten::NamedArgument& named : node.arguments) {
      if (const auto* inner = std::get_if<aten::Argument::Subgraph>(&named.argument.value)) {
        count_operators(**inner, counts);
      }
    }
  }
}

Json nodes_json(const std::vector<UnsupportedNode>& nodes) {
  Json list = Json::array();
  for (const auto& [node, op, module, reason] : nodes) {
    list.push_back({{"node", node}, {"op", op}, {"module", module}, {"reason", reason}});
  }
  return list;
}

Json step_json(const PartitionStep& step) {
  if (step.kind == PartitionStep::Kind::PyTorch) return {{"kind", "pytorch"}, {"nodes", step.nodes}};
  Json outputs = Json::array();
  for (const auto& [value, order] : step.outputs) outputs.push_back({{"name", value}, {"order", order}});
  return {{"kind", step.kind == PartitionStep::Kind::Check ? "check" : "engine"},
          {"inputs", step.inputs},
          {"outputs", outputs}};
}

Json partition_json(const Partition& partition) {
  Json steps = Json::array();
  for (const PartitionStep& step : partition.steps) steps.push_back(step_json(step));
  return {{"steps", steps},
          {"aliases", partition.aliases},
          {"written", partition.written},
          {"left", nodes_json(partition.left)},
          {"summary", summarise(partition)}};
}

Json backend_json(const BackendEntry& entry) {
  Json json = {{"name", entry.name}, {"usable", false}, {"fingerprint", ""}, {"problem", ""}};
  try {
    json["fingerprint"] = backend_for({entry.device_type, 0}).fingerprint();
    json["usable"] = true;
  } catch (const Error& error) {
    json["problem"] = error.what();
  }
  return json;
}

}  // namespace

std::string engine_report(const Engine& engine) {
  const Blueprint& blueprint = engine.blueprint();
  const Plan& plan = engine.plan();
  Json report = {{"kind", "engine"},
                 {"backend", backend_name_of(engine)},
                 {"device", device_name(engine.device())},
                 {"fingerprint", engine.backend().fingerprint()},
                 {"tf32_conv", blueprint.precision.tf32_conv},
                 {"tf32_matmul", blueprint.precision.tf32_matmul}};
  const Json precision = Json::parse(blueprint.precision_report, nullptr, /*allow_exceptions=*/false);
  report["precision"] = precision.is_object() ? precision : Json();
  add_signature(report, blueprint.graph);
  for (const auto& [fingerprint, tuned] : blueprint.plans) report["plans"].push_back(fingerprint);

  report["branches"] = plan.branches().size();
  report["groups"] = Json::array();
  for (size_t i = 0; i < plan.steps().size(); ++i) {
    if (!plan.steps()[i].kernel) continue;
    const Step& step = plan.schedule().steps[i];
    const double seconds = engine.seconds_of(step);
    report["groups"].push_back({{"work", describe(step.group)},
                                {"modules", step.modules},
                                {"tactic", plan.steps()[i].tactic},
                                {"seconds", seconds > 0 ? Json(seconds) : Json()}});
    if (const auto* sized = dynamic_cast<const SizedKernel*>(plan.steps()[i].kernel.get())) {
      for (const SizedKernel::Part& part : sized->parts()) {
        report["groups"].back()["tactics_by_size"].push_back({{"sizes", part.extents}, {"tactic", part.tactic}});
      }
    }
  }
  add_buffers(report, blueprint.graph, plan);

  const Runner::Usage usage = engine.runner().usage();
  report["memory"] = {{"weight_bytes", plan.constant_bytes()},
                      {"state_bytes", usage.state_bytes},
                      {"arena_bytes", plan.bind(blueprint.graph.size_hints()).arena_bytes()},
                      {"contexts", usage.contexts},
                      {"context_bytes", usage.context_bytes}};
  return text_of(report);
}

std::string partition_report(const Partition& partition) { return text_of(partition_json(partition)); }

std::string partition_report(const Partition& partition, const std::vector<std::string>& engine_reports) {
  Json report = partition_json(partition);
  report.update({{"kind", "partition"}, {"engines", Json::array()}});
  for (const std::string& engine : engine_reports) report["engines"].push_back(Json::parse(engine));
  return text_of(report);
}

std::string program_report(const aten::Program& program, const PartitionOptions& options) {
  const Partition parts = partition(program, options);
  Json report = {
      {"kind", "program"}, {"unsupported", nodes_json(unsupported(program))}, {"partition", partition_json(parts)}};
  if (parts.steps.empty()) {
    add_signature(report, lower(program));
  } else {
    // The outputs' types come from lowering.
    report["inputs"] = report["outputs"] = report["state"] = Json::array();
    for (const aten::Input& input : program.inputs) {
      if (!input.constant)
        report["inputs"].push_back(tensor_json(input.name, input.dtype, input.shape, program.symbols));
    }
    add_sizes(report, program.symbols, program.guards);
  }
  std::map<std::string, int> counts;
  count_operators(program.body, counts);
  report["operators"] = counts;
  return text_of(report);
}

std::string doctor_report() {
  Json report = {{"version", cupola_version()},
                 {"library", to_utf8(own_binary_path())},
                 {"threads", thread_count()},
                 {"default_device", device_name(choose_device("auto", ""))},
                 {"cache", {{"directory", to_utf8(cache_directory())}, {"limit_bytes", cache_limit()}}},
                 {"findings", Json::array()}};
  for (const BackendEntry& entry : backend_table()) report["backends"].push_back(backend_json(entry));
  std::vector<Finding> findings = cuda::diagnose();
  const Finding& found = findings.emplace_back(tensorrt::diagnose());
  Json on_gpu = backend_json(backend_entry({CUPOLA_DEVICE_CUDA, 0}));
  on_gpu["name"] = kTensorRt;
  if (!found.usable) on_gpu.update({{"usable", false}, {"problem", found.problem}});
  on_gpu["fingerprint"] = on_gpu["usable"] == true ? "TensorRT " + found.version : "";
  report["backends"].push_back(std::move(on_gpu));
  findings.push_back(library_finding("oneDNN", /*required=*/false, cpu::onednn::library_info));
  for (const Finding& finding : findings) {
    report["findings"].push_back({{"name", finding.name},
                                  {"usable", finding.usable},
                                  {"required", finding.required},
                                  {"version", finding.version},
                                  {"path", finding.path},
                                  {"problem", finding.problem}});
  }
  return text_of(report);
}

}  // namespace cupola::api
