// All that was learned from data about one model. The calibration cache holds it, and the report tells it.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "precision/autocast.hpp"
#include "precision/budget.hpp"

namespace cupola::precision {

// What the settings ask for.
struct Goal {
  std::optional<DType> autocast;
  WeightFormat format = WeightFormat::Float;
  bool weights_only = false;

  std::string name() const;  // such as "float16 and int8"
};

// Hashes that tell whether a cache is from this model.
struct Identity {
  std::string weights;  // and activation functions
  // The numbers in its code, and which module has which weights. Sizes can be among those numbers, so this tells
  // models apart only where their inputs have equal `shapes`, but for the batch. A cache from version 0.2 has neither.
  std::string code, shapes;
};

struct Recipe {
  Identity model;
  std::string goal;
  size_t measured_values = 0;
  Misfits misfits;
  std::vector<std::vector<std::string>> modules;  // for each layer
  std::vector<Scales> scales;
  std::vector<double> input_magnitudes;  // a cache from version 0.2 has none
  Outcome outcome;
  bool is_measured = false;  // otherwise the outcome's error is unknown
};

Identity identify(const Graph& graph);

// Throws where the file is damaged, or is no cache of Cupola's.
Recipe read_recipe(const std::filesystem::path& path);
// Throws where a file is there that is no calibration cache, whole or damaged, or where the path has no folder.
void require_replaceable(const std::filesystem::path& path);
void write_recipe(const Recipe& recipe, const std::filesystem::path& path);

struct Report {
  Goal goal;
  double budget = 0;
  std::vector<KeptWide> kept;
  std::vector<std::string> own_scales;  // the modules that keep the model's own
};

// As docs/precision.md describes it.
std::string report_json(const Report& report, const Recipe& recipe);
std::string summary_of(const Report& report, const Recipe& recipe);

}  // namespace cupola::precision
