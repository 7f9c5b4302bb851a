#include "backends/cuda/loop_source.hpp"

#include <algorithm>
#include <iterator>

#include "backends/cuda/codegen.hpp"
#include "backends/cuda/scalar_code.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

using Code = Instruction::Code;

// Up to this many of a row's elements stay in one thread's registers, so that memory is read once however many
// reductions follow. Longer rows are read again for each.
constexpr int64_t kMostHeldElements = 80;

class LoopWriter {
 public:
  LoopWriter(const Group& group, const LoopMapping& mapping)
      : group_(group),
        program_(group.program),
        mapping_(mapping),
        loops_(mapping.loops_of(program_)),
        inner_count_(element_count(std::span(loops_).subspan(program_.outer))),
        placements_(place(program_)),
        code_(group, mapping.vector_axis, mapping.width) {
    const Range per_thread = ceil_div(inner_count_, mapping.all_sharers()).range();
    held_ = mapping.may_unroll && inner_count_.range().min > 0 && per_thread.max <= kMostHeldElements / mapping.width;
    copies_ = held_ ? static_cast<int>(per_thread.max) : 1;
  }

  std::string write() {
    find_sharer();
    if (mapping_.streams) {
      begin_turns();
    } else {
      begin_only_turn();
    }
    int stages = 0;
    for (const Placement& placement : placements_) stages = std::max(stages, placement.stage);
    for (int stage = 1; stage <= stages; ++stage) reduce_stage(stage);
    write_effects();
    if (mapping_.streams) code_.line("}");
    return fmt::format(
        "{}{}extern \"C\" __global__ void __launch_bounds__({}{}) loops(const Operands p) {{\n{}}}\n",
        operands_source(group_), mapping_.blocks > 1 ? "#include \"cluster_reduce.cuh\"\n" : "", mapping_.threads,
        mapping_.resident_blocks > 0 ? fmt::format(", {}", mapping_.resident_blocks) : "", code_.take_text());
  }

 private:
  template <class Wanted>
  std::vector<int> instructions(Wanted wanted) const {
    std::vector<int> found;
    for (int i = 0; i < std::ssize(program_.code); ++i) {
      if (wanted(i, program_.code[i])) found.push_back(i);
    }
    return found;
  }

  int lanes_of(int instruction) const { return code_.varies_with_lane(instruction) ? mapping_.width : 1; }

  void define_axes(const std::string& flat, int first, int last, int copy) {
    const auto extents = std::span(loops_).subspan(first, last - first);
    const std::vector<Expr> position = unflatten(Expr::axis(0, element_count(extents)), extents);
    for (int axis = first; axis < last; ++axis) {
      code_.line(fmt::format("const Offset {} = {};", code_.axis_name(axis, copy),
                             expr_source(position[axis - first], "Offset", [&](const Atom&) { return flat; })));
    }
  }

  int positions() const { return mapping_.threads / mapping_.sharers; }
  Expr outer_count() const { return element_count(std::span(loops_).first(program_.outer)); }

  void find_sharer() {
    const bool adjacent = mapping_.sharers_adjacent;
    code_.line("let_next_start();");
    code_.line(fmt::format("const int own_sharer = threadIdx.x / {} % {}, position = threadIdx.x / {} % {};",
                           adjacent ? 1 : positions(), mapping_.sharers, adjacent ? mapping_.sharers : 1, positions()));
    code_.line(fmt::format("const int sharer = blockIdx.x % {} * {} + own_sharer;", mapping_.blocks, mapping_.sharers));
    for (int copy = 0; held_ && copy < copies_; ++copy) {
      const int first = copy * mapping_.all_sharers();
      const bool always = provably_less_equal(first + mapping_.all_sharers(), inner_count_);
      code_.line(
          fmt::format("const bool inside{} = {} || sharer + {} < {};", copy, always, first, size_source(inner_count_)));
      code_.line(fmt::format("const Offset inner{0} = inside{0} ? sharer + {1} : 0;", copy, first));
      define_axes(fmt::format("inner{}", copy), program_.outer, program_.rank(), copy);
    }
  }

