#include "passes/passes.hpp"
#include "passes/rewriter.hpp"

namespace cupola {
namespace {

// A larger constant is no scale, and a scaled copy of it would take memory.
constexpr int64_t kMostElements = 1 << 16;

bool is_constant(NodeRef x) {
  const ConstantAttr* constant = x.source().constant();
  return x.is(Prim::Fill) || (constant != nullptr && constant->tensor.count() <= kMostElements);
}

bool is_positive(NodeRef constant) {
  if (const std::optional<double> value = constant.fill_value()) return *value > 0;
  const Tensor& tensor = constant.source().constant()->tensor;
  for (int64_t i = 0; i < tensor.count(); ++i) {
    if (!(as_double(tensor.at(i)) > 0)) return false;
  }
  return true;
}

// Rebuilds the expression under one Saturate, with each factor moved down to a constant that can take it.
class Folder {
 public:
  Folder(Rewriter& rewriter, const std::vector<int>& uses, Shape shape)
      : rewriter_(rewriter), uses_(uses), shape_(std::move(shape)) {}

  // x[index] * factor, where no factor is 1. Only a positive one passes a minimum or a maximum.
  Value scaled(NodeRef x, const IndexMap& index, Value factor, bool positive) {
    if (is_inner(x) && x.is(Prim::View)) return scaled(x.source(), compose(x.index(), index), factor, positive);
    if (const std::optional<int> side = constant_factor(x)) {
      const Value constant = read(x.input(*side), index), before = factor ? factor : fill_like(constant, 1.0);
      return scaled(x.input(1 - *side), index, apply(x->as<Op>(), {before, constant}),
                    positive && is_positive(x.input(*side)));
    }
    if (distributes(x, positive) && (!factor || absorbs(x, positive))) {
      return apply(x->as<Op>(),
                   {scaled(x.input(0), index, factor, positive), scaled(x.input(1), index, factor, positive)});
    }
    return factor && x.fill_value() != 0.0 ? read(x, index) * factor : read(x, index);
  }

 private:
  Value read(NodeRef x, const IndexMap& index) const {
    if (const std::optional<double> value = x.fill_value()) return rewriter_.builder().fill(x->dtype, shape_, *value);
    return view(rewriter_[x], shape_, index);
  }

  // Nothing else reads it, so rebuilding it repeats no work.
  bool is_inner(NodeRef x) const {
    return uses_[x.id()] == 1 && element_count(x->shape) == element_count(x.source()->shape);
  }

  std::optional<int> constant_factor(NodeRef x) const {
    if (!is_inner(x) || !(x.is(Op::Mul) || x.is(Op::Div))) return std::nullopt;
    if (is_constant(x.input(1))) return 1;
    return x.is(Op::Mul) && is_constant(x.input(0)) ? std::optional(0) : std::nullopt;
  }

  bool distributes(NodeRef x, bool positive) const {
    return is_inner(x) && (x.is(Op::Add) || (positive && (x.is(Op::Max) || x.is(Op::Min))));
  }

  // Whether a factor costs it no multiplication more.
  bool absorbs(NodeRef x, bool positive) const {
    if (is_constant(x) || constant_factor(x)) return true;
    if (x.is(Prim::View)) return is_inner(x) && absorbs(x.source(), positive);
    return distributes(x, positive) && absorbs(x.input(0), positive) && absorbs(x.input(1), positive);
  }

  Rewriter& rewriter_;
  const std::vector<int>& uses_;
  Shape shape_;
};

}  // namespace

Graph fold_factors(const Graph& graph) {
  const std::vector<int> uses = graph.use_counts();
  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeRef old) -> Value {
    if (!old.is(Prim::Saturate)) return {};
    Value steps = Folder(rewriter, uses, old->shape).scaled(old.input(0), axes_of(old->shape), {}, true);
    // Saturating is a ReLU already.
    if (old->dtype == DType::U8 && NodeRef(steps).is(Op::Max) && NodeRef(steps).input(1).fill_value() == 0.0) {
      steps = operand(steps, 0);
    }
    return saturate(steps, old->dtype);
  });
}

}  // namespace cupola
