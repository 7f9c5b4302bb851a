// Spreads a few long reductions, such as a group norm's, over many chunks.
#include <algorithm>
#include <map>

#include "fuse/long_reductions.hpp"
#include "fuse/program.hpp"

namespace cupola {
namespace {

using Code = Instruction::Code;

class Splitter {
 public:
  Splitter(const Group& group, const Chunking& chunking)
      : program_(group.program),
        code_(program_.code),
        placements_(place(program_)),
        slots_(group.slots),
        outer_(program_.loops.begin(), program_.loops.begin() + program_.outer),
        cut_(program_.loops.begin() + program_.outer, program_.loops.end() - (chunking.keeps_last_axis ? 1 : 0)),
        kept_(chunking.keeps_last_axis ? program_.loops.back() : 1),
        keeps_(chunking.keeps_last_axis),
        repeats_(chunking.repeats_results ? kept_ : 1),
        chunk_(chunking.length),
        length_(element_count(cut_)),
        chunks_(ceil_div(length_, chunk_)) {}

  std::optional<std::vector<Group>> split() {
    if (length_.range().min < 1 || kept_.range().min < 1) return std::nullopt;
    for (int i = 0; i < std::ssize(code_); ++i) {
      if (code_[i].code != Code::Reduce) continue;
      if (placements_[i].stage > 1 && !centre_of(i)) return std::nullopt;
      partial_slots_[i] = add_slot(code_[i].type, chunks_ * element_count(outer_) * kept_);
    }
    if (partial_slots_.empty()) return std::nullopt;
    Program last = effects_at_each_position();
    std::vector<Group> parts = {{{}, partial_results()}, {{}, whole_results()}};
    if (!last.code.empty()) parts.push_back({{}, std::move(last)});
    for (Group& part : parts) {
      normalise_loops(part.program);
      part.slots = slots_;
      mark_written_slots(part);
    }
    return parts;
  }

 private:
  struct Centre {
    int sum, mean;
  };

  bool is_inner(int i) const { return placements_[i].axes >> program_.outer != 0; }
  bool applies(int i, Op op) const { return code_[i].code == Code::Apply && code_[i].op == op; }

  // Where a reduction adds up the squares of values less their own mean.
  std::optional<Centre> centre_of(int reduction) const {
    const int square = code_[reduction].args[0], deviation = code_[square].args[0];
    if (code_[reduction].op != Op::Add || !is_float(code_[reduction].type) || !applies(square, Op::Mul) ||
        code_[square].args[1] != deviation || !applies(deviation, Op::Sub)) {
      return std::nullopt;
    }
    const int mean = code_[deviation].args[1], sum = code_[mean].args[0];
    const bool fits = (applies(mean, Op::Div) || applies(mean, Op::Mul)) && !is_inner(mean) &&
                      code_[sum].code == Code::Reduce && code_[sum].op == Op::Add && placements_[sum].stage == 1 &&
                      code_[sum].args[0] == code_[deviation].args[0];
    return fits ? std::optional(Centre{sum, mean}) : std::nullopt;
  }

  int add_slot(DType dtype, const Expr& count) {
    slots_.push_back({dtype, count});
    return static_cast<int>(slots_.size()) - 1;
  }

  // Copies the program into a nest that begins with its outer axes. `replace` also gets each instruction's position.
  using Replace = std::function<std::optional<int>(ProgramWriter&, int, const Instruction&)>;
  Program rewritten(const Shape& loops, int outer, std::span<const Expr> inner, const Replace& replace) {
    std::vector<Expr> axes = axes_of(outer_);
    axes.insert(axes.end(), inner.begin(), inner.end());
    Program moved = program_, result{loops, outer, {}};
    change_axes(moved, loops, outer, axes);
    ProgramWriter writer(result);
    copies_.clear();
    writer.append(moved.code, [&](const Instruction& here) {
      const std::optional<int> replaced = replace(writer, static_cast<int>(copies_.size()), here);
      return copies_.emplace_back(replaced ? *replaced : writer.add(here));
    });
    remove_dead_code(result);
    return result;
  }

  Shape with_outer(std::initializer_list<Expr> more) const {
    Shape loops = outer_;
    loops.insert(loops.end(), more);
    return loops;
  }

  Expr outer_position() const { return dot(axes_of(outer_), dense_strides(outer_)); }
  Expr result_position(int last_axis) const { return outer_position() * repeats_ + Expr::axis(last_axis, repeats_); }
  Expr chunk_axis() const { return Expr::axis(program_.outer, chunks_); }
  Expr kept_axis() const { return Expr::axis(program_.outer + 1, kept_); }
  Expr partial_position() const {
    return (chunk_axis() * element_count(outer_) + outer_position()) * kept_ + kept_axis();
  }

