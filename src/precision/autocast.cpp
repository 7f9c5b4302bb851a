// Kernels compute in F32 whatever a node's type, so the types decide only what is stored and what is multiplied.
#include "precision/autocast.hpp"

#include <algorithm>
#include <cmath>

#include "passes/rewriter.hpp"

namespace cupola::precision {
namespace {

bool multiplies(NodeRef x) { return x.is(Prim::MatMul) || x.is(Prim::Conv) || x.is(Prim::Attention); }

bool is_one_of(NodeRef x, std::initializer_list<Op> ops) {
  return std::ranges::any_of(ops, [&](Op op) { return x.is(op); });
}

// Its result can be far larger or smaller than its operands, whatever the examples showed.
bool widens_range(NodeRef x, const std::vector<bool>& constant) {
  using enum Op;
  if (x.is(Mul)) return x->inputs[0] == x->inputs[1];
  if (x.is(Div)) return !constant[x.input(1).source().id()] && !x.input(1).is(Prim::Fill);
  return is_one_of(x, {Exp, Expm1, Log, Log1p, Pow, Rsqrt, Sinh, Cosh, Tan, Lgamma, Erfc});
}

// The values on the way to an angle, a position or a rounding, where every digit counts.
std::vector<bool> needing_all_digits(const Graph& graph) {
  using enum Op;
  std::vector<bool> needs(graph.nodes.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const NodeRef x(graph, id);
    const bool reads_digits =
        is_one_of(x, {Sin, Cos, Tan, Floor, Ceil, Round, Trunc, Rem}) || (x.is(Prim::Cast) && is_integer(x->dtype));
    if (!reads_digits && !(needs[id] && (x.is_elementwise() || x.is(Prim::Concat)))) continue;
    for (const NodeId input : x->inputs) needs[input] = graph[input].dtype == DType::F32;
  }
  return needs;
}

// The sums on the way to a maximum, as in a softmax, where a mask of any size may be added.
std::vector<bool> maskable_sums(const Graph& graph) {
  std::vector<bool> maskable(graph.nodes.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const NodeRef x(graph, id);
    const bool is_maximum = x.is(Prim::Reduce) && x->as<ReduceAttr>().op == Op::Max;
    if (!is_maximum && !maskable[id]) continue;
    for (const NodeId input : x->inputs) {
      const NodeRef term(graph, input);
      maskable[input] = term.is(Prim::View) || is_one_of(term, {Op::Add, Op::Sub});
    }
  }
  return maskable;
}

class Caster {
 public:
  Caster(const Graph& graph, DType low, const Misfits& misfits, std::vector<KeptWide>& kept)
      : low_(low),
        kept_(kept),
        constant_(constant_nodes(graph)),
        needs_digits_(needing_all_digits(graph)),
        is_maskable_(maskable_sums(graph)),
        is_statistic_(graph.nodes.size()),
        lowered_(graph.nodes.size()) {
    const std::vector<NodeId> values = measured_values(graph);
    for (const auto& [position, largest] : misfits) misfits_[values.at(position)] = largest;
  }

  // Each node keeps a float32 form, which is dropped unless something reads it.
  Value rewrite(Rewriter& rewriter, NodeRef old) {
    is_statistic_[old.id()] = is_statistic(old);
    if (old->dtype != DType::F32 || constant_[old.id()]) return {};
    if (old.is(Prim::View)) {
      const Value source = lowered_[old->inputs[0]];
      return source ? cast(lowered_[old.id()] = view(source, old->shape, old.index()), DType::F32) : Value{};
    }
    if (!suits_halves(old) || !fits(old)) return {};
    return cast(lowered_[old.id()] = in_halves(rewriter, old), DType::F32);
  }

 private:
  static bool is_fill(NodeRef x) { return x.is(Prim::Fill); }
  bool is_constant(NodeRef x) const { return constant_[x.source().id()] || is_fill(x); }

  std::vector<NodeRef> float_operands(NodeRef x) const {
    std::vector<NodeRef> operands;
    for (int i = 0; i < (x.is(Prim::Attention) ? 3 : std::ssize(x->inputs)); ++i) {
      if (x.input(i)->dtype == DType::F32) operands.push_back(x.input(i));
    }
    return operands;
  }

  // A sum, or what is computed from sums alone: a norm's mean and factor, or a softmax's divisor.
  bool is_statistic(NodeRef x) const {
    if (x.is(Prim::Reduce)) return x->as<ReduceAttr>().op == Op::Add || x->as<ReduceAttr>().op == Op::Mul;
    const std::vector<NodeRef> operands = float_operands(x);
    const auto holds = [&](NodeRef operand) -> bool { return is_statistic_[operand.id()]; };
    return x.is_elementwise() && std::ranges::any_of(operands, holds) &&
           std::ranges::all_of(operands, [&](NodeRef operand) { return holds(operand) || is_constant(operand); });
  }

