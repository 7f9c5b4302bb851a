#include "backends/cuda/codegen.hpp"

#include <algorithm>
#include <set>

#include "backends/cuda/scalar_code.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

using Code = Instruction::Code;

void collect_symbols(const Expr& expr, std::set<int>& symbols) {
  for_each_atom(expr, [&](const Atom& atom) {
    if (atom.kind == Atom::Kind::Symbol) symbols.insert(atom.id);
  });
}

std::set<int> symbols_of(const Group& group) {
  std::set<int> symbols;
  for (const Group& stage : group.before) symbols.merge(symbols_of(stage));
  collect_symbols(group.trips.value_or(0), symbols);
  for (const Expr& extent : group.program.loops) collect_symbols(extent, symbols);
  for (const Instruction& instruction : group.program.code) collect_symbols(instruction.index, symbols);
  for (const Slot& slot : group.slots) collect_symbols(slot.count, symbols);
  for (const Operand* operand : operands_of(group.core)) {
    collect_symbols(operand->offset, symbols);
    for (const Expr& size : operand->shape) collect_symbols(size, symbols);
    for (const Expr& stride : operand->strides) collect_symbols(stride, symbols);
  }
  return symbols;
}

// Half of int's range, which leaves room for rounding up to tiles.
bool needs_wide_offsets(const Group& group) {
  const auto is_large = [](const Expr& count) { return count.range().max > INT32_MAX / 2; };
  const std::span loops(group.program.loops);
  bool large = is_large(element_count(loops.first(group.program.outer))) ||
               is_large(element_count(loops.subspan(group.program.outer)));
  for (const Slot& slot : group.slots) large = large || is_large(slot.count);
  return large;
}

}  // namespace

std::string type_name(DType dtype) {
  switch (dtype) {
    case DType::Bool: return "bool";
    case DType::U8: return "u8";
    case DType::I8: return "i8";
    case DType::I16: return "i16";
    case DType::I32: return "i32";
    case DType::I64: return "i64";
    case DType::F8E4M3: return "f8e4m3";
    case DType::F16: return "f16";
    case DType::BF16: return "bf16";
    case DType::F32: return "float";
    default: return "double";
  }
}

std::string operands_source(const Group& group) {
  std::string text = fmt::format("#include \"reduce.cuh\"\nusing Offset = {};\nstruct Operands {{\n",
                                 needs_wide_offsets(group) ? "i64" : "int");
  for (size_t i = 0; i < group.slots.size(); ++i)
    text += fmt::format("  {}* b{};\n", type_name(group.slots[i].dtype), i);
  for (const int symbol : symbols_of(group)) text += fmt::format("  i64 s{};\n", symbol);
  std::string addresses;
  for (size_t i = 0; i < group.slots.size(); ++i) addresses += fmt::format(" | u64(p.b{})", i);
  return text + fmt::format(R"(  int* index_error;
  i64 backwards;
}};
INLINE u32 in_order(const Operands& p, u32 n, u32 count) {{ return p.backwards ? count - 1 - n : n; }}
INLINE u64 any_address(const Operands& p) {{ return u64(p.index_error){}; }}
)",
                            addresses);
}

void add_operands(Arguments& arguments, const Group& group, const Launcher& launcher, const Call& call) {
  for (void* slot : call.slots.first(group.slots.size())) arguments.add(slot);
  if (!call.sizes.empty()) {
    for (const int symbol : symbols_of(group)) arguments.add(call.sizes[symbol]);
  }
  arguments.add(launcher.index_error_flag());
  arguments.add(int64_t{call.backwards});
}

std::string size_source(const Expr& size) {
  return size.is_constant() ? std::to_string(size.offset()) : "Offset(" + expr_source(size, "i64") + ")";
}

std::string epilogue_source(const Group& group, int width, std::string_view name, const std::vector<int>& returned,
                            int together) {
  const std::vector<Instruction>& program = group.program.code;
  const int64_t distance = pair_distance(group.core);
  if (distance > 0) together = 2;
  const int lanes = width / together;
  ScalarCode code(group, 1, lanes);
  const std::string row = "  const Offset i0 = row;\n",
                    column = "  const Offset i1 = plain_div(column, Offset(kWidth));\n";
  std::string parts, unpacking;
  const auto part = [&](std::string_view type, std::string_view member, bool by_row, bool by_column) {
    std::string members, names;
    for (int i = 0; i < std::ssize(program); ++i) {
      const Expr& index = program[i].index;
      if (program[i].code != Code::Load || depends_on(index, Atom::Kind::Value)) continue;
      const bool varies_by_column = depends_on(index, Atom::Kind::Axis, 1);
      if (varies_by_column != by_column || (by_column && depends_on(index, Atom::Kind::Axis, 0) != by_row)) continue;
      for (const ScalarCode::Fetched& fetched : code.fetch(i, 0)) {
        members += fmt::format(" {} {};", fetched.type, fetched.name);
        names += fetched.name + ", ";
        unpacking += fmt::format("  const auto& {0} = loaded.{1}.{0};\n", fetched.name, member);
      }
    }
    parts += fmt::format(
        "struct {0} {{{1} }};\nstatic INLINE {0} load_{2}(const Operands& p{3}{4}) {{\n{5}{6}{7}  return "
        "{{{8}}};\n}}\n",
        type, members, member, by_row ? ", Offset row" : "", by_column ? ", Offset column" : "", by_row ? row : "",
        by_column ? column : "", code.take_text(), names);
  };
  part("Column", "column", false, true);
  part("Row", "row", true, false);
  part("Element", "element", true, true);

  for (int i = 0; i < std::ssize(program); ++i) {
    const Instruction& here = program[i];
    for (int lane = 0; here.code == Code::Accumulator && lane < lanes; ++lane)
      code.define(i, lane, fmt::format("sums[{}]", lane * together + here.index.constant()));
    const bool is_only_returned = std::ranges::count(returned, here.slot) > 0 && !group.slots[here.slot].written;
    if (here.has_effect() && !is_only_returned) code.effect(i, 0, "inside");
  }
  std::string measured = "{}", stored;
  for (const int slot : returned) {
    const auto store =
        std::ranges::find_if(program, [&](const Instruction& here) { return here.writes() && here.slot == slot; });
    for (int lane = 0; lane < lanes; ++lane) stored += code.value(store->args[0], 0, lane) + ", ";
    measured = fmt::format("rounded<{}, kWidth>({{{}}})", type_name(group.slots[slot].dtype), stored);
  }
  const Expr position = Expr::axis(1, product_shape(group)[1]);
  const std::string source =
      expr_source(distance > 0 ? paired_column(distance, floor_div(position, 2), mod(position, 2)) : position, "Offset",
                  [](const Atom&) { return "column"; });
  return fmt::format(R"(struct {} {{
static constexpr int kWidth = {};
static INLINE Offset source_column(Offset column) {{ return {}; }}
{}struct Loaded {{ Column column; Row row; Element element; }};
static INLINE Loaded load(const Operands& p, Offset row, Offset column) {{
  return {{load_column(p, column), load_row(p, row), load_element(p, row, column)}};
}}
static INLINE Vector<float, kWidth> finish(const Operands& p, Offset row, Offset column, const Loaded& loaded,
                                           const float (&sums)[kWidth], bool inside = true) {{
{}{}{}{}  return {};
}}
}};
)",
                     name, width, source, parts, row, column, unpacking, code.take_text(), measured);
}

}  // namespace cupola::cuda
