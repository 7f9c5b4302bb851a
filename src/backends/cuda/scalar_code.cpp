#include "backends/cuda/scalar_code.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backends/cuda/codegen.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

using Code = Instruction::Code;

bool fits_int(const Expr& expr) {
  const auto fits = [](const Expr& part) { return part.range().min > INT32_MIN && part.range().max < INT32_MAX; };
  bool all = fits(expr) && fits(expr - expr.offset());
  for_each_atom(expr, [&](const Atom& atom) { all = all && fits(atom.a) && fits(atom.b); });
  return all;
}

std::string atom_source(const Atom& atom, const std::string& type,
                        const std::function<std::string(const Atom&)>& variable) {
  if (atom.kind == Atom::Kind::Symbol) return fmt::format("{}(p.s{})", type, atom.id);
  if (atom.is_variable()) return fmt::format("{}({})", type, variable(atom));
  // Inside a loop the divisor of a position is an extent, which is not 0 there.
  const bool plain = atom.a.range().min >= 0 && (atom.b.range().min > 0 || !atom.is_size);
  std::string function = atom.kind == Atom::Kind::Min ? "op_min" : "op_max";
  if (atom.kind == Atom::Kind::FloorDiv) function = plain ? "plain_div" : "floor_div";
  if (atom.kind == Atom::Kind::Mod) function = plain ? "plain_mod" : "floor_mod";
  return fmt::format("{}({}, {})", function, expr_source(atom.a, type, variable), expr_source(atom.b, type, variable));
}

}  // namespace

std::string expr_source(const Expr& expr, const std::string& type,
                        const std::function<std::string(const Atom&)>& variable) {
  std::string text;
  for (const Expr::Term& term : expr.terms()) {
    for (const AtomPtr& factor : term.factors) text += atom_source(*factor, type, variable) + " * ";
    text += fmt::format("{} + ", term.coefficient);
  }
  return fmt::format("{}({}{})", type, text, expr.offset());
}

std::string literal(DType type, Scalar value) {
  const double real = as_double(value);
  switch (type) {
    case DType::Bool: return real != 0 ? "true" : "false";
    case DType::I64: return fmt::format("i64({}ull)", static_cast<uint64_t>(as_int(value)));
    case DType::F32: return fmt::format("__uint_as_float({:#x}u)", std::bit_cast<uint32_t>(static_cast<float>(real)));
    default: return fmt::format("__longlong_as_double({:#x}ull)", std::bit_cast<uint64_t>(real));
  }
}

std::string combiner(Op op) { return fmt::format("[](auto a, auto b) {{ return op_{}(a, b); }}", info(op).name); }

ScalarCode::ScalarCode(const Group& group, int vector_axis, int width)
    : group_(group),
      code_(group.program.code),
      placements_(place(group.program)),
      vector_axis_(vector_axis),
      width_(width),
      stores_only_halves_(std::all_of(code_.begin(), code_.end(),
                                      [&](const Instruction& instruction) {
                                        return !instruction.writes() || is_half(group.slots[instruction.slot].dtype) ||
                                               saturates(instruction);
                                      })),
      stores_only_bytes_(
          std::ranges::all_of(code_, [&](const Instruction& here) { return !here.writes() || saturates(here); })) {}

bool ScalarCode::saturates(const Instruction& store) const {
  const Instruction& source = code_[store.args[0]];
  return store.code == Code::Store && source.code == Code::Saturate && source.narrow == group_.slots[store.slot].dtype;
}

std::string ScalarCode::axis_name(int axis, int copy) const {
  return axis < group_.program.outer ? fmt::format("i{}", axis) : fmt::format("i{}_{}", axis, copy);
}

bool ScalarCode::varies_with_lane(int instruction) const {
  return width_ > 1 && (placements_[instruction].axes >> vector_axis_ & 1U) != 0;
}

ScalarCode::Key ScalarCode::key(int instruction, int copy, int lane) const {
  return {instruction, is_inner(instruction) ? copy : 0, varies_with_lane(instruction) ? lane : 0};
}

