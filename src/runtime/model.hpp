// A model's methods, each an engine, with the weights that they share and that a refit replaces.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/engine.hpp"
#include "runtime/weights.hpp"

namespace cupola {

// Threads may share it.
class Model {
 public:
  // What no refit changes.
  struct Method {
    explicit Method(const Engine& engine);

    std::string name, metadata;
    Graph outline;  // without the bytes of its tensors
    Signature signature;
  };

  Model(Blueprint blueprint, Settings settings, const Progress& progress = {});
  // Another model, which has these weights in place of the original's.
  Model(const Model& original, const NamedTensors& weights);

  Device device() const { return device_; }
  Backend& backend() const { return *backend_; }
  size_t method_count() const { return methods_.size(); }
  const Method& method(size_t index) const { return *methods_[index]; }
  // Every name that a refit takes, in order. A tensor has no bytes, and is absent where the model never reads it.
  const std::vector<std::pair<std::string, std::optional<Tensor>>>& weights() const { return weights_; }

  // A refit waits until this is let go, and later calls wait for the refit. So hold it briefly, and one at a time.
  std::shared_ptr<const Engine> engine(size_t method) const;
  // The same, for a call: it first raises an index error that earlier calls of the other methods have met.
  std::shared_ptr<const Engine> engine_to_run(size_t method) const;
  // Null for a model that has no state.
  std::shared_ptr<State> make_state() const;
  Blueprint blueprint() const;

  // Each call has either the old weights or the new. Where some are state, they also overwrite those in `state`.
  // A failure changes nothing.
  void refit(const NamedTensors& weights, State* state);

 private:
  using Engines = std::vector<std::unique_ptr<const Engine>>;

  std::shared_ptr<const Engines> current() const;
  std::vector<Blueprint> blueprints() const;
  std::shared_ptr<const Engines> build(std::vector<Blueprint> methods, const Progress& progress) const;
  void describe();

  Settings settings_;
  Device device_ = kHost;
  Backend* backend_ = nullptr;
  std::vector<std::unique_ptr<const Method>> methods_;
  std::vector<std::pair<std::string, std::optional<Tensor>>> weights_;

  std::mutex refit_mutex_;
  mutable std::mutex engines_mutex_;
  std::shared_ptr<const Engines> engines_;
};

}  // namespace cupola
