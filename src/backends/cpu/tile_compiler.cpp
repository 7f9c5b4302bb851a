// Translates a program's instructions into the steps of a TileProgram.
#include <algorithm>
#include <map>

#include "backends/cpu/tile_program.hpp"
#include "ir/error.hpp"

namespace cupola::cpu {
namespace {

using Code = Instruction::Code;
using Kind = Step::Kind;

// A sum of more partial results than this is kept in F64.
constexpr int64_t kLongestFloatSum = 64;

// Values are made on demand, starting from the stores. A value that varies along the inner axes is made again by each
// stage that needs it, unless one tile covers those axes; every other value is made once, outside the inner loop.
class TileCompiler {
 public:
  TileCompiler(const Program& program, const std::vector<Slot>& slots, const Tiling& tiling)
      : program_(program), slots_(slots), placements_(place(program)), made_(program.code.size(), -1) {
    out_.tiling = tiling;
    out_.extents = evaluate(program.loops, {});
    out_.outer = program.outer;
    tile_axes_ = out_.row_bit() | out_.column_bit();
    outer_axes_ = (1U << program.outer) - 1;
    inner_axes_ = ((1U << program.rank()) - 1) & ~outer_axes_;
    inner_tiles_ = out_.tiles_over(program.outer, program.rank());
    looping_axes_ = inner_tiles_ > 1 ? inner_axes_ | kEveryTile : 0;
  }

  TileProgram compile() && {
    int stages = 1;
    for (const Placement& placement : placements_) stages = std::max(stages, placement.stage + 1);
    for (int stage = 0; stage < stages; ++stage) {
      begin_stage();
      for (size_t i = 0; i < program_.code.size(); ++i) {
        const Instruction& instruction = program_.code[i];
        if (instruction.code == Code::Reduce && placements_[i].stage == stage + 1) made_[i] = reduce(instruction);
        if (instruction.has_effect() && placements_[i].stage == stage) {
          if (inner_tiles_ > 0 || !(placements_[i].axes & inner_axes_)) finish(instruction);
        }
      }
    }
    allocate_registers(out_);
    return std::move(out_);
  }

 private:
  uint32_t axes_of(int value) const { return value < 0 ? 0 : out_.registers[value].axes; }
  DType dtype_of(int value) const { return out_.registers[value].dtype; }
  std::vector<Step>& steps_for(uint32_t axes) {
    return axes & looping_axes_ ? out_.stages.back().repeated : out_.stages.back().once;
  }

  void begin_stage() {
    out_.stages.emplace_back();
    const auto stale = [&](int value) { return (axes_of(value) & looping_axes_) != 0; };
    std::ranges::replace_if(made_, stale, -1);
    std::erase_if(indices_, [&](const auto& entry) { return stale(entry.second); });
  }

  int add(Step step, DType dtype, uint32_t result_axes) {
    step.result = static_cast<int>(out_.registers.size());
    step.trigger |= step.axes | kFirstTile;
    out_.registers.push_back({result_axes, dtype});
    steps_for(step.axes).push_back(step);
    return step.result;
  }

  int map(Routine routine, DType dtype, std::array<int, 3> args, uint32_t more_axes = 0) {
    const uint32_t axes = axes_of(args[0]) | axes_of(args[1]) | axes_of(args[2]) | more_axes;
    return add({.kind = Kind::Map, .axes = axes, .args = args, .routine = routine}, dtype, axes);
  }

  int constant(DType type, Scalar value) {
    Step step{.kind = Kind::Constant};
    store_scalar(type, value, &step.bits);
    return add(step, type, 0);
  }

  int spread(int value, uint32_t axes) {
    return map(copy_routine(size_of(dtype_of(value))), dtype_of(value), {value, -1, -1}, axes);
  }

  bool widens_bytes(int value, DType to) const { return is_quantised(dtype_of(value)) && to == DType::F32; }

  int convert(int value, DType to) {
    const DType from = dtype_of(value);
    if (from == to) return value;
    const bool direct = from == compute_type(from) || to == compute_type(from) || widens_bytes(value, to);
    if (!direct) return convert(convert(value, compute_type(from)), to);
    return map(convert_routine(from, to), to, {value, -1, -1});
  }

