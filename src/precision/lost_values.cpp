#include "precision/lost_values.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "passes/narrow_products.hpp"
#include "precision/constant_bounds.hpp"
#include "precision/layers.hpp"
#include "precision/row_patterns.hpp"

namespace cupola::precision {
namespace {

// An input's limit is at least 2^4 times its largest magnitude on the calibration data. 2^256 times is no limit.
constexpr int kLeastHeadroom = 4, kMostHeadroom = 256;

using Limits = std::map<NodeId, double>;  // by input

Kinds kinds_in(const Bounds& x) {
  return (x.nan ? kNan : 0) | (x.high == kInfinite ? kAbove : 0) | (x.low == -kInfinite ? kBelow : 0);
}

Bounds without(Kinds kinds, Bounds x, double limit) {
  if ((kinds & kNan) != 0) x.nan = false;
  if ((kinds & kAbove) != 0) x = {std::min(x.low, limit), std::min(x.high, limit), x.nan};
  if ((kinds & kBelow) != 0) x = {std::max(x.low, -limit), std::max(x.high, -limit), x.nan};
  return x;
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

bool is_padding(NodeRef select, const std::vector<bool>& is_positional) {
  const auto is_clamped = [](const Expr& position) {
    return depends_on(position, Atom::Kind::Min) || depends_on(position, Atom::Kind::Max);
  };
  return is_positional[select->inputs[0]] && select.input(2).is(Prim::Fill) &&
         std::ranges::any_of(select.input(1).index(), is_clamped);
}

// What in this operand gives one of the kinds `lost` in `x`. A model may deal with them itself: it may choose other
// values, read only a part, or take a function that is finite at infinity.
Kinds causes(NodeRef x, int operand, Kinds lost, const std::vector<bool>& is_positional) {
  if (lost == 0 || !is_float(x->dtype)) return 0;
  const Kinds nan = lost & kNan, of_any_sign = (lost & kInfinities) == kInfinities ? lost : nan;
  const auto through = [&](Op op) {
    if (op == Op::Add || (op == Op::Sub && operand == 0)) return lost;
    if (op == Op::Max || op == Op::Min) return lost & ~(op == Op::Max ? kBelow : kAbove);
    if (op == Op::Select) return is_padding(x, is_positional) ? lost : 0;
    return op == Op::Neg || op == Op::Sub || op == Op::Mul || (op == Op::Div && operand == 0) ? of_any_sign : nan;
  };
  switch (x->prim) {
    case Prim::Pointwise: return through(x->as<Op>());
    case Prim::Reduce: return through(x->as<ReduceAttr>().op);
    case Prim::Scan: return through(x->as<ScanAttr>().op);
    case Prim::View: return reads_all(x) ? lost : 0;
    case Prim::Cast:
    case Prim::Concat: return lost;
    // Weights of both signs make all kinds of one infinity. A mask may hide with one.
    case Prim::MatMul:
    case Prim::Conv: return nan | kInfinities;
    case Prim::Attention: return operand < 3 ? nan | kInfinities : nan | (nan != 0 ? kAbove : 0);
    default: return 0;
  }
}

// For each node, what in it reaches a calibrated layer as a value that is not finite. A norm answers for what comes
// before it.
std::vector<Kinds> leading_to_loss(const Graph& graph) {
  const std::vector<bool> is_positional = index_arithmetic(graph);
  std::vector<Kinds> lost(graph.nodes.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const NodeRef x(graph, id);
    if (as_norm(x)) continue;
    for (int i = 0; i < std::ssize(x->inputs); ++i) {
      lost[x->inputs[i]] |= is_calibrated(graph[id]) ? kAll : causes(x, i, lost[id], is_positional);
    }
  }
  return lost;
}

bool shows_every_element(NodeRef view) {
  const IndexMap index = view.index(), axes = axes_of(view->shape);
  const auto is_whole = [&](const Expr& position, const Expr& size) {
    const auto axis = std::ranges::find(axes, position) - axes.begin();
    return size == 1 || (axis < view->rank() && view->shape[axis] == size && std::ranges::count(index, position) == 1);
  };
  return view.is_reshape() || std::ranges::equal(index, view.source()->shape, is_whole);
}

// Whichever element of this operand is not finite, so is one of `x`.
bool passes_on(NodeRef x, int operand) {
  if (!is_float(x->dtype)) return false;
  if (x.is(Prim::View)) return shows_every_element(x);
  if (x.is(Prim::Reduce)) return x->as<ReduceAttr>().op == Op::Add;
  return x.is(Prim::Cast) || x.is(Prim::Concat) || x.is(Prim::MatMul) || x.is(Op::Add) || x.is(Op::Sub) ||
         x.is(Op::Mul) || x.is(Op::Neg) || (x.is(Op::Div) && operand == 0);
}

// The scores of attention that is written by hand. A check on them would keep the passes from recognising it.
std::vector<bool> attention_scores(const Graph& graph, const std::vector<bool>& constant) {
  std::vector<bool> is_score(graph.nodes.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const NodeRef x(graph, id);
    if (x.is(Prim::MatMul) && !constant[x.input(1).source().id()]) is_score[x->inputs[0]] = true;
    if (!is_score[id] || (!x.is_elementwise() && !x.is(Prim::Reduce))) continue;
    for (const NodeId input : x->inputs) is_score[input] = graph[input].prim != Prim::Input;
  }
  return is_score;
}

// The nodes whose bounds bear on a calibrated layer, in this call or a later one.
std::vector<bool> before_layers(const Graph& graph) {
  std::vector<bool> before(graph.nodes.size());
  for (const Update& update : graph.updates) before[update.node] = true;
  for (NodeId id = graph.size(); id-- > 0;) {
    if (is_calibrated(graph[id])) before[id] = true;
    for (const NodeId input : graph[id].inputs) before[input] = before[input] || before[id];
  }
  return before;
}

// For each node, whether it depends on a float input by a way that passes no calibrated layer.
std::vector<bool> following_inputs(const Graph& graph) {
  std::vector<bool> follows(graph.nodes.size());
  for (const GraphInput& input : graph.inputs) follows[input.node] = is_float(graph[input.node].dtype);
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (is_calibrated(graph[id])) continue;
    for (const NodeId input : graph[id].inputs) follows[id] = follows[id] || follows[input];
  }
  return follows;
}

// The nodes that the passes leave in F32, and that come of calibrated layers alone: a narrow product, or pointwise
// work, on the way to the next layer. What is large there is cut off, as any value outside the range is.
std::vector<bool> wide_between_layers(const Graph& graph, const std::vector<bool>& constant) {
  const std::vector<bool> leads = leading_to_quantise(graph, graph.use_counts());
  std::vector<bool> follows(graph.nodes.size()), is_wide(graph.nodes.size());
  const auto has_follower = [&](NodeId id) -> bool { return follows[id]; };
  const auto brings_nothing_else = [&](NodeId id) {
    const NodeRef source = NodeRef(graph, id).source();
    return follows[id] || constant[source.id()] || source.is(Prim::Fill) || source->dtype == DType::Bool;
  };
  for (NodeId id = 0; id < graph.size(); ++id) {
    const NodeRef x(graph, id);
    follows[id] = is_calibrated(graph[id]) ||
                  (std::ranges::any_of(x->inputs, has_follower) && std::ranges::all_of(x->inputs, brings_nothing_else));
    const bool is_widened = x.is(Prim::MatMul) || x.is(Prim::Conv)
                                ? is_calibrated(graph[x.input(0).source().id()])
                                : x.is(Prim::Pointwise) || (x.is(Prim::Cast) && x.input(0)->dtype == DType::F32);
    is_wide[id] = follows[id] && leads[id] && is_widened;
  }
  return is_wide;
}

// A check, with the nodes that it keeps finite.
struct Candidate {
  Check check;
  NodeId guarded, source;  // they differ from the check's node for a norm, as its result and what it reads
  bool shields = false;    // what follows relies on no earlier check
};

class Finder {
 public:
  Finder(const Graph& graph, Kinds harmful, const Bench& bench)
      : graph_(graph),
        harmful_(harmful),
        lost_(leading_to_loss(graph)),
        matters_(before_layers(graph)),
        constant_(constant_nodes(graph)),
        is_score_(attention_scores(graph, constant_)),
        follows_input_(following_inputs(graph)),
        // Another runtime does not widen them.
        is_wide_(bench.for_onnx ? std::vector<bool>(graph.nodes.size()) : wide_between_layers(graph, constant_)),
        measured_(measure_constants(graph, matters_, bench)),
        bounds_(graph.nodes.size()) {
    const std::vector<int> uses = graph.use_counts();
    is_rounded_.resize(graph.nodes.size());
    for (const Node& node : graph.nodes) {
      if (is_calibrated(node)) is_rounded_[node.inputs[0]] = uses[node.inputs[0]] == 1;
    }
    for (const GraphInput& input : graph.inputs) {
      const DType dtype = graph[input.node].dtype;
      first_inputs_[input.node] = !is_float(dtype)      ? finite_values(dtype)
                                  : input.initial_state ? bounds_of(*input.initial_state)
                                                        : kUnknown;
    }
  }