  // Threads past the end repeat the last position and write nothing, so that all reach the same barriers.
  void find_position(const std::string& turn, const std::string& turns) {
    code_.line(
        fmt::format("const Offset wanted = Offset(in_order(p, {}, {})) * {} + position;", turn, turns, positions()));
    code_.line(fmt::format("const bool live = wanted < {0};\n  const Offset outer = live ? wanted : {0} - 1;",
                           size_source(outer_count())));
    define_axes("outer", 0, program_.outer, 0);
  }

  bool reads_a_constant(int load) const { return group_.slots[program_.code[load].slot].constant; }

  // All loads go out together, ahead of the stores that the compiler must assume they alias.
  std::vector<ScalarCode::Fetched> fetch_early(const std::function<bool(int load)>& is_wanted) {
    std::vector<ScalarCode::Fetched> fetched;
    for (const int load : instructions([&](int i, const Instruction&instruction) {
           return instruction.code == Code::Load && is_wanted(i) && !depends_on(instruction.index, Atom::Kind::Value) &&
                  (held_ || !code_.is_inner(i));
         })) {
      for (int copy = 0; copy < copies_; ++copy)
        std::ranges::move(code_.fetch(load, copy), std::back_inserter(fetched));
    }
    return fetched;
  }

  void begin_only_turn() {
    find_position(fmt::format("blockIdx.x / {}", mapping_.blocks), fmt::format("gridDim.x / {}", mapping_.blocks));
    if (mapping_.resident_blocks == 0) fetch_early([&](int load) { return reads_a_constant(load); });
    if (mapping_.blocks > 1) code_.line("cluster_sync();");
    code_.line("wait_for_previous_after(any_address(p) | u64(outer));");
    fetch_early([&](int load) { return !reads_a_constant(load); });
  }

