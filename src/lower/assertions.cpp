#include "lower/assertions.hpp"

#include <algorithm>
#include <limits>
#include <vector>

namespace cupola {

// A failed assertion is an index out of range, which needs no wait for the device. Only what is used is computed, so
// one result is made to depend on that index.
void require_at_run_time(Builder& builder, std::span<const Value> conditions) {
  if (conditions.empty()) return;
  Graph& graph = builder.graph();
  Value holds = builder.fill(DType::Bool, {}, int64_t{1});
  const Value one_truth = reshape(holds, {1});
  for (const Value condition : conditions) holds = apply(Op::And, {holds, condition});
  const Value checked = gather(one_truth, {}, {Expr::value(0, 1)}, {cast(apply(Op::Not, {holds}), DType::I64)});

  std::vector<NodeId*> results;
  for (GraphOutput& output : graph.outputs) {
    if (!output.symbol) results.push_back(&output.node);
  }
  for (Update& update : graph.updates) results.push_back(&update.node);
  if (results.empty()) return;
  // A scatter that carried it would no longer write in place.
  std::ranges::stable_partition(results, [&](const NodeId* id) { return graph[*id].prim != Prim::Scatter; });
  const auto has_elements = [&](const NodeId* id) { return element_count(graph[*id].shape).range().min > 0; };
  const auto found = std::ranges::find_if(results, has_elements);
  NodeId& carrier = *(found != results.end() ? *found : results[0]);
  const Value result = builder.at(carrier);
  const Scalar spoiled =
      is_float(result.dtype()) ? Scalar(std::numeric_limits<double>::quiet_NaN()) : Scalar(int64_t{0});
  carrier = select(checked, result, fill_like(result, spoiled)).id;
}

}  // namespace cupola