// Lanes past the end of a ragged axis repeat its last element.
Expr ScalarCode::at_lane(const Expr& index, int lane) const {
  if (width_ == 1) return index;
  const Expr& extent = group_.program.loops[vector_axis_];
  std::vector<Expr> axes = axes_of(group_.program.loops);
  const Expr position = Expr::axis(vector_axis_, ceil_div(extent, width_)) * width_ + lane;
  axes[vector_axis_] = exact_div(extent, width_) ? position : min(position, extent - 1);
  return substitute_axes(index, axes);
}

std::optional<int> ScalarCode::lane_step(int instruction) const {
  const Expr& index = code_[instruction].index;
  bool gathers = false;
  for_each_atom(index,
                [&](const Atom& atom) { gathers |= atom.kind == Atom::Kind::Value && varies_with_lane(atom.id); });
  if (width_ == 1 || gathers) return std::nullopt;
  const Expr first = at_lane(index, 0);
  const int step = at_lane(index, 1) == first ? 0 : 1;
  for (int lane = 1; lane < width_; ++lane) {
    if (at_lane(index, lane) != first + step * lane) return std::nullopt;
  }
  return step == 0 || exact_div(first, width_) ? std::optional(step) : std::nullopt;
}

bool ScalarCode::is_same_in_each_lane(int instruction) const {
  const Instruction& here = code_[instruction];
  if (!varies_with_lane(instruction)) return true;
  if (here.code == Code::Index) return lane_step(instruction) == 0;
  return here.code == Code::Apply &&
         std::ranges::all_of(here.args, [&](int arg) { return arg < 0 || is_same_in_each_lane(arg); });
}

std::string ScalarCode::index_source(const Expr& index, int copy, int lane) {
  const Expr position = at_lane(index, lane);
  return expr_source(position, fits_int(position) ? "int" : "i64", [&](const Atom& atom) {
    return atom.kind == Atom::Kind::Axis ? axis_name(atom.id, copy) : value(atom.id, copy, lane);
  });
}

std::string ScalarCode::address(int instruction, int copy, int lane) {
  return fmt::format("p.b{} + {}", code_[instruction].slot, index_source(code_[instruction].index, copy, lane));
}

std::vector<ScalarCode::Fetched> ScalarCode::fetch(int instruction, int copy) {
  if (elements_.contains(key(instruction, copy, 0))) return {};
  const std::string type = type_name(group_.slots[code_[instruction].slot].dtype);
  const std::optional<int> step = lane_step(instruction);
  std::vector<Fetched> fetched;
  for (int lane = 0; lane < (varies_with_lane(instruction) ? width_ : 1); ++lane) {
    if (lane == 0 || !step) {
      const std::string from = address(instruction, copy, lane);
      fetched.push_back({step == 1 ? fmt::format("Pack<{}, {}>", type, width_) : type,
                         fmt::format("m{}_{}_{}", instruction, copy, lane)});
      line(fmt::format("const {0} {1} = *reinterpret_cast<const {0}*>({2});", fetched.back().type, fetched.back().name,
                       from));
    }
    elements_[key(instruction, copy, lane)] = fetched.back().name + (step == 1 ? fmt::format("[{}]", lane) : "");
  }
  return fetched;
}

std::string ScalarCode::function_name(const Instruction& instruction) const {
  const Op op = instruction.op;
  if (op == Op::Gelu && stores_only_bytes_ && instruction.type == DType::F32) return "coarse_gelu";
  const bool quick = stores_only_halves_ && instruction.type == DType::F32 &&
                     (op == Op::Exp || op == Op::Sigmoid || op == Op::Tanh || op == Op::Gelu);
  return fmt::format("{}_{}", quick ? "quick" : "op", info(op).name);
}

