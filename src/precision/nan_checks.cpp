#include "precision/nan_checks.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "lower/assertions.hpp"
#include "lower/failed_calls.hpp"
#include "lower/values.hpp"
#include "passes/passes.hpp"
#include "precision/autocast.hpp"
#include "precision/batches.hpp"
#include "precision/bounds.hpp"
#include "precision/lost_values.hpp"

namespace cupola::precision {
namespace {

Value sum_from(Value x, int first_axis) { return reduce(Op::Add, x, lowering::axis_range(first_axis, x.rank())); }

// One for each element that the check refuses, and otherwise zero. A kernel may hold a value that its type cannot.
Value faults(const Check& check, Value x) {
  x = lowering::widen(x);
  const Value zero = fill_like(x, 0.0), one = fill_like(x, 1.0), limit = fill_like(x, check.limit);
  if (check.kinds == kAll) return select(apply(Op::LessEqual, {apply(Op::Abs, {x}), limit}), zero, one);
  const Kinds signs = check.kinds & kInfinities;
  const Value size = signs == kInfinities ? apply(Op::Abs, {x}) : signs == kBelow ? -x : x;
  if (signs == 0) return select(apply(Op::Equal, {x, x}), zero, one);
  return (check.kinds & kNan) != 0 ? select(apply(Op::LessEqual, {size, limit}), zero, one)
                                   : select(apply(Op::Less, {limit, size}), one, zero);
}

// A GPU gives each result of a reduction to one block, so many elements take two steps.
Value passes(const Check& check, Value x, Sizes hints) {
  constexpr int64_t kMostParts = 4096, kFewRows = 1 << 15;
  const bool is_small = check.is_statistic && evaluate(element_count(x.shape()), hints) <= kFewRows;
  int kept = 0;
  for (int64_t parts = 1; !is_small && kept + 1 < x.rank(); ++kept) {
    parts *= evaluate(x.size(kept), hints);
    if (kept > 0 && parts > kMostParts) break;
  }
  const Value parts = sum_from(faults(check, x), kept);
  const Value total = reshape(kept > 0 ? sum_from(parts, 0) : parts, {});
  return apply(Op::Equal, {total, fill_like(total, 0.0)});
}

std::string places_of(const Graph& graph, std::span<const Check> checks) {
  constexpr size_t kMostNamed = 3;
  std::vector<std::string> places;
  const auto name = [&](NodeId id) {
    const NodeRef x = NodeRef(graph, id).source();
    const std::string module = unmarked(x->module);
    const std::string place = module.empty() ? "a value in the model" : fmt::format("a value in '{}'", module);
    if (!x.is(Prim::Input) && std::ranges::count(places, place) == 0) places.push_back(place);
  };
  for (const Check& check : checks) {
    std::for_each(check.stands_for.rbegin(), check.stands_for.rend(), name);
    name(check.node);
  }
  if (places.size() > kMostNamed) places = {"a value in the model"};
  if (std::ranges::any_of(checks, &Check::follows_input)) places.insert(places.begin(), "an input");
  return fmt::format("{}", fmt::join(places, " or "));
}

std::string message_for(const Graph& graph, std::span<const Check> checks, Kinds harmful) {
  std::string text = places_of(graph, checks);
  text += harmful == kAll ? " holds a NaN or an infinity, which INT8 layers cannot pass on"
                          : " holds an infinity, which FP8 layers cannot pass on";
  const auto is_computed = [&](const Check& check) { return graph[check.node].prim != Prim::Input; };
  if (std::ranges::any_of(checks, is_computed)) text += " (an overflow makes one too)";
  for (const GraphInput& input : graph.inputs) {
    const auto check = std::ranges::find(checks, input.node, &Check::node);
    if (check == checks.end() || check->limit == finite_values(graph[input.node].dtype).high) continue;
    text += fmt::format(", or '{}' has a magnitude above {:.5g}, which could overflow", input.name, check->limit);
  }
  return text;
}

// Checks must not keep the passes from recognising attention, nor ask for rows that nothing else reads.
Graph prepared(const Graph& graph) {
  Graph result = simplify(narrow_rows(prepare_for_autocast(graph)));
  result.assertions = graph.assertions;
  result.alternatives = graph.alternatives;
  return result;
}

}  // namespace

std::vector<double> input_magnitudes(std::span<const Batch> batches) {
  std::vector<double> magnitudes(batches.empty() ? 0 : batches[0].size());
  for (const Batch& batch : batches) {
    for (size_t i = 0; i < batch.size(); ++i) {
      if (!is_float(batch[i].dtype)) continue;
      float largest = 0;
      for (const float x : as_floats(batch[i])) largest = std::isfinite(x) ? std::max(largest, std::abs(x)) : largest;
      magnitudes[i] = std::max<double>(magnitudes[i], largest);
    }
  }
  return magnitudes;
}

void refuse_lost_nans(Graph& graph, std::span<const double> magnitudes, const Bench& bench) {
  const auto rounding = std::ranges::find_if(graph.nodes, is_calibrated);
  if (rounding == graph.nodes.end()) return;
  const Kinds harmful = is_integer(*rounding->as<QuantiseAttr>().values) ? kAll : kInfinities;
  graph = prepared(graph);
  // A cache also serves an export of the same weights that has other inputs.
  const auto is_given = [](const GraphInput& input) { return !input.initial_state; };
  if (std::ranges::count_if(graph.inputs, is_given) != std::ssize(magnitudes)) magnitudes = {};
  const std::vector<Check> checks = find_checks(graph, harmful, magnitudes, bench);
  if (checks.empty()) return;
  graph.assertions.push_back(message_for(graph, checks, harmful));
  Builder builder(graph);
  std::vector<Value> conditions;
  for (const Check& check : checks) conditions.push_back(passes(check, builder.at(check.node), graph.size_hints()));
  require_at_run_time(builder, lowering::guard_state(builder, conditions, /*checks_indices=*/false));
}

}  // namespace cupola::precision
