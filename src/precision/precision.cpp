#include "precision/precision.hpp"

#include <algorithm>
#include <charconv>

#include "ir/error.hpp"
#include "passes/rewriter.hpp"
#include "platform/log.hpp"
#include "precision/batches.hpp"
#include "precision/calibrate.hpp"
#include "precision/nan_checks.hpp"
#include "precision/own_scales.hpp"
#include "precision/recipe.hpp"

namespace cupola::precision {
namespace {

constexpr double kDefaultBudget = 0.1;

std::optional<double> number_of(const Settings& settings, std::string_view name) {
  const std::string text = settings.json(name);
  double number = 0;
  const bool is_null = std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc();
  return is_null ? std::nullopt : std::optional(number);
}

bool multiplies_in(const Graph& graph, bool (*is_type)(DType)) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return (node.prim == Prim::MatMul || node.prim == Prim::Conv || node.prim == Prim::Attention) &&
           is_type(node.dtype);
  });
}

std::optional<DType> autocast_type(const Graph& graph, const Settings& settings, const std::vector<DType>& enabled) {
  if (!multiplies_in(graph, [](DType dtype) { return dtype == DType::F32; })) return std::nullopt;
  const bool is_asked = settings.flag("enable_autocast");
  const std::optional<DType> named = dtype_named(settings.text("autocast_low_precision_type"));
  if (is_asked && named) return named;
  // A model that has 16-bit products has chosen its float32 ones.
  if (!is_asked && multiplies_in(graph, is_half)) return std::nullopt;
  for (const DType low : {DType::F16, DType::BF16}) {
    if (std::ranges::count(enabled, low) > 0) return low;
  }
  return is_asked ? std::optional(DType::F16) : std::nullopt;
}

Goal goal_of(const Graph& graph, const Settings& settings) {
  std::vector<DType> enabled;
  for (const std::string& name : settings.list("enabled_precisions")) enabled.push_back(*dtype_named(name));
  Goal goal{autocast_type(graph, settings, enabled)};
  const auto choose = [&](WeightFormat format) {
    if (goal.format != WeightFormat::Float) {
      fail(ErrorKind::InvalidArgument, "choose one of int8, float8_e4m3fn and weight_precision: they do not combine");
    }
    goal.format = format;
  };
  if (std::ranges::any_of(enabled, [](DType dtype) { return is_quantised(dtype) && is_integer(dtype); })) {
    choose(WeightFormat::Int8);
  }
  if (std::ranges::count(enabled, DType::F8E4M3) > 0) choose(WeightFormat::Fp8);
  if (const std::optional<WeightFormat> weights = weight_format_named(settings.text("weight_precision"))) {
    choose(*weights);
    goal.weights_only = true;
  }
  return goal;
}

void require_support(const Goal& goal, Device device) {
  const Target target = backend_for(device).target();
  const bool is_fp8 = goal.format == WeightFormat::Fp8;
  if (is_fp8 && same_device(device, kHost)) {
    log(LogLevel::Warning,
        "the CPU has no FP8 instructions: it rounds as a GPU would, and is no faster than in float32");
  }
  if (goal.format == WeightFormat::Float || goal.weights_only ||
      (is_fp8 ? target.multiplies_fp8 : target.multiplies_int8))
    return;
  fail(ErrorKind::Unavailable, "{} cannot multiply in {}; {}", device_name(device), name_of(goal.format),
       is_fp8 ? "that needs a GPU of compute capability 8.9 or later" : "use float16");
}

void warn_of_what_has_no_effect(const Graph& graph, const Settings& settings) {
  const auto is_low = [](const std::string& name) { return is_half(*dtype_named(name)); };
  if (settings.flag("enable_autocast") || std::ranges::any_of(settings.list("enabled_precisions"), is_low)) {
    if (!multiplies_in(graph, [](DType dtype) { return dtype == DType::F64; })) return;
    log(LogLevel::Warning, "the model multiplies in float64, which is not lowered: convert it to float32 first");
  } else if (!settings.calibration.empty() || !settings.text("calibration_cache_file").empty()) {
    log(LogLevel::Warning, "the model keeps its own types: calibration has no use unless a lower precision is enabled");
  }
}

class Lowering {
 public:
  Lowering(const Graph& original, const Goal& goal, const Bench& bench)
      : original_(original),
        settings_(bench.settings),
        bench_(bench),
        cache_(path_from_utf8(settings_.text("calibration_cache_file"))),
        stated_budget_(number_of(settings_, "accuracy_budget")),
        report_{goal, stated_budget_.value_or(kDefaultBudget)},
        calibration_(fit_batches(original, settings_.calibration, "calibration batch")),
        graph_(without_dead_nodes(original)) {
    if (calibration_.empty() && !settings_.calibration.empty()) {
      fail(ErrorKind::InvalidArgument, "the calibration data is empty: its batches hold no samples");
    }
    data_ = calibration_.empty() ? fit_batches(original, settings_.examples, "example") : calibration_;
    recipe_.goal = goal.name();
    if (!cache_.empty()) open_cache();
  }

