// Narrow products, for kernels that multiply floats only.
#include "fuse/program.hpp"

namespace cupola {
namespace {

// Sums of 8-bit weights are far larger than the result, and might overflow a half if they were not scaled down.
constexpr double kShrink = 1.0 / 1024;

// A loop nest that writes an operand as floats into a new slot, and makes that the operand.
Group widen(Operand& operand, const Shape& shape, std::vector<Slot>& slots, DType wide,
            const std::function<int(ProgramWriter&, const std::vector<Expr>&)>& element) {
  const auto slot = static_cast<int>(slots.size());
  slots.push_back({wide, element_count(shape)});
  Group loops{{}, {shape, static_cast<int>(shape.size()), {}}, {}};
  ProgramWriter writer(loops.program);
  const std::vector<Expr> axes = axes_of(shape);
  writer.store(slot, dot(axes, dense_strides(shape)), element(writer, axes));
  normalise_loops(loops.program);
  operand = Operand::whole(slot, shape);
  return loops;
}

}  // namespace

int four_bit_weight(ProgramWriter& writer, const Group& group, const Expr& column, const Expr& k) {
  const auto& core = std::get<MatMulCore>(group.core);
  const auto load = [&](const Operand& operand, const Expr& position) {
    return writer.load(operand.slot, group.slots[operand.slot].dtype,
                       operand.offset + dot(std::vector<Expr>{0, column, position}, operand.strides));
  };
  const int pair = load(core.b, floor_div(k, 2));
  const int shifted = writer.apply(Op::ShiftRight, pair, writer.index(mod(k, 2) * 4));
  const int nibble = writer.apply(Op::And, shifted, writer.index(15));
  const int weight = writer.cast(writer.apply(Op::Sub, nibble, writer.index(8)), DType::F32);
  return writer.apply(Op::Mul, weight, load(*core.scales, floor_div(k, kWeightGroup)));
}

std::vector<Group> split_widening(const Group& group) {
  Group product = group;
  MatMulCore* matmul = matmul_of(product.core);
  const std::vector<Operand*> operands = operands_of(product.core);
  const DType left = group.slots[operands[0]->slot].dtype, wide = is_quantised(left) ? DType::F32 : left;
  const bool four_bits = matmul != nullptr && matmul->scales, shrinks = is_half(wide) && !four_bits;

  std::vector<Group> groups;
  for (Operand* operand : std::span(operands).first(2)) {
    const Operand narrow = *operand;
    const DType dtype = group.slots[narrow.slot].dtype;
    if (!is_quantised(dtype)) continue;
    Shape shape = narrow.shape;
    if (four_bits) shape.back() = shape.back() * 2;
    groups.push_back(widen(*operand, shape, product.slots, wide, [&](ProgramWriter& writer, const auto& axes) {
      if (four_bits) return four_bit_weight(writer, group, axes[1], axes[2]);
      const int value =
          writer.cast(writer.load(narrow.slot, dtype, narrow.offset + dot(axes, narrow.strides)), DType::F32);
      return shrinks ? writer.apply(Op::Mul, value, writer.constant(DType::F32, kShrink)) : value;
    }));
  }
  if (matmul != nullptr) matmul->scales.reset();
  // TF32 holds any 8-bit value exactly.
  if (is_quantised(left)) (matmul != nullptr ? matmul->allow_tf32 : std::get<ConvCore>(product.core).allow_tf32) = true;

  product.program.code.clear();
  ProgramWriter writer(product.program);
  writer.append(group.program.code, [&](const Instruction& sum) -> std::optional<int> {
    if (!shrinks || sum.code != Instruction::Code::Accumulator) return std::nullopt;
    const int shrunk = writer.add(sum);
    return writer.apply(Op::Mul, shrunk, writer.constant(DType::F32, 1 / kShrink));
  });

  for (size_t i = 0; i < groups.size(); ++i) {
    groups[i].slots = product.slots;
    for (size_t slot = 0; slot < product.slots.size(); ++slot)
      groups[i].slots[slot].written = slot == group.slots.size() + i;
  }
  groups.push_back(std::move(product));
  return groups;
}

}  // namespace cupola