  // An instruction's result in its compute type.
  int value(int instruction) {
    if (instruction < 0) return -1;
    const int made = unwidened(instruction);
    return made_[instruction] = convert(made, program_.code[instruction].type);
  }

  // It may still be in the type that it was loaded in or rounded to, which a store can often use as it is.
  int unwidened(int id) {
    if (made_[id] >= 0) return made_[id];
    const Instruction& instruction = program_.code[id];
    const auto& args = instruction.args;
    switch (instruction.code) {
      case Code::Constant: return made_[id] = constant(instruction.type, instruction.value);
      case Code::Index: return made_[id] = index(instruction.index);
      case Code::Accumulator:
        return made_[id] = add({.kind = Kind::Accumulator, .axes = tile_axes_}, instruction.type, tile_axes_);
      case Code::Load: {
        const Step step = access(Kind::Load, instruction);
        return made_[id] = add(step, slots_[instruction.slot].dtype, step.axes);
      }
      case Code::Cast: {
        const int source = unwidened(args[0]);
        return made_[id] =
                   convert(widens_bytes(source, instruction.narrow) ? source : value(args[0]), instruction.narrow);
      }
      case Code::Saturate:
        return made_[id] = map(saturate_routine(instruction.narrow), instruction.narrow, {value(args[0]), -1, -1});
      case Code::Apply: {
        const DType type = program_.code[args[instruction.op == Op::Select ? 1 : 0]].type;
        const int result =
            map(op_routine(instruction.op, type), instruction.type, {value(args[0]), value(args[1]), value(args[2])});
        if (instruction.op == Op::Select) steps_for(axes_of(result)).back().kind = Kind::Select;
        return made_[id] = result;
      }
      default: fail(ErrorKind::Internal, "instruction {} is used before it has a value", id);
    }
  }

  // Moves the affine terms of `expr` into `address`, and returns the others.
  std::vector<Expr::Term> split(const Expr& expr, Address& address, uint32_t& axes) const {
    std::vector<Expr::Term> others;
    address.offset = expr.offset();
    for (const Expr::Term& term : expr.terms()) {
      if (term.factors.size() != 1 || term.factors[0]->kind != Atom::Kind::Axis) {
        others.push_back(term);
        continue;
      }
      const int axis = term.factors[0]->id;
      axes |= 1U << axis;
      address.strides.emplace_back(axis, term.coefficient);
      if (axis == out_.tiling.row_axis) address.row_stride = term.coefficient;
      if (axis == out_.tiling.column_axis) address.column_stride = term.coefficient;
    }
    return others;
  }

  int on_integers(Op op, int a, int b) { return a < 0 ? b : map(op_routine(op, DType::I64), DType::I64, {a, b, -1}); }

  int index(const Expr& expr) {
    if (const auto found = indices_.find(expr); found != indices_.end()) return found->second;
    Step position{.kind = Kind::Position};
    const std::vector<Expr::Term> others = split(expr, position.address, position.axes);
    int total = -1;
    if (others.size() == 1 && expr == Expr::of(others[0].factors[0])) {
      total = atom(*others[0].factors[0]);
    } else {
      if (others.empty() || position.axes != 0 || expr.offset() != 0) total = add(position, DType::I64, position.axes);
      for (const Expr::Term& term : others) {
        int product = term.coefficient == 1 ? -1 : index(term.coefficient);
        for (const AtomPtr& factor : term.factors) product = on_integers(Op::Mul, product, index(Expr::of(factor)));
        total = on_integers(Op::Add, total, product);
      }
    }
    return indices_[expr] = total;
  }

  int atom(const Atom& atom) {
    if (atom.kind == Atom::Kind::Value) return value(atom.id);
    const int a = index(atom.a), b = index(atom.b);
    switch (atom.kind) {
      case Atom::Kind::FloorDiv: return map(floor_div_routine(), DType::I64, {a, b, -1});
      case Atom::Kind::Mod: return map(mod_routine(), DType::I64, {a, b, -1});
      default: return on_integers(atom.kind == Atom::Kind::Min ? Op::Min : Op::Max, a, b);
    }
  }

