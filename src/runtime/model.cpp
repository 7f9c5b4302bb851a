#include "runtime/model.hpp"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "ir/error.hpp"
#include "plan/constant_store.hpp"
#include "runtime/lowered_refit.hpp"
#include "runtime/overlaps.hpp"

namespace cupola {
namespace {

Graph without_bytes(Graph graph) {
  for_each_tensor(graph, [](Tensor& tensor, const std::string& /*name*/) { tensor.data = nullptr; });
  return graph;
}

std::vector<Blueprint> methods_of(Blueprint first) {
  std::vector<Blueprint> methods = std::exchange(first.other_methods, {});
  methods.insert(methods.begin(), std::move(first));
  for (Blueprint& method : methods) {
    if (std::ranges::count(methods, method.method, &Blueprint::method) > 1) {
      fail(ErrorKind::InvalidArgument, "two methods are named '{}'", method.method);
    }
    if (method.weights.empty()) method.weights = named_constants(method.graph);
  }
  share_state(methods);
  return methods;
}

std::vector<Blueprint> with_weights(const std::vector<Blueprint>& methods, const NamedTensors& weights) {
  std::vector<Blueprint> refitted = methods;
  replace_weights(refitted, weights);
  review_lowered_refit(methods, refitted);
  return refitted;
}

// For each state input, whether its first value has been replaced.
std::vector<bool> replaced_state(const Graph& before, const Graph& after) {
  std::vector<bool> replaced;
  for (size_t i = 0; i < before.inputs.size(); ++i) {
    const std::optional<Tensor>&old = before.inputs[i].initial_state, &now = after.inputs[i].initial_state;
    if (old && now) replaced.push_back(old->data != now->data);
  }
  return replaced;
}

}  // namespace

Model::Method::Method(const Engine& engine)
    : name(engine.blueprint().method),
      metadata(engine.blueprint().metadata),
      outline(without_bytes(engine.blueprint().graph)),
      signature(outline, engine.device()) {}

Model::Model(Blueprint blueprint, Settings settings, const Progress& progress) : settings_(std::move(settings)) {
  settings_.calibration.clear();
  settings_.examples.clear();
  engines_ = build(methods_of(std::move(blueprint)), progress);
  describe();
}

Model::Model(const Model& original, const NamedTensors& weights) : settings_(original.settings_) {
  engines_ = build(with_weights(original.blueprints(), weights), {});
  describe();
}

std::shared_ptr<const Model::Engines> Model::build(std::vector<Blueprint> methods, const Progress& progress) const {
  ConstantStore store;
  ConstantStore* const shared = methods.size() > 1 ? &store : nullptr;
  auto engines = std::make_shared<Engines>();
  for (Blueprint& method : methods) {
    engines->push_back(std::make_unique<Engine>(std::move(method), settings_, progress, shared));
  }
  return engines;
}

void Model::describe() {
  device_ = engines_->front()->device();
  backend_ = &engines_->front()->backend();
  std::map<std::string, std::optional<Tensor>> weights;
  for (const auto& engine : *engines_) {
    methods_.push_back(std::make_unique<Method>(*engine));
    for (const auto& [name, weight] : engine->blueprint().weights) {
      if (!overlapping_names(name).empty()) continue;
      std::optional<Tensor>& listed = weights[name];
      if (weight.use == NamedWeight::Use::Held) listed = Tensor{weight.tensor.dtype, weight.tensor.shape, nullptr};
    }
  }
  weights_.assign(weights.begin(), weights.end());
}

std::shared_ptr<const Model::Engines> Model::current() const {
  const std::scoped_lock lock(engines_mutex_);
  return engines_;
}

std::shared_ptr<const Engine> Model::engine(size_t method) const {
  const std::shared_ptr<const Engines> engines = current();
  return {engines, (*engines)[method].get()};
}

std::shared_ptr<const Engine> Model::engine_to_run(size_t method) const {
  const std::shared_ptr<const Engines> engines = current();
  for (size_t other = 0; other < engines->size(); ++other) {
    if (other != method) (*engines)[other]->runner().raise_pending_index_error();
  }
  return {engines, (*engines)[method].get()};
}

std::shared_ptr<State> Model::make_state() const {
  if (!has_state(method(0).outline)) return nullptr;
  return std::make_shared<State>(engine(0)->blueprint().graph, *backend_);
}

std::vector<Blueprint> Model::blueprints() const {
  const std::shared_ptr<const Engines> engines = current();
  std::vector<Blueprint> methods;
  for (const auto& engine : *engines) methods.push_back(engine->blueprint());
  return methods;
}

Blueprint Model::blueprint() const {
  std::vector<Blueprint> methods = blueprints();
  Blueprint first = std::move(methods.front());
  methods.erase(methods.begin());
  first.other_methods = std::move(methods);
  return first;
}

// The passes run again on the new weights, since some look at values. Groups that come out the same keep their tactics.
void Model::refit(const NamedTensors& weights, State* state) {
  const std::scoped_lock one_at_a_time(refit_mutex_);
  // After the swap, the old ones.
  std::shared_ptr<const Engines> others = build(with_weights(blueprints(), weights), {});

  const std::scoped_lock lock(engines_mutex_);
  while (engines_.use_count() > 1) std::this_thread::sleep_for(std::chrono::microseconds(20));
  if (std::ranges::any_of(*engines_, [](const auto& engine) { return engine->runner().is_captured(); })) {
    fail(ErrorKind::Unsupported,
         "a CUDA graph has captured a call, and would go on using the old weights: refit a copy, and capture that");
  }
  for (size_t i = 0; i < others->size(); ++i) (*others)[i]->runner().take_over_from((*engines_)[i]->runner());
  const Graph& graph = others->front()->blueprint().graph;
  const std::vector<bool> replaced = replaced_state(engines_->front()->blueprint().graph, graph);
  if (state != nullptr && std::ranges::count(replaced, true) > 0) state->reset(graph, replaced);
  engines_.swap(others);
}

}  // namespace cupola
