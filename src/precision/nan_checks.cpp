#include "precision/nan_checks.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

#include "lower/assertions.hpp"
#include "passes/match.hpp"

namespace cupola::precision {
namespace {

bool loses_nan(NodeRef x) {
  const auto* attr = std::get_if<QuantiseAttr>(&x->attr);
  return attr != nullptr && attr->values && is_integer(*attr->values) && !attr->from_model;
}

bool reads_all(NodeRef view) {
  const Shape& shape = view.source()->shape;
  const IndexMap index = view.index();
  const auto reaches_both_ends = [](const Expr& position, const Expr& size) {
    return position.range().min <= 0 && position.range().max >= size.range().max - 1;
  };
  return view.is_reshape() || (std::ranges::equal(index, shape, reaches_both_ends) &&
                               provably_less_equal(element_count(shape), element_count(view->shape)));
}

// A model may deal with NaNs itself, by choosing other values or by reading only a part.
bool passes_nan_on(NodeRef x, const std::vector<bool>& is_positional) {
  if (!is_float(x->dtype)) return false;
  if (x.is(Op::Select)) return is_positional[x->inputs[0]];  // as padding does
  if (x.is(Prim::View)) return reads_all(x);
  return !x.is(Prim::Gather) && !x.is(Prim::Scatter) && !x.is(Prim::Loop) && !x.is(Prim::Plugin) &&
         !x.is(Prim::Quantise);
}

// For each node, whether a NaN in it goes on to be lost.
std::vector<bool> leading_to_loss(const Graph& graph) {
  const std::vector<bool> is_positional = index_arithmetic(graph);
  std::vector<bool> leads(graph.nodes.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const NodeRef x(graph, id);
    if (!loses_nan(x) && !(leads[id] && passes_nan_on(x, is_positional))) continue;
    for (const NodeId input : x->inputs) leads[input] = true;
  }
  return leads;
}

Value largest_from(Value x, int first_axis) {
  std::vector<int> axes(x.rank() - first_axis);
  std::iota(axes.begin(), axes.end(), first_axis);
  return axes.empty() ? x : reduce(Op::Max, x, axes);
}

// In two steps, since a GPU gives each result of a reduction to one block.
Value has_no_nan(Value x, Sizes hints) {
  constexpr int64_t kMostParts = 4096;
  int kept = 0;
  for (int64_t parts = 1; kept + 1 < x.rank(); ++kept) {
    parts *= evaluate(x.size(kept), hints);
    if (kept > 0 && parts > kMostParts) break;
  }
  const Value largest = reshape(largest_from(largest_from(x, kept), 0), {});
  return apply(Op::Equal, {largest, largest});
}

}  // namespace

void refuse_nan_inputs(Graph& graph) {
  const std::vector<bool> leads = leading_to_loss(graph);
  std::vector<bool> unchecked(graph.nodes.size());  // it may hold a NaN of the caller's
  for (const GraphInput& input : graph.inputs) unchecked[input.node] = !input.initial_state;

  Builder builder(graph);
  std::vector<Value> conditions;
  for (NodeId id = 0; id < std::ssize(leads); ++id) {
    const Node& node = graph[id];
    const bool inherits = std::ranges::any_of(node.inputs, [&](NodeId input) -> bool { return unchecked[input]; });
    const bool may_hold = (unchecked[id] || inherits) && is_float(node.dtype) && node.prim != Prim::Quantise;
    unchecked[id] = may_hold && !leads[id];
    if (may_hold && leads[id]) conditions.push_back(has_no_nan(builder.at(id), graph.size_hints()));
  }
  if (!conditions.empty()) graph.assertions.emplace_back("an input holds a NaN, which INT8 layers cannot pass on");
  require_at_run_time(builder, conditions);
}

}  // namespace cupola::precision
