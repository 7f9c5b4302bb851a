#include "precision/recipe.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <ostream>
#include <set>

#include "ir/error.hpp"
#include "platform/cache.hpp"
#include "platform/files.hpp"
#include "platform/json.hpp"
#include "precision/row_patterns.hpp"

namespace cupola::precision {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kKind = "cupola calibration cache";
constexpr int kVersion = 1;

std::string text_of(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

// JSON has no infinity.
double bounded(double error) { return std::min(error, 1e30); }

Scales read_scales(const Json& json) {
  const Scales scales{json.at("factors"), json.at("low"), json.at("high")};
  const auto is_factor = [](float factor) { return factor >= 1 && factor <= kLargestStoredFactor; };
  if (!std::ranges::all_of(scales.factors, is_factor) || !std::isfinite(scales.high - scales.low)) {
    fail(ErrorKind::BadFile, "a scale is out of range");
  }
  return scales;
}

bool is_utf16(std::string_view text) { return text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"); }

Recipe parse_recipe(std::string_view text) {
  if (text.empty()) fail(ErrorKind::BadFile, "it is damaged: the file is empty");
  if (text.starts_with("TRT-")) fail(ErrorKind::BadFile, "it is TensorRT's, whose tensor names mean nothing here");
  if (is_utf16(text)) fail(ErrorKind::BadFile, "it has been saved as UTF-16, and must be UTF-8");
  const Json json = parse_json(text);
  if (json.at("kind") != kKind) fail(ErrorKind::BadFile, "it is another kind of file");
  if (json.at("version") != kVersion) fail(ErrorKind::BadFile, "another version of Cupola wrote it");
  const Identity model{json.at("model"), json.value("code", ""), json.value("shapes", "")};
  Recipe recipe{model, json.at("precision"), json.at("measured_values")};
  for (const Json& misfit : json.at("misfits")) {
    if (misfit.at(0).get<size_t>() >= recipe.measured_values) fail(ErrorKind::BadFile, "a value does not exist");
    recipe.misfits[misfit.at(0).get<size_t>()] = misfit.at(1);
  }
  for (const Json& layer : json.at("layers")) {
    recipe.modules.push_back(layer.at("modules"));
    recipe.outcome.narrow.push_back(layer.at("narrow"));
    if (layer.contains("low")) recipe.scales.push_back(read_scales(layer));
    if (layer.contains("sensitivity")) recipe.outcome.sensitivities.push_back(layer.at("sensitivity"));
  }
  for (const size_t count : {recipe.scales.size(), recipe.outcome.sensitivities.size()}) {
    if (count != 0 && count != recipe.modules.size()) fail(ErrorKind::BadFile, "a layer lacks a field");
  }
  recipe.input_magnitudes = json.value("input_magnitudes", std::vector<double>());
  recipe.is_measured = !json.at("error").is_null();
  if (!recipe.is_measured && !recipe.modules.empty()) fail(ErrorKind::BadFile, "it does not state its error");
  if (recipe.is_measured) recipe.outcome.error = json.at("error");
  return recipe;
}

std::string fault_of(const std::exception& error, std::string_view text) {
  if (dynamic_cast<const Error*>(&error) != nullptr) return error.what();
  if (text.find(kKind) == std::string_view::npos) return "it is damaged, or is another kind of file";
  if (const auto* syntax = dynamic_cast<const Json::parse_error*>(&error)) {
    return fmt::format("it is damaged: it stops being JSON at byte {}", syntax->byte);
  }
  return "it is damaged: a field is missing, or has the wrong type";
}

std::vector<std::string> modules_that_are(bool narrow, const Recipe& recipe) {
  std::vector<size_t> layers;
  for (size_t i = 0; i < recipe.modules.size(); ++i) {
    if (recipe.outcome.narrow[i] == narrow) layers.push_back(i);
  }
  if (!narrow && !recipe.outcome.sensitivities.empty()) {
    std::ranges::stable_sort(layers, std::greater(), [&](size_t i) { return recipe.outcome.sensitivities[i]; });
  }
  std::vector<std::string> modules;
  for (const size_t i : layers) modules.insert(modules.end(), recipe.modules[i].begin(), recipe.modules[i].end());
  return modules;
}

std::string listed(const std::vector<std::string>& modules) {
  constexpr size_t kMostNamed = 12;
  std::vector<std::string> names;
  for (const std::string& module : std::span(modules).first(std::min(modules.size(), kMostNamed))) {
    names.push_back(module.empty() ? "the model itself" : module);
  }
  const std::string rest = modules.size() > kMostNamed ? fmt::format(" and {} more", modules.size() - kMostNamed) : "";
  return fmt::format("{}{}", fmt::join(names, ", "), rest);
}

std::string shapes_but_the_batch(const Graph& graph) {
  std::string text;
  for (const GraphInput& input : graph.inputs) {
    const Shape& shape = graph[input.node].shape;
    text += to_string(std::span(shape).subspan(shape.empty() ? 0 : 1));
  }
  return text;
}

}  // namespace

std::string Goal::name() const {
  std::vector<std::string> parts;
  if (autocast) parts.emplace_back(name_of(*autocast));
  if (format != WeightFormat::Float)
    parts.push_back(fmt::format("{}{}", name_of(format), weights_only ? " weights" : ""));
  return fmt::format("{}", fmt::join(parts, " and "));
}

// Weights and activation functions are the same for every batch size and device, which the other nodes are not.
Identity identify(const Graph& graph) {
  using enum Op;
  const auto hash_all = [](const auto& texts) { return hash_text(fmt::format("{}", fmt::join(texts, ""))); };
  std::set<std::string> weights, code;
  std::map<NodeId, std::string> hashes;
  std::map<Op, int> activations{{Max, 0}, {Min, 0}, {Tanh, 0}, {Sigmoid, 0}, {Gelu, 0}, {Erf, 0}};
  for (NodeId id = 0; id < graph.size(); ++id) {
    const NodeRef x(graph, id);
    if (!is_float(x->dtype)) continue;
    if (x.is(Prim::Pointwise) && activations.contains(x->as<Op>())) ++activations[x->as<Op>()];
    if (const ConstantAttr* constant = x.constant(); constant != nullptr && !constant->name.empty()) {
      hashes[id] = hash_text({reinterpret_cast<const char*>(constant->tensor.data.get()), constant->tensor.bytes()});
      weights.insert(hashes[id]);
    }
    if ((x.is(Prim::MatMul) || x.is(Prim::Conv)) && hashes.contains(x.input(1).source().id())) {
      code.insert(unmarked(x->module) + hashes[x.input(1).source().id()]);
    }
    if ((!x.is(Add) && !x.is(Sub) && !x.is(Mul) && !x.is(Div)) || averaged_sum(x)) continue;
    for (const int side : {0, 1}) {
      const std::optional<double> number = x.input(side).source().fill_value();
      if (number) code.insert(fmt::format(" {:.5g}", *number));
    }
  }
  for (const auto& [op, count] : activations) weights.insert(fmt::format("{} {}", info(op).name, count));
  return {hash_all(weights), hash_all(code), shapes_but_the_batch(graph)};
}

Recipe read_recipe(const std::filesystem::path& path) {
  const MappedFile file = map_file(path);
  try {
    return parse_recipe(file.text());
  } catch (const std::exception& error) {
    fail(ErrorKind::BadFile, "cannot use the calibration cache '{}': {}. Calibrate again to replace it", to_utf8(path),
         fault_of(error, file.text()));
  }
}

void require_replaceable(const std::filesystem::path& path) {
  std::error_code ignored;
  // Calibrating can take minutes.
  if (std::filesystem::is_directory(path, ignored))
    fail(ErrorKind::BadFile, "cannot write '{}': it is a folder", to_utf8(path));
  if (path.has_parent_path() && !std::filesystem::is_directory(path.parent_path(), ignored)) {
    fail(ErrorKind::BadFile, "cannot write '{}': there is no folder '{}'", to_utf8(path), to_utf8(path.parent_path()));
  }
  if (!std::filesystem::is_regular_file(path, ignored)) return;
  const MappedFile file = map_file(path);
  const std::string_view text = file.text();
  if (text.empty() || text.starts_with("TRT-") || text.find(kKind) != std::string_view::npos) return;
  fail(ErrorKind::BadFile, "the calibration cache would replace '{}', which is another kind of file: delete it first",
       to_utf8(path));
}

void write_recipe(const Recipe& recipe, const std::filesystem::path& path) {
  Json json = {{"kind", kKind},
               {"version", kVersion},
               {"model", recipe.model.weights},
               {"code", recipe.model.code},
               {"shapes", recipe.model.shapes},
               {"precision", recipe.goal},
               {"measured_values", recipe.measured_values},
               {"misfits", recipe.misfits},
               {"input_magnitudes", recipe.input_magnitudes},
               {"error", recipe.is_measured ? Json(bounded(recipe.outcome.error)) : Json()},
               {"layers", Json::array()}};
  for (size_t i = 0; i < recipe.modules.size(); ++i) {
    Json layer = {{"modules", recipe.modules[i]}, {"narrow", bool(recipe.outcome.narrow[i])}};
    if (!recipe.scales.empty()) {
      layer.update(
          {{"factors", recipe.scales[i].factors}, {"low", recipe.scales[i].low}, {"high", recipe.scales[i].high}});
    }
    if (!recipe.outcome.sensitivities.empty()) layer["sensitivity"] = bounded(recipe.outcome.sensitivities[i]);
    json["layers"].push_back(std::move(layer));
  }
  write_atomically(path, [&](std::ostream& out) { out << text_of(json) << '\n'; });
}

std::string report_json(const Report& report, const Recipe& recipe) {
  Json json = {{"precision", report.goal.name()},
               {"budget", report.budget},
               {"error", recipe.is_measured ? Json(bounded(recipe.outcome.error)) : Json()},
               {"narrow", modules_that_are(true, recipe)},
               {"raised", modules_that_are(false, recipe)},
               {"own_scales", report.own_scales},
               {"sensitivity", Json::object()},
               {"float32", Json::array()},
               {"summary", summary_of(report, recipe)}};
  for (size_t i = 0; i < recipe.outcome.sensitivities.size(); ++i) {
    for (const std::string& module : recipe.modules[i]) {
      json["sensitivity"][module] =
          std::max(json["sensitivity"].value(module, 0.0), bounded(recipe.outcome.sensitivities[i]));
    }
  }
  for (const auto& [module, reason, largest] : report.kept) {
    json["float32"].push_back({{"module", module}, {"reason", reason}, {"largest", largest}});
  }
  return text_of(json);
}

std::string summary_of(const Report& report, const Recipe& recipe) {
  std::string text = fmt::format("The model runs in {}.", report.goal.name());
  const std::vector<std::string> raised = modules_that_are(false, recipe);
  if (report.goal.format != WeightFormat::Float) {
    const size_t narrow = modules_that_are(true, recipe).size() + report.own_scales.size();
    text += fmt::format(" {} of {} layers are in {}.", narrow, narrow + raised.size(), name_of(report.goal.format));
  }
  if (recipe.is_measured)
    text += fmt::format(" The error is {:.3g}, and the budget {}.", recipe.outcome.error, report.budget);
  if (!raised.empty()) text += fmt::format(" Raised to meet it: {}.", listed(raised));
  std::vector<std::string> kept;
  for (const KeptWide& each : report.kept) kept.push_back(each.module);
  if (!kept.empty()) text += fmt::format(" Kept in float32: {}.", listed(kept));
  return text;
}

}  // namespace cupola::precision