  Step access(Kind kind, const Instruction& instruction) {
    Step step{.kind = kind, .slot = instruction.slot, .element_bytes = size_of(slots_[instruction.slot].dtype)};
    step.routine = copy_routine(step.element_bytes);
    step.address.in_order = kind != Kind::Load && writes_may_collide(program_);
    Expr by_row, by_column;
    for (const Expr::Term& term : split(instruction.index, step.address, step.axes)) {
      const Expr part = Expr::from_terms(0, {term});
      uint32_t axes = 0;
      for (const AtomPtr& factor : term.factors) axes |= axes_of(index(Expr::of(factor)));
      Expr& sum = axes & out_.column_bit() ? by_column : by_row;
      sum = sum + part;
    }
    if (by_row != 0) step.address.by_row = index(by_row);
    if (by_column != 0) step.address.by_column = index(by_column);
    step.axes |= axes_of(step.address.by_row) | axes_of(step.address.by_column);
    return step;
  }

  int reduce(const Instruction& instruction) {
    const Op op = instruction.op;
    const DType type = instruction.type;
    if (inner_tiles_ == 0) return constant(type, identity_of(op, type));
    int part = value(instruction.args[0]);
    // An operand counts once for each iteration, also along axes on which it does not vary.
    const uint32_t folded = tile_axes_ & inner_axes_;
    if ((axes_of(part) & folded) != folded) part = spread(part, folded);
    const auto fold = [&](Kind kind, Routine routine, uint32_t axis) {
      const Step step{.kind = kind,
                      .axes = axes_of(part),
                      .args = {part, -1, -1},
                      .routine = routine,
                      .second = copy_routine(size_of(type))};
      // A partial result no longer spans the axis, but still differs from one inner tile to the next.
      part = add(step, type, (step.axes & ~axis) | (looping_axes_ ? kEveryTile : 0));
    };
    const uint32_t result_axes = axes_of(part) & outer_axes_;
    if (folded & out_.row_bit()) fold(Kind::FoldRows, op_routine(op, type), out_.row_bit());
    if (folded & out_.column_bit()) fold(Kind::FoldColumns, fold_routine(op, type), out_.column_bit());
    if (inner_tiles_ == 1) return part;

    const DType wide = type == DType::F32 && op == Op::Add && inner_tiles_ > kLongestFloatSum ? DType::F64 : type;
    part = convert(part, wide);
    const int total = spread(constant(wide, identity_of(op, wide)), result_axes);
    out_.stages.back().once.back().trigger |= kEveryTile;
    out_.stages.back().repeated.push_back({.kind = Kind::Map,
                                           .axes = result_axes,
                                           .trigger = kEveryTile,
                                           .result = total,
                                           .args = {total, part, -1},
                                           .routine = op_routine(op, wide)});
    return total;
  }

  void finish(const Instruction& instruction) {
    if (instruction.code == Code::Check) {
      const int holds = value(instruction.args[0]);
      const uint32_t axes = axes_of(holds);
      steps_for(axes).push_back(
          {.kind = Kind::Check, .axes = axes, .trigger = axes | kFirstTile, .args = {holds, -1, -1}});
      return;
    }
    const DType dtype = slots_[instruction.slot].dtype;
    Step step = access(instruction.code == Code::Store ? Kind::Store : Kind::Combine, instruction);
    const DType wanted = step.kind == Kind::Store ? dtype : compute_type(dtype);
    const int made = unwidened(instruction.args[0]);
    const bool direct = dtype_of(made) == wanted || widens_bytes(made, wanted);
    const int source = convert(direct ? made : value(instruction.args[0]), wanted);
    step.args = {source, value(instruction.args[1]), -1};
    step.axes |= axes_of(source) | axes_of(step.args[1]) | outer_axes_;
    step.trigger = kEveryTile;
    if (step.kind == Kind::Combine) {
      step.routine = op_routine(instruction.op, wanted);
      step.second = convert_routine(dtype, wanted);
      step.third = convert_routine(wanted, dtype);
      add(step, wanted, out_.column_bit());
    } else if (!write_directly(step)) {
      steps_for(step.axes).push_back(step);
    }
  }