  void run(Blueprint& blueprint) {
    const Goal& goal = report_.goal;
    if (goal.format == WeightFormat::Int8 && !goal.weights_only) graph_ = recognise_own_scales(graph_);
    bench_.witness = [this](const Trial& trial) {
      const bool is_needed = stated_budget_ || report_.goal.format != WeightFormat::Float;
      if (is_needed && !data_.empty()) judge_.emplace(trial, output_count(original_), judged_data());
    };
    if (goal.autocast) cast_to_halves();
    if (goal.format != WeightFormat::Float) narrow_layers();
    // Overflow is judged above, so 16 bits answer to a budget only where the user states one.
    if (!recipe_.is_measured && stated_budget_ && !data_.empty()) {
      recipe_.outcome.error = judge().error_of(Trial(graph_, bench_));
      recipe_.is_measured = true;
    }
    if (recipe_.is_measured && recipe_.outcome.error > report_.budget) {
      fail(ErrorKind::InvalidArgument,
           "in {} the error is {:.3g}, and no layer is left to raise; accuracy_budget is {}",
           goal.autocast ? name_of(*goal.autocast) : goal.name(), recipe_.outcome.error, report_.budget);
    }
    if (!cache_.empty() && (!cached_ || !calibration_.empty()) && !data_.empty()) write_recipe(recipe_, cache_);

    const bool raised = std::ranges::count(recipe_.outcome.narrow, false) > 0;
    log(raised ? LogLevel::Warning : LogLevel::Info, summary_of(report_, recipe_));
    blueprint.precision_report = report_json(report_, recipe_);
    graph_.assertions = original_.assertions;
    graph_.alternatives = original_.alternatives;
    refuse_lost_nans(graph_, recipe_.input_magnitudes, bench_);
    blueprint.graph = std::move(graph_);
  }

 private:
  void open_cache() {
    recipe_.model = identify(original_);
    if (!settings_.flag("use_calibration_cache") && !calibration_.empty()) return require_replaceable(cache_);
    std::error_code ignored;
    if (!std::filesystem::exists(cache_, ignored) && !calibration_.empty()) return require_replaceable(cache_);
    cached_ = read_recipe(cache_);
    if (cached_->model.weights != recipe_.model.weights) refuse_cache("is from another model, or from other weights");
    if (cached_->model.shapes == recipe_.model.shapes && cached_->model.code != recipe_.model.code) {
      refuse_cache("is from another model, with the same weights in other places or other numbers in its code");
    }
    if (cached_->goal != recipe_.goal) refuse_cache(fmt::format("is for {}, not {}", cached_->goal, recipe_.goal));
  }

  [[noreturn]] void refuse_cache(std::string_view fault) const {
    fail(ErrorKind::InvalidArgument, "the calibration cache '{}' {}. Calibrate again to replace it", to_utf8(cache_),
         fault);
  }

  void cast_to_halves() {
    graph_ = prepare_for_autocast(graph_);
    recipe_.measured_values = measured_values(graph_).size();
    if (cached_) {
      if (cached_->measured_values != recipe_.measured_values) refuse_cache("is from a model with other operators");
      recipe_.misfits = cached_->misfits;
    } else if (report_.goal.autocast == DType::F16) {  // bfloat16 has the range of float32
      if (data_.empty()) {
        log(LogLevel::Warning,
            "with no example inputs or calibration data, overflow in float16 is judged from the model's structure "
            "alone");
      }
      const double threshold = std::min(*number_of(settings_, "autocast_max_output_threshold"), 65504.0);
      recipe_.misfits = find_misfits(graph_, threshold, data_, bench_);
    }
    graph_ = autocast(graph_, *report_.goal.autocast, recipe_.misfits, report_.kept);
    bench_.witness = [](const Trial& /*no longer of the original*/) {};
  }

  std::vector<Batch> judged_data() const {
    const bool sets_ranges = report_.goal.format != WeightFormat::Float && !report_.goal.weights_only;
    return sets_ranges ? split_for_judging(data_).judging : data_;
  }

  const Judge& judge() {
    if (!judge_) judge_.emplace(Trial(original_, bench_), output_count(original_), judged_data());
    return *judge_;
  }

  // Those that the model does not round itself.
  std::vector<Layer> open_layers() {
    const Goal& goal = report_.goal;
    std::vector<Layer> layers = find_layers(graph_, goal.format, goal.weights_only);
    for (Layer& layer : layers) {
      for (std::string& module : layer.modules) module = unmarked(module);
      if (!layer.has_own_scales || !has_rounded_weights(graph_, layer.products[0])) continue;
      report_.own_scales.insert(report_.own_scales.end(), layer.modules.begin(), layer.modules.end());
    }
    const bool has_own = std::ranges::any_of(layers, &Layer::has_own_scales);
    if (has_own && calibration_.empty() && !cached_) return {};
    std::erase_if(layers, [&](const Layer& layer) {
      const auto is_excluded = [&](NodeId product) { return graph_[product].module.ends_with(kExcludedMark); };
      return layer.has_own_scales || std::ranges::any_of(layer.products, is_excluded);
    });
    return layers;
  }