  std::vector<Check> run(const Limits& limits) {
    limits_ = limits;
    inputs_ = first_inputs_;
    for (int round = 0;; ++round) {
      candidates_.clear();
      for (NodeId id = 0; id < graph_.size(); ++id) {
        if (matters_[id]) visit(NodeRef(graph_, id));
      }
      if (!widen_state(round)) return needed_checks();
    }
  }

 private:
  // State holds what earlier calls left there. What keeps growing may overflow.
  bool widen_state(int round) {
    constexpr int kExactRounds = 3;
    bool has_grown = false;
    for (const Update& update : graph_.updates) {
      const GraphInput& input = graph_.inputs[update.input];
      Bounds& state = inputs_[input.node];
      const Bounds both = either(state, bounds_[update.node]);
      if (both == state) continue;
      const Bounds widest = either(both, finite_values(graph_[input.node].dtype));
      state = round < kExactRounds ? both : widest;
      has_grown = true;
    }
    return has_grown;
  }

  // The factors that balance channels are part of the rounding, and an overflow by them is cut off rightly.
  bool balances(NodeRef x) const {
    if (!x.is(Op::Mul) || !is_rounded_[x.id()]) return false;
    const Bounds& factors = bounds_[x->inputs[1]];
    return (x.input(1).is(Prim::Fill) || constant_[x.input(1).source().id()]) && factors.low >= 1 &&
           factors.high <= kLargestStoredFactor;
  }