  // Has the step that makes a stored value put it in its place, which saves a copy.
  bool write_directly(const Step& store) {
    const Address& address = store.address;
    const int source = store.args[0];
    if (store.args[1] >= 0 || address.by_row >= 0 || address.by_column >= 0 || address.column_stride != 1) return false;
    if ((axes_of(source) & tile_axes_) != tile_axes_ || (out_.row_bit() && address.row_stride == 0)) return false;
    for (Step& step : steps_for(store.axes)) {
      if (step.result != source || (step.kind != Kind::Map && step.kind != Kind::Select) || step.slot >= 0) continue;
      step.slot = store.slot;
      step.element_bytes = store.element_bytes;
      step.address = address;
      return true;
    }
    return false;
  }

  const Program& program_;
  const std::vector<Slot>& slots_;
  std::vector<Placement> placements_;
  std::vector<int> made_;  // the register of each instruction
  std::map<Expr, int, ExprLess> indices_;
  uint32_t tile_axes_, outer_axes_, inner_axes_;
  uint32_t looping_axes_;  // what varies along these belongs in the inner loop
  int64_t inner_tiles_;
  TileProgram out_;
};

}  // namespace

TileProgram compile_tiles(const Program& program, const std::vector<Slot>& slots, const Tiling& tiling) {
  if (program.rank() > kMostAxes) {
    fail(ErrorKind::Unsupported, "a kernel has {} axes, but the CPU backend takes {}", program.rank(), kMostAxes);
  }
  return TileCompiler(program, slots, tiling).compile();
}

// Values that fill the tile share memory, and so are made afresh for every tile. The others are small, and each keeps
// its own so that it need not be.
void allocate_registers(TileProgram& program) {
  const uint32_t tile_axes = program.row_bit() | program.column_bit();
  const auto fills_tile = [&](int id) { return (program.registers[id].axes & tile_axes) == tile_axes; };
  const auto bytes_of = [&](const Register& value) {
    return size_of(value.dtype) * (value.axes & program.row_bit() ? program.tiling.rows : 1) *
           (value.axes & program.column_bit() ? program.tiling.columns : 1);
  };

  std::vector<Step*> steps;
  std::vector<size_t> first(program.registers.size(), SIZE_MAX), last(program.registers.size());
  for (Stage& stage : program.stages) {
    const size_t loop_begin = steps.size() + stage.once.size(), loop_end = loop_begin + stage.repeated.size();
    for (auto* part : {&stage.once, &stage.repeated}) {
      for (Step& step : *part) {
        const size_t now = steps.size();
        steps.push_back(&step);
        for (const int id :
             {step.result, step.args[0], step.args[1], step.args[2], step.address.by_row, step.address.by_column}) {
          if (id < 0) continue;
          first[id] = std::min(first[id], now);
          last[id] = now >= loop_begin && first[id] < loop_begin ? loop_end - 1 : now;
        }
      }
    }
  }

  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    if ((*step)->kind != Kind::Select) continue;
    for (const int id : {(*step)->args[1], (*step)->args[2]}) last[id] = std::max(last[id], last[(*step)->result]);
  }

  Layout layout;
  layout.reserve(program.registers.size() * sizeof(Block));
  std::map<size_t, std::vector<size_t>> unused;  // offsets, by size
  std::vector<std::vector<int>> ending(steps.size());
  for (size_t now = 0; now < steps.size(); ++now) {
    if (const int id = steps[now]->result; id >= 0 && first[id] == now) {
      Register& value = program.registers[id];
      const bool shares = fills_tile(id) && tile_axes != 0;
      if (std::vector<size_t>& offsets = unused[bytes_of(value)]; shares && !offsets.empty()) {
        value.offset = offsets.back();
        offsets.pop_back();
      } else {
        value.offset = layout.reserve(bytes_of(value));
      }
      if (shares) {
        steps[now]->trigger |= kEveryTile;
        ending[last[id]].push_back(id);
      }
    }
    for (const int id : ending[now]) unused[bytes_of(program.registers[id])].push_back(program.registers[id].offset);
  }
  program.scratch_bytes = layout.bytes();
}

}  // namespace cupola::cpu