std::string ScalarCode::compute(int instruction, int copy, int lane) {
  const Instruction& here = code_[instruction];
  std::string args;
  for (const int arg : here.args) args += arg < 0 ? "" : (args.empty() ? "" : ", ") + value(arg, copy, lane);
  switch (here.code) {
    case Code::Constant: return literal(here.type, here.value);
    case Code::Index: return index_source(here.index, copy, lane);
    case Code::Load: fetch(instruction, copy); return elements_.at(key(instruction, copy, lane));
    case Code::Apply: return fmt::format("{}({})", function_name(here), args);
    case Code::Cast: {
      const Instruction& source = code_[here.args[0]];
      const DType from = source.code == Code::Load ? group_.slots[source.slot].dtype : source.type;
      if (here.narrow == DType::F32 && is_quantised(from) && is_integer(from)) {
        return fmt::format("byte_to_float({}({}))", type_name(from), args);
      }
      return fmt::format("{}({}({}))", type_name(here.narrow), type_name(here.type), args);
    }
    case Code::Saturate: return fmt::format("saturate<{}>({})", type_name(here.narrow), args);
    default: fail(ErrorKind::Internal, "instruction {} is used before it is defined", instruction);
  }
}

std::string ScalarCode::value(int instruction, int copy, int lane) {
  const Key where = key(instruction, copy, lane);
  if (const auto known = values_.find(where); known != values_.end()) return known->second;
  const std::string name = fmt::format("v{}_{}_{}", instruction, std::get<1>(where), std::get<2>(where));
  const std::string source = compute(instruction, std::get<1>(where), std::get<2>(where));
  line(fmt::format("const {} {} = {};", type_name(code_[instruction].type), name, source));
  return values_[where] = name;
}

void ScalarCode::define(int instruction, int lane, std::string name) {
  values_[key(instruction, 0, lane)] = std::move(name);
}

void ScalarCode::forget_inner() {
  const auto inner = [&](const auto& entry) { return is_inner(std::get<0>(entry.first)); };
  std::erase_if(values_, inner);
  std::erase_if(elements_, inner);
}

void ScalarCode::effect(int instruction, int copy, const std::string& guard) {
  const Instruction& here = code_[instruction];
  const int lanes = varies_with_lane(instruction) ? width_ : 1;
  if (here.code == Code::Store && (here.args[1] < 0 || is_same_in_each_lane(here.args[1])) &&
      lane_step(instruction) == 1) {
    const std::string condition = here.args[1] < 0 ? guard : guard + " && " + value(here.args[1], copy, 0);
    // Saturating takes two values at a time, so the store does it.
    const int source = saturates(here) ? code_[here.args[0]].args[0] : here.args[0];
    std::string values, type = type_name(group_.slots[here.slot].dtype), to = address(instruction, copy, 0);
    for (int lane = 0; lane < lanes; ++lane) values += value(source, copy, lane) + ", ";
    if (saturates(here)) {
      type = fmt::format("Saturating<{}>", type);
      to = fmt::format("reinterpret_cast<{}*>({})", type, to);
    }
    line(fmt::format("store_pack_if<{}, {}, {}>({}, {}, {{{}}});", type, type_name(code_[source].type), width_,
                     condition, to, values));
    return;
  }
  for (int lane = 0; lane < lanes; ++lane) {
    std::string condition = guard;
    if (lane > 0 && !exact_div(group_.program.loops[vector_axis_], width_)) {
      condition += fmt::format(" && {} * {} + {} < {}", axis_name(vector_axis_, copy), width_, lane,
                               size_source(group_.program.loops[vector_axis_]));
    }
    if (here.args[1] >= 0) condition += " && " + value(here.args[1], copy, lane);
    const std::string operand = value(here.args[0], copy, lane);
    if (here.code == Code::Check) {
      line(fmt::format("if ({} && !{}) *p.index_error = 1;", condition, operand));
      continue;
    }
    const DType dtype = group_.slots[here.slot].dtype;
    const std::string to = address(instruction, copy, lane);
    if (here.code == Code::Store) {
      line(fmt::format("if ({}) *({}) = {}({});", condition, to, type_name(dtype), operand));
    } else if (here.op == Op::Add && (dtype == DType::F32 || dtype == DType::F64)) {
      line(fmt::format("if ({}) atomicAdd({}, {});", condition, to, operand));
    } else {
      line(fmt::format("if ({}) combine_atomically({}, {}, {});", condition, to, operand, combiner(here.op)));
    }
  }
}

}  // namespace cupola::cuda
