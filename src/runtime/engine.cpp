#include "runtime/engine.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <set>

#include "ir/error.hpp"
#include "plan/constant_store.hpp"
#include "plan/evaluate.hpp"
#include "plan/sized_kernel.hpp"
#include "platform/cache.hpp"
#include "platform/log.hpp"
#include "runtime/tensorrt_engine.hpp"

namespace cupola {
namespace {

Tuning tuning_at(int64_t optimization_level) {
  if (optimization_level == 0) return Tuning::None;
  return optimization_level < 3 ? Tuning::Groups : Tuning::Whole;
}

void log_graph(std::string_view title, const Graph& graph) {
  if (logs(LogLevel::Graph)) log(LogLevel::Graph, fmt::format("{}\n{}", title, to_string(graph)));
}

Device device_for(const Settings& settings) {
  check_tensorrt_settings(settings);
  return choose_device(settings.text("backend"), settings.text("device"));
}

std::string key_of(const Step& step) { return hash_text(to_string(step.group)); }

// An assertion on the weights alone fails here, as they are folded.
Graph optimised(const Graph& lowered, const Target& target) {
  try {
    return optimise(lowered, target, make_evaluator(backend_for(kHost)));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::IndexOutOfRange || lowered.assertions.empty()) throw;
    const std::set<std::string> messages(lowered.assertions.begin(), lowered.assertions.end());
    fail(error.kind(), "with these weights {}, or an assertion in the model fails: \"{}\"", error.what(),
         fmt::join(messages, "\" or \""));
  }
}

Schedule schedule_of(const Graph& lowered, FuseOptions options, const Target& target, const Progress& progress) {
  require_weights_unchanged(lowered);
  log_graph("the lowered graph", lowered);
  if (progress) progress("optimising", 0, 2);
  const Graph graph = optimised(lowered, target);
  log_graph("the optimised graph", graph);
  if (progress) progress("optimising", 1, 2);
  options.norm_cores = target.normalises_in_matmul;
  options.pairs = target.pairs_columns;
  options.stages = target.fuses_stages;
  options.recurrences = target.fuses_recurrences;
  options.images = target.convolves_images;
  options.waves = target.runs_side_by_side;
  Schedule schedule = fuse(graph, options);
  for (size_t i = 0; logs(LogLevel::Graph) && i < schedule.steps.size(); ++i) {
    const Group& group = schedule.steps[i].group;
    log(LogLevel::Graph, fmt::format("step {}: {}\n{}", i, describe(group), to_string(group)));
  }
  if (progress) progress("optimising", 2, 2);
  return schedule;
}

}  // namespace

Blueprint make_blueprint(Graph graph, const Settings& settings, std::string metadata) {
  const bool tf32 = !settings.flag("disable_tf32");
  return {std::move(graph),
          {tf32 && settings.flag("allow_tf32_matmul"), tf32 && settings.flag("allow_tf32_conv")},
          std::move(metadata)};
}

Schedule make_schedule(const Blueprint& blueprint, const Target& target, const Progress& progress) {
  return schedule_of(blueprint.graph, blueprint.precision, target, progress);
}

Engine::Engine(Blueprint blueprint, const Settings& settings, const Progress& progress, ConstantStore* shared)
    : Engine(std::move(blueprint), settings, progress, shared, device_for(settings)) {}

Engine::Engine(Blueprint blueprint, const Settings& settings, const Progress& progress, ConstantStore* shared,
               Device device)
    : Engine(std::move(blueprint), settings, progress, device, backend_for(device), shared) {}

Engine::Engine(Blueprint blueprint, const Settings& settings, const Progress& progress, Device device, Backend& backend,
               ConstantStore* shared)
    : blueprint_(std::move(blueprint)),
      device_(device),
      backend_(backend),
      fingerprint_(backend.fingerprint()),
      signature_(blueprint_.graph, device),
      plan_(make_plan(settings, progress, shared)),
      runner_(blueprint_.graph, plan_, signature_, backend) {
  record_plan();
}

Plan Engine::make_plan(const Settings& settings, const Progress& progress, ConstantStore* shared) {
  PlanOptions options;
  options.tuning = tuning_at(settings.count("optimization_level"));
  options.timings = static_cast<int>(settings.count("num_avg_timing_iters"));
  options.read_cache = settings.flag("reuse_cached_engines");
  options.write_cache = settings.flag("cache_built_engines");
  options.cache_directory = settings.text("engine_cache_dir");
  options.tuning_directory = settings.text("timing_cache_path");
  if (settings.json("engine_cache_size") != "null") options.cache_limit = settings.count("engine_cache_size");
  options.workspace_limit = static_cast<size_t>(settings.count("workspace_size"));
  options.progress = progress;
  ConstantStore of_branches;
  options.shared_constants = shared == nullptr && !blueprint_.graph.alternatives.empty() ? &of_branches : shared;
  if (const auto tuned = blueprint_.plans.find(fingerprint_); tuned != blueprint_.plans.end()) {
    options.choices = tuned->second.choices;
    if (const auto preload = backend_entry(device_).preload_binaries) preload(tuned->second.binaries);
  } else if (!blueprint_.plans.empty()) {
    log(LogLevel::Info, fmt::format("the engine has no plan for {}, so one is being built", fingerprint_));
  }
  if (const std::optional<Graph> around = tensorrt_graph(blueprint_, settings, device_, progress)) {
    return {fuse(*around), backend_, around->size_hints(), options};
  }
  const auto plan_for = [&](const Graph& graph) {
    options.symbols = graph.symbols;
    options.guards = graph.guards;
    Plan plan(schedule_of(graph, blueprint_.precision, backend_.target(), progress), backend_, graph.size_hints(),
              options);
    if (options.shared_constants != nullptr) options.shared_constants->forget_addresses();
    // A group that several branches have keeps one tactic, since the file holds one.
    options.choices.insert(plan.choices().begin(), plan.choices().end());
    return plan;
  };
  Plan plan = plan_for(blueprint_.graph);
  for (const Graph& other : blueprint_.graph.alternatives) plan.add_alternative(plan_for(other));
  return plan;
}

void Engine::record_plan() {
  TunedPlan& tuned = blueprint_.plans[fingerprint_];
  std::vector<const Kernel*> kernels;
  for (const Plan* plan : plan_.branches()) {
    // Older choices stay, so that weights that come back after a refit get the same kernels, and give the same bits.
    for (const auto& [group, tactic] : plan->choices()) tuned.choices[group] = tactic;
    for (size_t i = 0; i < plan->steps().size(); ++i) {
      const PlannedStep& step = plan->steps()[i];
      if (step.kernel) std::ranges::copy(kernels_in(*step.kernel), std::back_inserter(kernels));
      if (step.seconds > 0) tuned.seconds[key_of(plan->schedule().steps[i])] = step.seconds;
    }
  }
  if (const auto export_binaries = backend_entry(device_).export_binaries) tuned.binaries = export_binaries(kernels);
}

double Engine::seconds_of(const Step& step) const {
  const auto& seconds = blueprint_.plans.at(fingerprint_).seconds;
  const auto found = seconds.find(key_of(step));
  return found != seconds.end() ? found->second : 0;
}

void Engine::save(const std::filesystem::path& path) const { save_engine_file(blueprint_, path); }

}  // namespace cupola
