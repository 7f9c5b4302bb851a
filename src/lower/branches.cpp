// torch.cond. Both branches are computed, and the condition selects between their results.
#include <algorithm>

#include "lower/interpreter.hpp"

namespace cupola::lowering {
namespace {

// Makes `results` again from copies of the nodes from `first` on, whose indices are 0 unless the branch is `taken`.
// An index out of range is the only way in which a node can fail.
void disarm_indices(std::vector<Value>& results, NodeId first, Value taken) {
  Builder& builder = *taken.builder;
  const NodeId end = builder.graph().size();
  std::vector<Value> copies;
  const auto copy_of = [&](NodeId id) { return id < first ? builder.at(id) : copies[id - first]; };
  for (NodeId id = first; id < end; ++id) {
    const Node node = builder.graph()[id];
    builder.set_module(node.module);
    if (node.prim == Prim::Plugin) fail(ErrorKind::Unsupported, "its plugin would run in a branch that is not taken");
    std::vector<Value> operands;
    for (const NodeId input : node.inputs) operands.push_back(copy_of(input));
    if (node.prim == Prim::Gather || node.prim == Prim::Scatter) {
      const bool gathers = node.prim == Prim::Gather;
      for (Value& index : std::span(operands).subspan(gathers ? 1 : 2)) index = where(taken, index, 0);
      for (const Expr& position : gathers ? node.as<IndexMap>() : node.as<ScatterAttr>().index) {
        for_each_atom(position, [&](const Atom& atom) {
          if (atom.kind != Atom::Kind::Value || provably_less_equal(1, atom.a)) return;
          fail(ErrorKind::Unsupported, "a branch indexes an axis that may be empty");
        });
      }
    }
    copies.push_back(operands.empty() ? builder.at(id)
                                      : builder.add(node.prim, node.dtype, node.shape, operands, node.attr));
  }
  for (Value& result : results) result = copy_of(result.id);
}

}  // namespace

// The arguments are the condition, the two bodies and a list of their operands.
std::optional<Item> Interpreter::run_branches(const aten::Node& node, const Scope& scope) {
  Item::List arguments;
  for (const auto& [name, argument] : node.arguments) arguments.push_back(scope.evaluate(argument));
  const auto* operands = arguments.at(3).get<Item::List>();
  const Value condition = reshape(conform(flattened(element_of(builder_, arguments[0], DType::Bool)), {1}), {});

  std::array<std::vector<Value>, 2> results;
  for (size_t side = 0; side < results.size(); ++side) {
    const auto* body = arguments[1 + side].get<aten::Argument::Subgraph>();
    if (!body || !operands) fail(ErrorKind::InvalidArgument, "it needs two bodies and a list of operands");
    Scope inner{**body};
    for (size_t i = 0; i < inner.body.parameters.size(); ++i) {
      // A write would happen whichever branch is taken.
      const Item& operand = operands->at(i);
      inner.items[inner.body.parameters[i]] = operand.is_tensor() ? Item(Alias::read_only(operand.read())) : operand;
    }
    const Value taken = side == 0 ? condition : ~condition;
    const NodeId first = builder_.graph().size();
    const size_t symbols = builder_.graph().symbols.size(), asserted = assertions_.size();
    run(inner);
    if (!inner.lost.empty()) return std::nullopt;
    if (builder_.graph().symbols.size() > symbols) {
      fail(ErrorKind::Unsupported, "a size in a branch depends on the contents of a tensor");
    }
    for (const aten::Argument& result : inner.body.results) {
      const Item item = inner.evaluate(result);
      if (!item.is_tensor()) fail(ErrorKind::Unsupported, "a branch returns something that is not a tensor");
      results[side].push_back(item.read());
    }
    // Its assertions go along with its results, and hold wherever it is not taken.
    const size_t returned = results[side].size();
    for (const Value holds : std::span(assertions_).subspan(asserted)) results[side].push_back(holds | ~taken);
    disarm_indices(results[side], first, taken);
    std::ranges::copy(std::span(results[side]).subspan(returned), std::span(assertions_).subspan(asserted).begin());
    results[side].resize(returned);
  }

  builder_.set_module(node.module);
  Item::List chosen;
  for (size_t i = 0; i < results[0].size(); ++i) {
    const Value if_true = results[0][i], if_false = results[1].at(i);
    if (if_true.dtype() != if_false.dtype() || if_true.shape() != if_false.shape()) {
      fail(ErrorKind::Unsupported, "its branches give results of different types or shapes");
    }
    chosen.emplace_back(select(condition, if_true, if_false));
  }
  return chosen;
}

}  // namespace cupola::lowering
