#include "fuse/inliner.hpp"

#include <algorithm>
#include <cmath>

#include "ir/error.hpp"

namespace cupola {
namespace {

// Narrow integers are computed in 64 bits, so these must be wrapped after.
bool can_overflow(Op op) {
  return op == Op::Neg || op == Op::Abs || op == Op::Add || op == Op::Sub || op == Op::Mul || op == Op::Div ||
         op == Op::Not || op == Op::ShiftLeft;
}

int quantise(ProgramWriter& writer, int x, const QuantiseAttr& attr) {
  if (!attr.values) return x;
  const auto with = [&](Op op, int a, double b) { return writer.apply(op, a, writer.constant(DType::F32, b)); };
  x = with(Op::Mul, x, 1 / attr.scale);
  x = writer.saturate(with(Op::Add, attr.from_model ? writer.apply(Op::Round, x) : x, attr.zero_point), *attr.values);
  return with(Op::Mul, with(Op::Sub, writer.cast(x, DType::F32), attr.zero_point), attr.scale);
}

// Whether it is a table, such as a resize's, that holds only positions below `extent`. Weights may change, so they
// keep their checks, and with them their kernels.
bool is_within(const Graph& graph, NodeId indices, const Expr& extent) {
  const Node& node = graph[graph[indices].prim == Prim::View ? graph[indices].inputs[0] : indices];
  const auto* table = std::get_if<ConstantAttr>(&node.attr);
  if (table == nullptr || !table->name.empty()) return false;
  const int64_t limit = extent.range().min;
  for (int64_t at = 0, count = table->tensor.count(); at < count; ++at) {
    if (const int64_t position = as_int(table->tensor.at(at)); position < 0 || position >= limit) return false;
  }
  return true;
}

}  // namespace

void add_module(Draft& step, const std::string& module) {
  if (!module.empty() && std::find(step.modules.begin(), step.modules.end(), module) == step.modules.end()) {
    step.modules.push_back(module);
  }
}

int Inliner::element(NodeId id, const IndexMap& position) {
  const Node& node = graph_[id];
  if (const Location& location = locations_[id]; location.buffer >= 0) {
    if (element_count(node.shape) == 0) return writer_.constant(compute_type(node.dtype), int64_t{0});
    return writer_.load(location.buffer, node.dtype, dot(position, location.strides));
  }
  for (auto [entry, end] = known_.equal_range(id); entry != end; ++entry) {
    if (entry->second.first == position) return entry->second.second;
  }
  const int result = compute(node, position);
  if (node.prim != Prim::View && !node.inputs.empty()) add_module(step_, node.module);
  known_.emplace(id, std::pair(position, result));
  return result;
}

int Inliner::compute(const Node& node, const IndexMap& position) {
  switch (node.prim) {
    case Prim::Fill: return writer_.constant(compute_type(node.dtype), node.as<Scalar>());
    case Prim::Index: return writer_.index(substitute_axes(node.as<Expr>(), position));
    case Prim::Pointwise: return pointwise(node, position);
    case Prim::Cast: return writer_.cast(element(node.inputs[0], position), node.dtype);
    case Prim::Quantise: return quantise(writer_, element(node.inputs[0], position), node.as<QuantiseAttr>());
    case Prim::Saturate: return writer_.saturate(element(node.inputs[0], position), node.dtype);
    case Prim::View:
    case Prim::Gather: return gather(node, position);
    case Prim::Concat: return concat(node, position);
    default: fail(ErrorKind::Internal, "a {} cannot be inlined", name_of(node.prim));
  }
}

int Inliner::pointwise(const Node& node, const IndexMap& position) {
  std::array<int, 3> args = {-1, -1, -1};
  for (size_t i = 0; i < node.inputs.size(); ++i) args[i] = element(node.inputs[i], position);
  // A 16-bit value is held in F32 until it is stored, but must compare as it will then: an overflow equals infinity.
  const DType operands = graph_[node.inputs[0]].dtype;
  if (is_comparison(node.as<Op>()) && is_half(operands) && args[0] != args[1]) {
    for (int& arg : std::span(args).first(2)) {
      if (writer_[arg].code != Instruction::Code::Constant) arg = writer_.cast(arg, operands);
    }
  }
  const int result = writer_.apply(node.as<Op>(), args[0], args[1], args[2]);
  return is_integer(node.dtype) && can_overflow(node.as<Op>()) ? writer_.cast(result, node.dtype) : result;
}

Inliner::Resolved Inliner::resolve(const IndexMap& map, std::span<const NodeId> indices, const IndexMap& position) {
  Resolved resolved;
  const auto replace = [&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind == Atom::Kind::Symbol) return std::nullopt;
    if (atom.kind == Atom::Kind::Axis) return position[atom.id];
    const int given = element(indices[atom.id], position);
    if (is_within(graph_, indices[atom.id], atom.a)) return Expr::value(given, atom.a);
    const int zero = writer_.index(0), limit = writer_.index(atom.a);
    const int not_negative = writer_.apply(Op::LessEqual, zero, given);
    const int in_range = writer_.both(not_negative, writer_.apply(Op::Less, given, limit));
    resolved.in_range = writer_.both(resolved.in_range, in_range);
    return Expr::value(writer_.apply(Op::Select, in_range, given, zero), atom.a);
  };
  for (const Expr& index : map) resolved.index.push_back(substitute(index, replace));
  if (resolved.in_range >= 0) {
    writer_.add({.code = Instruction::Code::Check, .type = DType::Bool, .args = {resolved.in_range, -1, -1}});
  }
  return resolved;
}

int Inliner::gather(const Node& node, const IndexMap& position) {
  const auto [index, in_range] = resolve(node.as<IndexMap>(), std::span(node.inputs).subspan(1), position);
  const int value = element(node.inputs[0], index);
  if (in_range < 0 || !is_float(node.dtype)) return value;
  return writer_.apply(Op::Select, in_range, value, writer_.constant(compute_type(node.dtype), std::nan("")));
}

int Inliner::concat(const Node& node, const IndexMap& position) {
  const int axis = node.as<AxisAttr>().axis;
  // Every part is read, at some valid position. Clamping would keep neighbours from loading as one vector.
  constexpr int64_t kVector = 8;
  const Expr& first = graph_[node.inputs[0]].shape[axis];
  const bool wraps = first.is_constant() && first.constant() % kVector == 0 &&
                     std::ranges::all_of(node.inputs, [&](NodeId part) { return graph_[part].shape[axis] == first; });
  Expr start = 0;
  int result = -1;
  for (const NodeId part : node.inputs) {
    const Expr& length = graph_[part].shape[axis];
    IndexMap nearest = position;
    nearest[axis] = wraps ? mod(position[axis], length) : max(min(position[axis] - start, length - 1), 0);
    const int value = element(part, nearest), reached = writer_.at_most(start, position[axis]);
    result = result < 0 || reached < 0 ? value : writer_.apply(Op::Select, reached, value, result);
    start = start + length;
  }
  return result;
}

}  // namespace cupola