  Bounds unchecked_bounds(NodeRef x) const {
    if (x.is(Prim::Input)) return inputs_.at(x.id());
    if (const auto found = measured_.values.find(x.id()); found != measured_.values.end()) return found->second;
    const DType held_in = is_wide_[x.id()] || x.is(Prim::Quantise) ? compute_type(x->dtype) : x->dtype;
    if (const auto found = measured_.products.find(x.id()); found != measured_.products.end()) {
      const auto& [product, weights] = found->second;
      const Bounds sums = bounds_of(NodeRef(graph_, product), bounds_, held_in, weights);
      if (product == x.id() || (sums.is_finite() && bounds_[x->inputs[0]].is_finite())) return sums;
    }
    return bounds_of(x, bounds_, held_in, std::nullopt);
  }

  void visit(NodeRef x) {
    const NodeId id = x.id();
    if (is_calibrated(graph_[id])) check(x.input(0));
    const double largest = finite_values(x->dtype).high;
    bounds_[id] = unchecked_bounds(x);
    if (balances(x)) bounds_[id] = without(~kinds_in(bounds_[x->inputs[0]]), bounds_[id], largest);
    if ((harmful_ & kNan) == 0) bounds_[id].nan = false;
    // Calibration would have failed, had a constant given what is lost.
    if (constant_[id] || x.is(Prim::Fill)) {
      bounds_[id] = without(kinds_in(bounds_[id]) & lost_[id], bounds_[id], largest);
    }
    if (!is_score_[id] || as_norm(x)) check(x);
  }

  void check(NodeRef x) {
    const NodeId id = x.id();
    if ((kinds_in(bounds_[id]) & lost_[id]) == 0) return;
    const double limit = limits_.contains(id) ? limits_.at(id) : finite_values(x->dtype).high;
    if (const std::optional<Norm> norm = as_norm(x)) {
      const Check squares{norm->squares.id(), kAll, finite_values(norm->squares->dtype).high, true, follows_input_[id]};
      candidates_.push_back({squares, id, norm->source.id()});
    } else {
      candidates_.push_back({{id, lost_[id] & harmful_, limit, false, follows_input_[id]}, id, id});
    }
    candidates_.back().shields =
        (harmful_ & ~(lost_[id] | kinds_in(bounds_[id]))) == 0 || candidates_.back().check.is_statistic;
    bounds_[id] = without(lost_[id], bounds_[id], limit);
  }

