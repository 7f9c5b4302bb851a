#include <algorithm>

#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

constexpr int kQueryAxis = 1, kMaskQueryAxis = 2;

struct Queries {
  Expr first, count;
  bool operator==(const Queries&) const = default;
};

// The run of queries that a view of an attention reads.
Queries queries_of(NodeRef view) {
  const Expr query = view.index()[kQueryAxis];
  if (!depends_on(query, Atom::Kind::Axis)) return {query, 1};
  const int64_t first = std::max<int64_t>(query.range().min, 0);
  return {first, std::min(query.range().max, view.source()->shape[kQueryAxis].range().max) - first + 1};
}

// Those that all its users read, where that is at most half. Only views can say.
std::optional<Queries> wanted_queries(const Graph& graph, NodeRef attention, std::span<const NodeId> users) {
  std::optional<Queries> wanted;
  for (const NodeId user : users) {
    if (user == kNoNode || graph[user].prim != Prim::View) return std::nullopt;
    if (!provably_less_equal(1, element_count(graph[user].shape))) return std::nullopt;
    const Queries queries = queries_of({graph, user});
    if (wanted.value_or(queries) != queries) return std::nullopt;
    wanted = queries;
  }
  if (!wanted || graph.depends_on_a_count(wanted->first)) return std::nullopt;
  const Expr all = attention->shape[kQueryAxis];
  const bool is_few = wanted->count == 1 ? all != 1 : provably_less_equal(2 * wanted->count, all);
  return is_few && provably_less_equal(wanted->first + wanted->count, all) ? wanted : std::nullopt;
}

// Empty where a causal mask would no longer start at the first query.
Value with_queries(Rewriter& rewriter, NodeRef old, const Queries& queries) {
  AttentionAttr attr = old->as<AttentionAttr>();
  if (queries.first + 1 == old.input(1)->shape[1]) attr.causal = false;  // these see every key
  if (attr.causal && queries.first != 0) return {};
  const auto part = [&](int input, int axis) {
    return slice(rewriter[old.input(input)], axis, queries.first, queries.count);
  };
  return attention(part(0, kQueryAxis), rewriter[old.input(1)], rewriter[old.input(2)],
                   old->inputs.size() > 3 ? part(3, kMaskQueryAxis) : Value{}, attr);
}

}  // namespace

Graph narrow_queries(const Graph& graph) {
  const std::vector<std::vector<NodeId>> users = users_of(graph);
  std::vector<Value> narrowed(graph.nodes.size());
  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeRef old) -> Value {
    const NodeRef whole = old.is(Prim::Quantise) && users[old->inputs[0]].size() == 1 ? old.input(0) : old;
    if (whole.is(Prim::Attention)) {
      const std::optional<Queries> wanted = wanted_queries(graph, old, users[old.id()]);
      const Value few = wanted ? with_queries(rewriter, whole, *wanted) : Value{};
      narrowed[old.id()] = few && old.is(Prim::Quantise) ? quantise(few, old->as<QuantiseAttr>()) : few;
    }
    if (!old.is(Prim::View) || !narrowed[old->inputs[0]]) return {};
    IndexMap index = old.index();
    index[kQueryAxis] = index[kQueryAxis] - queries_of(old).first;
    return view(narrowed[old->inputs[0]], old->shape, index);
  });
}

}  // namespace cupola