  // Opens a loop over this block's turns.
  void begin_turns() {
    const uint32_t outer_axes = (1U << program_.outer) - 1;
    fetch_early([&](int load) { return reads_a_constant(load) && (placements_[load].axes & outer_axes) == 0; });
    code_.line(fmt::format("const u32 turns = {};", size_source(ceil_div(outer_count(), positions()))));
    code_.line("const auto read = [&](u32 turn) {");
    find_position("min(turn, turns - 1)", "turns");
    std::string members, names, unpacking;
    for (const ScalarCode::Fetched& fetched : fetch_early([](int /*load*/) { return true; })) {
      members += fmt::format(" {} {};", fetched.type, fetched.name);
      names += fetched.name + ", ";
      unpacking += fmt::format(" const auto {0} = next.{0};", fetched.name);
    }
    code_.line(fmt::format(R"(struct Read {{{} }};
  return Read{{{}}};
  }};
  wait_for_previous();
  auto next = read(blockIdx.x);
#pragma unroll 1
  for (u32 turn = blockIdx.x; turn < turns; turn += gridDim.x) {{
 {}
  next = read(turn + gridDim.x);)",
                           members, names, unpacking));
    find_position("turn", "turns");
  }

  // Writes what `instruction` needs from outside the inner loop, so that it stays in scope after it.
  void hoist(int instruction, std::vector<bool>& seen) {
    for (const int operand : operands_of(program_.code[instruction])) {
      if (seen[operand]) continue;
      seen[operand] = true;
      if (code_.is_inner(operand)) {
        hoist(operand, seen);
      } else {
        for (int lane = 0; lane < lanes_of(operand); ++lane) code_.value(operand, 0, lane);
      }
    }
  }

  void over_inner_axes(const std::vector<int>& roots, const std::function<void(int root, int copy)>& body) {
    if (roots.empty()) return;
    if (!held_) {
      std::vector<bool> seen(program_.code.size());
      for (const int root : roots) hoist(root, seen);
      code_.line(fmt::format("#pragma unroll {}\n  for (Offset inner = sharer; inner < {}; inner += {}) {{",
                             mapping_.blocks > 1 ? 8 : 4, size_source(inner_count_), mapping_.all_sharers()));
      code_.line("constexpr bool inside0 = true;");
      define_axes("inner", program_.outer, program_.rank(), 0);
    }
    for (int copy = 0; copy < copies_; ++copy) {
      for (const int root : roots) body(root, copy);
    }
    if (!held_) {
      code_.line("}");
      code_.forget_inner();
    }
  }

  void reduce_stage(int stage) {
    const std::vector<int> reductions = instructions([&](int i, const Instruction& instruction) {
      return instruction.code == Code::Reduce && placements_[i].stage == stage;
    });
    const bool lanes_are_inner = mapping_.vector_axis >= program_.outer;
    const auto lanes = [&](int reduction) { return lanes_are_inner ? mapping_.width : lanes_of(reduction); };
    // Two running totals halve the chain of dependent additions.
    const auto totals = [&](int reduction) { return lanes_are_inner ? 2 : lanes_of(reduction); };
    for (const int i : reductions) {
      const Instruction& here = program_.code[i];
      for (int total = 0; total < totals(i); ++total) {
        code_.line(fmt::format("{} r{}_{} = {};", type_name(here.type), i, total,
                               literal(here.type, identity_of(here.op, here.type))));
      }
    }
    over_inner_axes(reductions, [&](int i, int copy) {
      for (int lane = 0; lane < lanes(i); ++lane) {
        const std::string term = code_.value(program_.code[i].args[0], copy, lane);
        code_.line(fmt::format("if (inside{0}) r{1}_{2} = op_{3}(r{1}_{2}, {4});", copy, i, lane % totals(i),
                               info(program_.code[i].op).name, term));
      }
    });
    for (const int i : reductions) {
      const Op op = program_.code[i].op;
      if (lanes_are_inner) code_.line(fmt::format("r{0}_0 = op_{1}(r{0}_0, r{0}_1);", i, info(op).name));
      std::string parts;
      for (int lane = 0; lane < lanes_of(i); ++lane) {
        parts += fmt::format("r{}_{}, ", i, lane);
        code_.define(i, lane, fmt::format("r{}[{}]", i, lane));
      }
      code_.line(fmt::format("{} r{}[] = {{{}}};", type_name(program_.code[i].type), i, parts));
      code_.line(fmt::format("across_threads<{}, {}, {}>(r{}, {});", mapping_.sharers,
                             mapping_.sharers_adjacent ? 1 : positions(), mapping_.threads, i, combiner(op)));
      if (mapping_.blocks == 1) continue;
      code_.line(fmt::format("across_blocks<{0}, {1}, {2}>(r{0}, position, own_sharer, {3});", i, mapping_.blocks,
                             positions(), combiner(op)));
    }
  }

  void write_effects() {
    const auto effects = [&](bool inner) {
      return instructions([&](int i, const Instruction& instruction) {
        return instruction.has_effect() && code_.is_inner(i) == inner;
      });
    };
    for (const int i : effects(false)) code_.effect(i, 0, "live && sharer == 0");
    over_inner_axes(effects(true),
                    [&](int i, int copy) { code_.effect(i, copy, fmt::format("live && inside{}", copy)); });
  }

  const Group& group_;
  const Program& program_;
  const LoopMapping& mapping_;
  Shape loops_;
  Expr inner_count_;
  std::vector<Placement> placements_;
  ScalarCode code_;
  bool held_;
  int copies_;
};

}  // namespace

Shape LoopMapping::loops_of(const Program& program) const {
  Shape loops = program.loops;
  if (width > 1) loops[vector_axis] = floor_div(loops[vector_axis], width);
  return loops;
}

std::string loop_source(const Group& group, const LoopMapping& mapping) { return LoopWriter(group, mapping).write(); }

}  // namespace cupola::cuda