  int count_in_chunk(ProgramWriter& writer, DType type) const {
    const Expr count = min(length_ - chunk_axis() * chunk_, chunk_);
    return count.is_constant() ? writer.constant(type, count.offset()) : writer.cast(writer.index(count), type);
  }

  // A sum of squares is taken about the chunk's own mean, which loses no digits.
  Program partial_results() {
    const Expr position = chunk_axis() * chunk_ + Expr::axis(program_.outer + 2, chunk_);
    std::vector<Expr> inner = unflatten(min(position, length_ - 1), cut_);
    if (keeps_) inner.push_back(kept_axis());
    const auto replace = [&](ProgramWriter& writer, int i, const Instruction& here) -> std::optional<int> {
      if (here.has_effect()) return -1;
      if (here.code != Code::Reduce) return std::nullopt;
      int term = here.args[0];
      if (placements_[i].stage > 1) {
        const int sum = centre_of(i).value().sum;
        const int mean = writer.apply(Op::Div, copies_[sum], count_in_chunk(writer, here.type));
        const int deviation = writer.apply(Op::Sub, copies_[code_[sum].args[0]], mean);
        term = writer.apply(Op::Mul, deviation, deviation);
      }
      if (const int exists = writer.at_most(position, length_ - 1); exists >= 0)
        term = writer.apply(Op::Select, exists, term, writer.constant(here.type, identity_of(here.op, here.type)));
      const int result = writer.reduce(here.op, term);
      writer.store(partial_slots_[i], partial_position(), result);
      return result;
    };
    return rewritten(with_outer({chunks_, kept_, chunk_}), program_.outer + 2, inner, replace);
  }

  Program whole_results() {
    const auto replace = [&](ProgramWriter& writer, int i, const Instruction& here) -> std::optional<int> {
      if (here.has_effect()) return is_inner(i) ? -1 : writer.add(here);
      Instruction whole = here;
      if (here.code == Code::Reduce) whole.args[0] = writer.load(partial_slots_[i], here.type, partial_position());
      if (here.code == Code::Reduce && placements_[i].stage > 1) {
        const Centre centre = centre_of(i).value();
        const int count = count_in_chunk(writer, here.type);
        const int sum = writer.load(partial_slots_[centre.sum], here.type, partial_position());
        const int shift = writer.apply(Op::Sub, writer.apply(Op::Div, sum, count), copies_[centre.mean]);
        const int moved = writer.apply(Op::Mul, count, writer.apply(Op::Mul, shift, shift));
        whole.args[0] = writer.apply(Op::Add, whole.args[0], moved);
      }
      const int result = writer.add(whole);
      if (result_slots_.contains(i)) writer.store(result_slots_[i], result_position(program_.outer + 1), result);
      return result;
    };
    return rewritten(with_outer({chunks_, kept_}), program_.outer, Shape(program_.rank() - program_.outer), replace);
  }

  // Empty where the reductions' results are all that is stored.
  Program effects_at_each_position() {
    std::vector<bool> needed(code_.size());
    for (int i = static_cast<int>(code_.size()); i-- > 0;) {
      if (!needed[i] && !(code_[i].has_effect() && is_inner(i))) continue;
      if (!is_inner(i) && placements_[i].stage > 0) {
        result_slots_[i] = add_slot(code_[i].type, element_count(outer_) * repeats_);
        continue;
      }
      for (const int operand : operands_of(code_[i])) needed[operand] = true;
    }
    const auto replace = [&](ProgramWriter& writer, int i, const Instruction& here) -> std::optional<int> {
      if (result_slots_.contains(i))
        return writer.load(result_slots_[i], here.type, result_position(program_.rank() - 1));
      return here.has_effect() && !is_inner(i) ? std::optional(-1) : std::nullopt;
    };
    const std::vector<Expr> axes = axes_of(program_.loops);
    return rewritten(program_.loops, program_.rank(), std::span(axes).subspan(program_.outer), replace);
  }

  const Program& program_;
  const std::vector<Instruction>& code_;
  std::vector<Placement> placements_;
  std::vector<Slot> slots_;
  Shape outer_, cut_;  // the second are the inner axes that are cut into chunks
  Expr kept_;
  bool keeps_;
  Expr repeats_;  // of each result
  int64_t chunk_;
  Expr length_, chunks_;
  std::map<int, int> partial_slots_, result_slots_;  // by instruction
  std::vector<int> copies_;                          // of each instruction so far, in the program being written
};

}  // namespace

bool reduces_channel_groups(const Program& program) {
  if (program.rank() < program.outer + 2) return false;
  const std::vector<int> order = memory_order(program);
  return order.back() == program.rank() - 1 && order.end()[-2] < program.outer &&
         provably_less_equal(program.loops.back(), kWidestGroup);
}

std::optional<std::vector<Group>> split_reductions(const Group& group, const Chunking& chunking) {
  return Splitter(group, chunking).split();
}

}  // namespace cupola
