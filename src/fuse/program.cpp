#include "fuse/program.hpp"

#include <algorithm>
#include <bit>

namespace cupola {
namespace {

using Code = Instruction::Code;

// By bits, so that NaN equals itself and the two zeros differ.
uint64_t bits_of(Scalar value) {
  return std::visit([](auto number) { return std::bit_cast<uint64_t>(number); }, value);
}

bool same(const Instruction& a, const Instruction& b) {
  return a.code == b.code && a.type == b.type && a.args == b.args && a.op == b.op && a.narrow == b.narrow &&
         a.slot == b.slot && bits_of(a.value) == bits_of(b.value) && a.index == b.index;
}

Instruction renumbered(Instruction instruction, const std::vector<int>& positions) {
  for (int& arg : instruction.args) arg = arg < 0 ? arg : positions[arg];
  if (depends_on(instruction.index, Atom::Kind::Value)) {
    instruction.index = substitute(instruction.index, [&](const Atom& atom) {
      return atom.kind == Atom::Kind::Value ? std::optional(Expr::value(positions[atom.id], atom.a)) : std::nullopt;
    });
  }
  return instruction;
}

}  // namespace

int ProgramWriter::add(const Instruction& instruction) {
  std::vector<Instruction>& code = program_.code;
  for (size_t i = 0; i < code.size() && instruction.code != Code::Combine; ++i) {
    if (same(code[i], instruction)) return static_cast<int>(i);
  }
  code.push_back(instruction);
  return static_cast<int>(code.size()) - 1;
}

int ProgramWriter::constant(DType type, Scalar value) {
  return add({.code = Code::Constant, .type = type, .value = round_to(type, value)});
}

int ProgramWriter::index(const Expr& value) {
  if (value.is_constant()) return constant(DType::I64, value.offset());
  return add({.code = Code::Index, .type = DType::I64, .index = value});
}

int ProgramWriter::load(int slot, DType dtype, const Expr& index) {
  return add({.code = Code::Load, .type = compute_type(dtype), .slot = slot, .index = index});
}

int ProgramWriter::apply(Op op, int a, int b, int c) {
  const DType type = is_comparison(op) ? DType::Bool : (*this)[op == Op::Select ? b : a].type;
  return add({.code = Code::Apply, .type = type, .args = {a, b, c}, .op = op});
}

int ProgramWriter::cast(int value, DType narrow) {
  const Instruction& source = (*this)[value];
  const bool converts = source.code == Code::Cast || source.code == Code::Saturate;
  if (source.type == narrow || (converts && source.narrow == narrow)) return value;
  return add({.code = Code::Cast, .type = compute_type(narrow), .args = {value, -1, -1}, .narrow = narrow});
}

int ProgramWriter::saturate(int value, DType narrow) {
  return add({.code = Code::Saturate, .type = compute_type(narrow), .args = {value, -1, -1}, .narrow = narrow});
}

int ProgramWriter::reduce(Op op, int value) {
  return add({.code = Code::Reduce, .type = (*this)[value].type, .args = {value, -1, -1}, .op = op});
}

int ProgramWriter::store(int slot, const Expr& index, int value, int condition) {
  return add(
      {.code = Code::Store, .type = (*this)[value].type, .args = {value, condition, -1}, .slot = slot, .index = index});
}

int ProgramWriter::at_most(const Expr& low, const Expr& high) {
  if (provably_less_equal(low, high)) return -1;
  const int first = index(low);
  return apply(Op::LessEqual, first, index(high));
}

int ProgramWriter::both(int a, int b) {
  if (a < 0 || b < 0) return std::max(a, b);
  return apply(Op::And, a, b);
}

void ProgramWriter::append(const std::vector<Instruction>& code, const Replace& replace) {
  std::vector<int> positions;
  positions.reserve(code.size());
  for (const Instruction& original : code) {
    const Instruction instruction = renumbered(original, positions);
    const std::optional<int> replacement = replace ? replace(instruction) : std::nullopt;
    positions.push_back(replacement ? *replacement : add(instruction));
  }
}

void remove_dead_code(Program& program) {
  const std::vector<Instruction> code = std::move(program.code);
  std::vector<bool> live(code.size());
  for (size_t i = code.size(); i-- > 0;) {
    if (!live[i] && !code[i].has_effect()) continue;
    live[i] = true;
    for (const int operand : operands_of(code[i])) live[operand] = true;
  }
  program.code.clear();
  std::vector<int> positions;
  for (size_t i = 0; i < code.size(); ++i) {
    positions.push_back(static_cast<int>(program.code.size()));
    if (live[i]) program.code.push_back(renumbered(code[i], positions));
  }
}

void change_axes(Program& program, Shape loops, int outer, std::span<const Expr> axes) {
  for (Instruction& instruction : program.code) instruction.index = substitute_axes(instruction.index, axes);
  program.loops = std::move(loops);
  program.outer = outer;
}

void mark_written_slots(Group& group) {
  for (Slot& slot : group.slots) slot.written = false;
  for (const Instruction& instruction : group.program.code) {
    if (instruction.writes()) group.slots[instruction.slot].written = true;
  }
}

std::vector<Group> stages_of(const Group& group) {
  std::vector<Group> stages = group.before;
  stages.push_back({group.core, group.program});
  for (Group& stage : stages) {
    stage.slots = group.slots;
    mark_written_slots(stage);
  }
  return stages;
}

bool is_scratch(const Group& group, int slot) {
  return !group.slots[slot].written &&
         std::ranges::any_of(group.before, [&](const Group& stage) { return stage.slots[slot].written; });
}

const Instruction* only_store(const Program& program) {
  if (std::ranges::count_if(program.code, &Instruction::has_effect) != 1) return nullptr;
  const Instruction& store = *std::ranges::find_if(program.code, &Instruction::has_effect);
  return store.code == Code::Store && store.args[1] < 0 ? &store : nullptr;
}

bool updates_in_place(const Group& group, int written_slot, int read_slot) {
  const std::vector<Instruction>& code = group.program.code;
  const Shape& loops = group.program.loops;
  const std::vector<const Operand*> operands = operands_of(group.core);
  const auto has_one_use = [&](int slot) {
    return std::ranges::count(code, slot, &Instruction::slot) == 1 &&
           std::ranges::count(operands, slot, &Operand::slot) == 0;
  };
  if (!has_one_use(written_slot) || !has_one_use(read_slot)) return false;
  const auto load = std::ranges::find(code, read_slot, &Instruction::slot);
  const auto store = std::ranges::find(code, written_slot, &Instruction::slot);
  if (load->code != Code::Load || store->code != Code::Store || store->args[1] >= 0 || load->index != store->index ||
      store->index != dot(axes_of(loops), dense_strides(loops))) {
    return false;
  }
  // A store that needs the loaded value itself cannot come before the load.
  std::vector<bool> needs_load(code.size());
  needs_load[load - code.begin()] = true;
  for (auto here = load + 1; here <= store; ++here) {
    needs_load[here - code.begin()] = here->code != Code::Reduce && std::ranges::any_of(here->args, [&](int arg) {
                                        return arg >= 0 && needs_load[arg];
                                      });
  }
  return needs_load[store - code.begin()];
}

Group as_epilogue(Group stage, const Shape& loops, std::span<const Expr> axes,
                  const std::function<bool(const Instruction&)>& is_replaced) {
  *std::ranges::find_if(stage.program.code, is_replaced) = {.code = Code::Accumulator};
  remove_dead_code(stage.program);
  change_axes(stage.program, loops, 2, axes);
  return stage;
}

int result_of(const Group& stage) { return std::ranges::find_if(stage.program.code, &Instruction::writes)->slot; }

}  // namespace cupola
