// One method of a model, with one set of weights, made ready to run on one device.
#pragma once

#include <functional>
#include <string>

#include "passes/target.hpp"
#include "runtime/engine_file.hpp"
#include "runtime/runner.hpp"
#include "runtime/settings.hpp"

namespace cupola {

using Progress = decltype(PlanOptions::progress);

Blueprint make_blueprint(Graph graph, const Settings& settings, std::string metadata = {});
Schedule make_schedule(const Blueprint& blueprint, const Target& target, const Progress& progress = {});

// Threads may share it.
class Engine {
 public:
  // Tunes whatever the blueprint's plans do not settle for this backend.
  Engine(Blueprint blueprint, const Settings& settings, const Progress& progress = {}, ConstantStore* shared = nullptr);
  Engine(Blueprint blueprint, const Settings& settings, const Progress& progress, Device device, Backend& backend,
         ConstantStore* shared = nullptr);

  Device device() const { return device_; }
  Backend& backend() const { return backend_; }
  const Blueprint& blueprint() const { return blueprint_; }
  const Signature& signature() const { return signature_; }
  const Plan& plan() const { return plan_; }
  Runner& runner() const { return runner_; }
  // The step's time when it was tuned, here or where the file was made; 0 where it never was.
  double seconds_of(const Step& step) const;

  void save(const std::filesystem::path& path) const;

 private:
  Engine(Blueprint blueprint, const Settings& settings, const Progress& progress, ConstantStore* shared, Device device);
  Plan make_plan(const Settings& settings, const Progress& progress, ConstantStore* shared);
  void record_plan();

  Blueprint blueprint_;
  Device device_;
  Backend& backend_;
  std::string fingerprint_;
  Signature signature_;
  Plan plan_;
  mutable Runner runner_;
};

}  // namespace cupola
