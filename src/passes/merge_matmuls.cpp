#include <algorithm>
#include <map>
#include <set>

#include "passes/linear.hpp"
#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// The whole merged result is alive from its first use to its last, so there is a limit to what is worth joining.
constexpr size_t kMostSiblings = 4;

struct Sibling {
  NodeRef product;
  NodeRef result;  // the product, or its sum with the bias
  const ConstantAttr* bias = nullptr;
  NodeId gate = kNoNode;  // where it meets another matmul's result, if nothing else uses it
};

struct Family {
  std::vector<Sibling> siblings;
  Value merged;
};

class SiblingFinder {
 public:
  SiblingFinder(const Graph& graph, bool gates) : graph_(graph), users_(users_of(graph)), gates_(gates) {}

  std::optional<Sibling> as_sibling(NodeRef product) const {
    if (!product.is(Prim::MatMul) || !has_constant_weight(product)) return std::nullopt;
    Sibling sibling{product, product};
    const std::vector<NodeId>& users = users_[product.id()];
    if (users.size() == 1 && users[0] != kNoNode && NodeRef(graph_, users[0]).is(Op::Add)) {
      const NodeRef sum(graph_, users[0]), term = sum.input(1);
      const Expr columns = product->shape[2];
      if (term.source().constant() && element_count(term.source()->shape) == columns &&
          term.position() == Expr::axis(2, columns)) {
        sibling = {product, sum, term.source().constant()};
      }
    }
    if (is_stored(sibling.result)) return sibling;
    if (gates_ && exact_div(product->shape[2], 4)) sibling.gate = meeting_point(sibling.result);
    return sibling.gate != kNoNode ? std::optional(sibling) : std::nullopt;
  }

 private:
  // The first node at which x, after any activation, is combined with something that is not a constant.
  NodeId meeting_point(NodeRef x) const {
    std::set<NodeId> passed = {x.id()}, next(users_[x.id()].begin(), users_[x.id()].end());
    while (!next.empty() && *next.begin() != kNoNode) {
      const NodeRef node(graph_, next.extract(next.begin()).value());
      if (!node.is_elementwise() || element_count(node->shape) != element_count(x->shape)) break;
      const bool meets = std::ranges::any_of(node->inputs, [&](NodeId id) {
        const NodeRef source = NodeRef(graph_, id).source();
        return !passed.contains(id) && !source.is(Prim::Fill) && !source.is(Prim::Constant);
      });
      if (meets) return next.empty() ? node.id() : kNoNode;
      passed.insert(node.id());
      next.insert(users_[node.id()].begin(), users_[node.id()].end());
    }
    return kNoNode;
  }

  // False where the matmul's own kernel can do what comes next, such as an activation. After a merge that would take
  // another kernel.
  bool is_stored(NodeRef x) const {
    return std::ranges::any_of(users_[x.id()], [&](NodeId id) {
      if (id == kNoNode) return false;
      const NodeRef user(graph_, id);
      if (user.is(Prim::Pointwise)) {
        return std::ranges::any_of(users_[id],
                                   [&](NodeId next) { return next != kNoNode && graph_[next].prim == Prim::Reduce; });
      }
      if (user.is(Prim::Concat)) return false;
      return !user.is_elementwise() || element_count(user->shape) != element_count(x->shape) || is_stored(user);
    });
  }

  const Graph& graph_;
  std::vector<std::vector<NodeId>> users_;
  bool gates_;
};

Value merge(Rewriter& rewriter, const std::vector<Sibling>& siblings) {
  Builder& builder = rewriter.builder();
  std::vector<Value> weights, biases;
  for (const Sibling& sibling : siblings) {
    const ConstantAttr& weight = *sibling.product.input(1).constant();
    const Shape columns{sibling.product->shape[2]};
    weights.push_back(builder.constant(weight.tensor, weight.name));
    biases.push_back(sibling.bias ? reshape(builder.constant(sibling.bias->tensor, sibling.bias->name), columns)
                                  : builder.fill(weight.tensor.dtype, columns, 0.0));
  }
  const Value product = matmul(rewriter[siblings[0].product.input(0)], concat(weights, 1));
  return std::ranges::any_of(siblings, &Sibling::bias) ? product + concat(biases, 0) : product;
}

}  // namespace

Graph merge_matmuls(const Graph& graph, const Target& target) {
  const SiblingFinder finder(graph, target.pairs_columns);
  std::vector<Family> families;
  std::map<std::pair<NodeId, NodeId>, size_t> family_of_input;  // and of the gate
  std::map<NodeId, size_t> family_of_result;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const std::optional<Sibling> sibling = finder.as_sibling({graph, id});
    if (!sibling) continue;
    size_t& family = family_of_input.try_emplace({graph[id].inputs[0], sibling->gate}, families.size()).first->second;
    if (family == families.size() || families[family].siblings.size() == kMostSiblings) {
      family = families.size();
      families.emplace_back();
    }
    families[family].siblings.push_back(*sibling);
    family_of_result[sibling->result.id()] = family;
  }

  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeRef old) -> Value {
    const auto entry = family_of_result.find(old.id());
    if (entry == family_of_result.end() || families[entry->second].siblings.size() < 2) return {};
    auto& [siblings, merged] = families[entry->second];
    if (!merged) merged = merge(rewriter, siblings);
    Expr start = 0;
    for (auto sibling = siblings.begin(); sibling->result.id() != old.id(); ++sibling) {
      start = start + sibling->product->shape[2];
    }
    return slice(merged, 2, start, old->shape[2]);
  });
}

}  // namespace cupola
