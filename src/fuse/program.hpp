// Writing and rewriting scalar programs.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "fuse/group.hpp"

namespace cupola {

// Appends to a program, reusing an equal instruction where there is one. Each call returns the result's position.
class ProgramWriter {
 public:
  explicit ProgramWriter(Program& program) : program_(program) {}

  int add(const Instruction& instruction);
  int constant(DType type, Scalar value);
  int index(const Expr& value);
  int load(int slot, DType dtype, const Expr& index);
  int apply(Op op, int a, int b = -1, int c = -1);
  int cast(int value, DType narrow);
  int saturate(int value, DType narrow);
  int reduce(Op op, int value);
  int store(int slot, const Expr& index, int value, int condition = -1);
  // Whether low <= high; -1 where that always holds.
  int at_most(const Expr& low, const Expr& high);
  // Both conditions, either of which may be -1 for true.
  int both(int a, int b);

  // Appends another program's code over the same axes. `replace` sees each instruction, already renumbered, and may
  // give the result to use in its place (-1 drops an instruction that nothing uses).
  using Replace = std::function<std::optional<int>(const Instruction&)>;
  void append(const std::vector<Instruction>& code, const Replace& replace = {});

  const Instruction& operator[](int position) const { return program_.code[position]; }

 private:
  Program& program_;
};

void remove_dead_code(Program& program);
// Null unless the program's one effect is a Store that has no condition.
const Instruction* only_store(const Program& program);
// Moves a program to another nest. `axes` gives each old axis in terms of the new ones.
void change_axes(Program& program, Shape loops, int outer, std::span<const Expr> axes);

// Those that its program writes, and no others.
void mark_written_slots(Group& group);
// The groups before this one and then its own program, each with the slots and as a group of its own.
std::vector<Group> stages_of(const Group& group);

// Whether the slot only passes between the group's stages.
bool is_scratch(const Group& group, int slot);
// Whether the group uses `read_slot` only to compute the same element of `written_slot`, so that the two may be one.
bool updates_in_place(const Group& group, int written_slot, int read_slot);
// A stage as the epilogue of a product with these rows and columns, whose accumulator replaces one instruction.
Group as_epilogue(Group stage, const Shape& loops, std::span<const Expr> axes,
                  const std::function<bool(const Instruction&)>& is_replaced);
// The slot of its first store.
int result_of(const Group& stage);

// One weight of a MatMul group whose core has scales.
int four_bit_weight(ProgramWriter& writer, const Group& group, const Expr& column, const Expr& k);

// The norm of a core, without its product. It writes the core's moments, and the normalised rows unless their slot is
// -1.
Program norm_program(const NormMatMulCore& core, DType dtype, int rows_slot);

// The program's axes from outermost to innermost in the memory that it moves most of.
std::vector<int> memory_order(const Program& program);
// Splits loops that indices divide, orders them by memory, and joins those that are contiguous everywhere.
void normalise_loops(Program& program);

}  // namespace cupola
