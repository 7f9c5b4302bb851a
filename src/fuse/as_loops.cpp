// MatMul and Conv groups, rewritten as plain loop nests.
#include "fuse/program.hpp"

namespace cupola {
namespace {

int load(ProgramWriter& writer, const Group& group, const Operand& operand, const std::vector<Expr>& position) {
  const int value =
      writer.load(operand.slot, group.slots[operand.slot].dtype, operand.offset + dot(position, operand.strides));
  return is_narrow(group) ? writer.cast(value, DType::F32) : value;
}

int matmul_term(ProgramWriter& writer, const Group& group, const MatMulCore& core, std::span<const Expr> axes,
                const Expr& which) {
  const std::vector<Expr> row = unflatten(axes[0], std::span(core.a.shape).first(2));
  const Expr column = paired_column(core.pair_distance, axes[1], which);
  const int a = load(writer, group, core.a, {row[0], row[1], axes[2]});
  if (core.scales) return writer.apply(Op::Mul, a, four_bit_weight(writer, group, column, axes[2]));
  return writer.apply(Op::Mul, a, load(writer, group, core.b, {row[0], column, axes[2]}));
}

int conv_term(ProgramWriter& writer, const Group& group, const ConvCore& core, std::span<const Expr> axes) {
  std::vector<Expr> position = unflatten(axes[0], std::span(core.output).first(core.output.size() - 1));
  int inside = -1;
  for (size_t i = 0; i < core.attr.stride.size(); ++i) {
    const Expr at =
        position[i + 1] * core.attr.stride[i] + axes[i + 2] * core.attr.dilation[i] - core.attr.pad_before[i];
    const Expr last = core.x.shape[i + 1] - 1;
    inside = writer.both(inside, writer.at_most(0, at));
    inside = writer.both(inside, writer.at_most(at, last));
    position[i + 1] = max(min(at, last), 0);
  }
  const Expr channel_group = floor_div(axes[1], floor_div(core.output.back(), core.attr.groups));
  position.push_back(channel_group * core.weight.shape.back() + axes.back());
  int x = load(writer, group, core.x, position);
  if (inside >= 0) x = writer.apply(Op::Select, inside, x, writer.constant(writer[x].type, int64_t{0}));
  return writer.apply(Op::Mul, x, load(writer, group, core.weight, {axes.begin() + 1, axes.end()}));
}

// `sum` writes the code that stands in for an Accumulator.
void append_epilogue(Group& result, const Group& group, const std::function<int(const Instruction&)>& sum) {
  ProgramWriter(result.program).append(group.program.code, [&](const Instruction& instruction) {
    return instruction.code == Instruction::Code::Accumulator ? std::optional(sum(instruction)) : std::nullopt;
  });
  normalise_loops(result.program);
}

}  // namespace

Group as_loops(const Group& group) {
  const auto* matmul = std::get_if<MatMulCore>(&group.core);
  const auto depth = matmul != nullptr ? std::span(matmul->a.shape).subspan(2)
                                       : std::span(std::get<ConvCore>(group.core).weight.shape).subspan(1);
  Group result{{}, {group.program.loops, 2, {}}, group.slots};
  result.program.loops.insert(result.program.loops.end(), depth.begin(), depth.end());
  const std::vector<Expr> axes = axes_of(result.program.loops);
  ProgramWriter writer(result.program);
  append_epilogue(result, group, [&](const Instruction& accumulator) {
    const int term = matmul != nullptr ? matmul_term(writer, group, *matmul, axes, accumulator.index)
                                       : conv_term(writer, group, std::get<ConvCore>(group.core), axes);
    return element_count(depth) == 1 ? term : writer.reduce(Op::Add, term);
  });
  return result;
}

Group epilogue_of(const Group& group, DType dtype) {
  const Shape& loops = group.program.loops;
  Group result{{}, {loops, 2, {}}, group.slots};
  const Shape product = product_shape(group);
  result.slots.push_back({dtype, element_count(product)});
  const std::vector<Expr> axes = axes_of(loops);
  ProgramWriter writer(result.program);
  append_epilogue(result, group, [&](const Instruction& accumulator) {
    const Expr index = axes[0] * product[1] + paired_column(pair_distance(group.core), axes[1], accumulator.index);
    return writer.cast(writer.load(static_cast<int>(group.slots.size()), dtype, index), accumulator.type);
  });
  return result;
}

}  // namespace cupola
