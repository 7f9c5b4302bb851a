#include "runtime/lowered_refit.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "ir/error.hpp"
#include "platform/log.hpp"
#include "runtime/weights.hpp"

namespace cupola {
namespace {

using Cause = const std::string*;  // the name of a weight that has changed, or null

// For each node, a changed weight that its value depends on. `in_state` is one that has reached the state.
std::vector<Cause> find_causes(const Graph& before, const Graph& after, Cause in_state) {
  std::vector<Cause> causes(after.nodes.size());
  for (size_t i = 0; i < after.inputs.size(); ++i) {
    const GraphInput& input = after.inputs[i];
    if (!input.initial_state) continue;
    const bool is_same = have_equal_values(*input.initial_state, *before.inputs[i].initial_state);
    causes[input.node] = is_same ? in_state : &input.name;
  }
  for (NodeId id = 0; id < after.size(); ++id) {
    const auto* constant = std::get_if<ConstantAttr>(&after[id].attr);
    if (constant != nullptr && !have_equal_values(constant->tensor, before[id].as<ConstantAttr>().tensor)) {
      causes[id] = &constant->name;
    }
    for (const NodeId input : after[id].inputs) {
      if (causes[id] == nullptr) causes[id] = causes[input];
    }
  }
  return causes;
}

Cause cause_in_state(std::span<const Blueprint> before, std::span<const Blueprint> after) {
  for (size_t i = 0; i < after.size(); ++i) {
    if (after[i].graph.updates.empty()) continue;
    const std::vector<Cause> causes = find_causes(before[i].graph, after[i].graph, nullptr);
    for (const Update& update : after[i].graph.updates) {
      if (causes[update.node] != nullptr) return causes[update.node];
    }
  }
  return nullptr;
}

void require_ranges_to_hold(const Graph& graph, const std::vector<Cause>& causes) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    const auto* rounding = std::get_if<QuantiseAttr>(&graph[id].attr);
    if (rounding == nullptr || !rounding->values || rounding->from_model || causes[id] == nullptr) continue;
    fail(ErrorKind::Unsupported,
         "a new '{}' changes the input of '{}', whose range was calibrated with the old weights: compile the model "
         "again, with its calibration data",
         *causes[id], graph[id].module);
  }
}

void withdraw_measurements(std::string& text) {
  nlohmann::json report = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!report.is_object() || report.contains("refitted")) return;
  const std::string precision = report.value("precision", "");
  if (precision == "bfloat16" && report["error"].is_null()) return;  // nothing was measured
  const std::string summary = fmt::format(
      "The model runs in {}. Its error and its overflows were judged with weights that a refit has replaced: compile "
      "it again to judge the new ones.",
      precision);
  log(LogLevel::Warning, summary);
  report.update({{"refitted", true}, {"error", nullptr}, {"summary", summary}});
  text = report.dump();
}

}  // namespace

void review_lowered_refit(std::span<const Blueprint> before, std::span<Blueprint> after) {
  if (std::ranges::all_of(after, &std::string::empty, &Blueprint::precision_report)) return;
  const Cause in_state = cause_in_state(before, after);
  std::vector<Blueprint*> changed;
  for (size_t i = 0; i < after.size(); ++i) {
    const std::vector<Cause> causes = find_causes(before[i].graph, after[i].graph, in_state);
    require_ranges_to_hold(after[i].graph, causes);
    if (std::ranges::any_of(causes, [](Cause cause) { return cause != nullptr; })) changed.push_back(&after[i]);
  }
  for (Blueprint* method : changed) withdraw_measurements(method->precision_report);
}

}  // namespace cupola