  Calibration scales_for(const std::vector<Layer>& layers) const {
    const Goal& goal = report_.goal;
    if (cached_ && cached_->modules != recipe_.modules) refuse_cache("is from a model with other layers");
    if (goal.weights_only) return {};
    if (cached_) {
      for (size_t i = 0; i < layers.size(); ++i) {
        const Expr channels = layers[i].channels ? graph_[layers[i].site].shape[*layers[i].channels] : 0;
        const bool fits = i < cached_->scales.size() &&
                          (cached_->scales[i].factors.empty() || channels == std::ssize(cached_->scales[i].factors));
        if (!fits) refuse_cache("has scales that do not fit the model");
      }
      return {cached_->scales, cached_->scales};
    }
    if (calibration_.empty()) {
      fail(ErrorKind::InvalidArgument,
           "{} needs the range of each activation, and there is neither calibration data nor a calibration cache{}. "
           "Pass a calibrator, or set weight_precision to narrow only the weights",
           name_of(goal.format), goal.format == WeightFormat::Int8 ? ", nor has the model scales of its own" : "");
    }
    const auto is_zeros = [](const Tensor& x) {
      return is_float(x.dtype) && std::ranges::all_of(as_floats(x), [](float value) { return value == 0; });
    };
    if (std::ranges::all_of(
            calibration_, [&](const Batch& batch) { return !batch.empty() && std::ranges::all_of(batch, is_zeros); })) {
      fail(ErrorKind::InvalidArgument, "the calibration data holds only zeros, which give no range: use real samples");
    }
    const RangeRule rule{settings_.text("calibration_algorithm"), *number_of(settings_, "calibration_percentile")};
    return calibrate(graph_, layers, goal.format, rule, split_for_judging(calibration_), bench_);
  }

  void narrow_layers() {
    const std::vector<Layer> layers = open_layers();
    if (layers.empty()) {
      if (!report_.own_scales.empty()) return;
      return log(LogLevel::Warning, fmt::format("no layer of the model can be in {}: that takes constant weights of 32 "
                                                "or 16 bits, in multiples of {} channels",
                                                name_of(report_.goal.format),
                                                report_.goal.format == WeightFormat::Int4 ? kWeightGroup : 16));
    }
    for (const Layer& layer : layers) recipe_.modules.push_back(layer.modules);
    const auto [scales, judged_scales] = scales_for(layers);
    const Marking marking{report_.goal.format, scales, bench_.for_onnx};
    recipe_.scales = scales;
    recipe_.input_magnitudes =
        calibration_.empty() && cached_ ? cached_->input_magnitudes : input_magnitudes(calibration_);
    recipe_.is_measured = true;
    if (cached_ && calibration_.empty()) {
      if (cached_->outcome.error > report_.budget) {
        refuse_cache(fmt::format("has an error of {:.3g}, above the accuracy_budget of {}", cached_->outcome.error,
                                 report_.budget));
      }
      recipe_.outcome = cached_->outcome;
    } else if (!data_.empty()) {
      // The judged ranges show what new data loses at their ends, and the engine's own what their width costs.
      std::vector<Marking> markings = {{report_.goal.format, judged_scales, bench_.for_onnx}};
      if (scales != judged_scales) markings.push_back(marking);
      recipe_.outcome = fit_budget(graph_, layers, markings, report_.budget, judge(), bench_);
    } else {
      fail(ErrorKind::InvalidArgument,
           "{} need example inputs, calibration data or a calibration cache, to measure what they cost",
           Goal{{}, report_.goal.format, true}.name());
    }
    graph_ = mark_layers(graph_, layers, marking, recipe_.outcome.narrow);
  }

  const Graph& original_;
  const Settings& settings_;
  Bench bench_;
  std::optional<Judge> judge_;
  std::filesystem::path cache_;
  std::optional<double> stated_budget_;
  Report report_;
  std::vector<Batch> calibration_, data_;  // the second is the first, or else the examples
  Graph graph_;
  std::optional<Recipe> cached_;
  Recipe recipe_;
};

}  // namespace

void lower_precision(Blueprint& blueprint, const Settings& settings, const Progress& progress, bool for_onnx) {
  const Goal goal = goal_of(blueprint.graph, settings);
  if (goal.autocast || goal.format != WeightFormat::Float) {
    const Bench bench{settings, progress, choose_device(settings.text("backend"), settings.text("device")), for_onnx};
    require_support(goal, bench.device);
    const Graph original = blueprint.graph;
    Lowering(original, goal, bench).run(blueprint);
  } else {
    warn_of_what_has_no_effect(blueprint.graph, settings);
  }
  for (Node& node : blueprint.graph.nodes) {
    if (node.module.ends_with(kExcludedMark)) node.module.resize(node.module.size() - kExcludedMark.size());
  }
}

}  // namespace cupola::precision