  // Judged by structure. Products start the 16-bit values, and simple work on those carries them on.
  bool suits_halves(NodeRef x) const {
    if (needs_digits_[x.id()]) return false;
    if (multiplies(x) || x.is(Prim::Quantise)) return true;
    if (x.is(Prim::Gather) || x.is(Prim::Scatter) || x.is(Prim::Reduce)) {
      const auto* scatter = std::get_if<ScatterAttr>(&x->attr);
      return lowered_[x->inputs[0]] && !is_statistic_[x.id()] && (scatter == nullptr || !scatter->combine);
    }
    if ((!x.is(Prim::Pointwise) && !x.is(Prim::Concat)) || widens_range(x, constant_)) return false;
    const std::vector<NodeRef> operands = float_operands(x);
    const auto must_stay = [&](NodeRef operand) {
      const bool may_be_mask = is_maskable_[x.id()] && !lowered_[operand.id()];
      return is_statistic_[operand.id()] ||
             (!is_constant(operand) && (may_be_mask || widens_range(operand.source(), constant_)));
    };
    return std::ranges::any_of(operands, [&](NodeRef operand) { return bool(lowered_[operand.id()]); }) &&
           std::ranges::none_of(operands, must_stay);
  }

  // A factor stays in float32, where folding it into weights costs them no second rounding.
  bool scales_by_constant(NodeRef x) const {
    return (x.is(Op::Mul) || x.is(Op::Div)) && constant_[x.input(1).source().id()] && !is_fill(x.input(1));
  }

  // Judged by magnitudes, and by the user's wishes.
  bool fits(NodeRef x) {
    if (x->module.ends_with(kExcludedMark)) return keep(x, "excluded", 0);
    std::vector<NodeRef> values = float_operands(x);
    if (scales_by_constant(x)) values.pop_back();
    values.insert(values.begin(), x);
    for (const NodeRef value : values) {
      const auto misfit = misfits_.find(value.source().id());
      if (misfit != misfits_.end() && misfit->second >= 1) return keep(x, "overflow", misfit->second);
      // A tiny term does no harm to a sum that fits.
      const bool needs_digits = value.id() == x.id() || multiplies(x) || x.is(Op::Mul) || x.is(Op::Div);
      if (misfit != misfits_.end() && needs_digits) return keep(x, "underflow", misfit->second);
      // A number that is added or chosen becomes a value. Infinities are exact.
      const double number = std::abs(value.fill_value().value_or(0));
      if (std::isfinite(number) && std::isinf(as_double(round_to(low_, number)))) return keep(x, "overflow", number);
    }
    return true;
  }

  bool keep(NodeRef x, const char* reason, double largest) {
    const std::string module = unmarked(x->module);
    const auto known = std::ranges::find(kept_, module, &KeptWide::module);
    if (known == kept_.end()) {
      kept_.push_back({module, reason, largest});
    } else if (known->reason == reason) {
      known->largest = std::max(known->largest, largest);
    }
    return false;
  }

  // The source of a view is cast, not the view, so that all its readers share one stored copy.
  Value halved(Rewriter& rewriter, NodeRef x) {
    if (x->dtype != DType::F32) return rewriter[x];
    if (const Value known = lowered_[x.id()]) return known;
    if (const std::optional<double> number = x.fill_value()) return rewriter.builder().fill(low_, x->shape, *number);
    const NodeRef source = x.source();
    if (!provably_less_equal(element_count(source->shape), element_count(x->shape))) return cast(rewriter[x], low_);
    Value& shared = casts_[source.id()];
    if (!shared) shared = cast(rewriter[source], low_);
    return view(shared, x->shape, x.index());
  }

  Value in_halves(Rewriter& rewriter, NodeRef x) {
    if (scales_by_constant(x)) {
      return cast(apply(x->as<Op>(), {cast(halved(rewriter, x.input(0)), DType::F32), rewriter[x.input(1)]}), low_);
    }
    std::vector<Value> operands;
    for (int i = 0; i < std::ssize(x->inputs); ++i) {
      // In 16 bits a mask would overflow, or no longer swallow the scores of a row that it hides whole.
      operands.push_back(x.is(Prim::Attention) && i == 3 ? rewriter[x.input(i)] : halved(rewriter, x.input(i)));
    }
    return rewriter.builder().add(x->prim, low_, x->shape, operands, x->attr);
  }

  DType low_;
  std::vector<KeptWide>& kept_;
  std::vector<bool> constant_, needs_digits_, is_maskable_, is_statistic_;
  std::vector<Value> lowered_;  // by old node, where it is computed in 16 bits
  std::map<NodeId, Value> casts_;
  std::map<NodeId, double> misfits_;
};

}  // namespace

Graph autocast(const Graph& graph, DType low, const Misfits& misfits, std::vector<KeptWide>& kept) {
  Caster caster(graph, low, misfits, kept);
  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeRef old) { return caster.rewrite(rewriter, old); });
}

}  // namespace cupola::precision