  // A later check may be sure to see the same fault, as along a residual stream, or may stand on every way to a layer.
  // An input keeps its own in the second case, as another runtime's maximum may drop a NaN on the way.
  std::vector<Check> needed_checks() const {
    std::vector<bool> is_seen(graph_.nodes.size()), reaches_layer(graph_.nodes.size());
    std::vector<const Candidate*> guard(graph_.nodes.size());
    for (const Candidate& candidate : candidates_) guard[candidate.guarded] = &candidate;
    const auto spread = [&](NodeRef x) {
      for (int i = 0; i < std::ssize(x->inputs); ++i) {
        if (is_seen[x.id()] && passes_on(x, i)) is_seen[x->inputs[i]] = true;
        if (reaches_layer[x.id()] || is_calibrated(graph_[x.id()])) reaches_layer[x->inputs[i]] = true;
      }
    };
    for (const Update& update : graph_.updates) reaches_layer[update.node] = true;
    std::vector<Check> checks;
    for (NodeId id = graph_.size(); id-- > 0;) {
      if (const Candidate* candidate = guard[id]) {
        const Check& check = candidate->check;
        const bool is_input = graph_[id].prim == Prim::Input, is_covered = is_seen[id] || is_seen[candidate->source];
        if (limits_.contains(id) || ((is_input || reaches_layer[id]) && !is_covered)) {
          checks.push_back(check);
          if (check.kinds == kAll) is_seen[check.node] = true;
        } else if (!check.is_statistic && !checks.empty()) {
          checks.back().stands_for.push_back(id);
        }
        if (candidate->shields) reaches_layer[id] = false;
      }
      spread(NodeRef(graph_, id));
    }
    std::ranges::reverse(checks);
    return checks;
  }

  const Graph& graph_;
  Kinds harmful_;
  std::vector<Kinds> lost_;
  std::vector<bool> matters_, constant_, is_score_, follows_input_, is_wide_, is_rounded_;
  ConstantBounds measured_;
  Limits limits_;
  std::map<NodeId, Bounds> first_inputs_, inputs_;
  std::vector<Bounds> bounds_;  // by node
  std::vector<Candidate> candidates_;
};

Limits limits_for(const Graph& graph, std::span<const double> magnitudes, int headroom) {
  Limits limits;
  for (size_t i = 0; i < magnitudes.size(); ++i) {
    const NodeId id = graph.inputs[i].node;
    if (magnitudes[i] <= 0) continue;
    const double limit = std::exp2(std::ceil(std::log2(magnitudes[i])) + headroom);
    if (is_float(graph[id].dtype) && limit < finite_values(graph[id].dtype).high) limits[id] = limit;
  }
  return limits;
}

}  // namespace

bool is_calibrated(const Node& node) {
  const auto* attr = std::get_if<QuantiseAttr>(&node.attr);
  return attr != nullptr && attr->values && !attr->from_model;
}

// An input is read for its check anyway. Refusing one so large that it could overflow spares a check on what follows,
// which would have to be stored and read again. The limits are the highest that do that.
std::vector<Check> find_checks(const Graph& graph, Kinds harmful, std::span<const double> magnitudes,
                               const Bench& bench) {
  Finder finder(graph, harmful, bench);
  const auto cost = [&](const Limits& limits) {
    return std::ranges::count_if(finder.run(limits), [&](const Check& check) {
      return !check.is_statistic && graph[check.node].prim != Prim::Input;
    });
  };
  const auto least = cost(limits_for(graph, magnitudes, kLeastHeadroom));
  if (cost({}) <= least) return finder.run({});
  int enough = kLeastHeadroom;
  for (int step = kMostHeadroom / 2; step > 0; step /= 2) {
    if (cost(limits_for(graph, magnitudes, enough + step)) <= least) enough += step;
  }
  Limits limits = limits_for(graph, magnitudes, enough);
  for (const GraphInput& input : graph.inputs) {
    Limits fewer = limits;
    if (fewer.erase(input.node) > 0 && cost(fewer) <= least) limits = fewer;
  }
  return finder.run(limits);
}

}  // namespace cupola::precision
