#include "backends/cpu/epilogue.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "fuse/program.hpp"

namespace cupola::cpu {
namespace {

using Code = Instruction::Code;

// Takes a program apart from its result backwards. -1 stands for no match, and matches nothing.
class Reader {
 public:
  explicit Reader(const Program& program) : code_(program.code) {}

  bool applies(int id, Op op) const {
    return id >= 0 && code_[id].code == Code::Apply && code_[id].op == op && code_[id].type == DType::F32;
  }

  // The other operand, where `id` applies `op` to one that is `wanted`.
  template <class Test>
  int beside(int id, Op op, Test wanted) const {
    if (!applies(id, op)) return -1;
    const auto& args = code_[id].args;
    return wanted(args[1]) ? args[0] : wanted(args[0]) ? args[1] : -1;
  }

  int beside_constant(int id, Op op, float& value) const {
    return beside(id, op, [&](int arg) {
      if (code_[arg].code != Code::Constant) return false;
      value = static_cast<float>(as_double(code_[arg].value));
      return !std::isnan(value);
    });
  }

  int beside_number(int id, Op op, float number) const {
    float value = 0;
    const int other = beside_constant(id, op, value);
    return value == number ? other : -1;
  }

  // Moves `id` to the activation's argument.
  Activation activation(int& id, float& low, float& high) const {
    const auto is = [&](int argument) {
      if (argument >= 0) id = argument;
      return argument >= 0;
    };
    if (is(applies(id, Op::Gelu) ? code_[id].args[0] : -1)) return Activation::Gelu;
    if (is(beside_constant(id, Op::Max, low))) return Activation::Floor;
    if (is(beside_constant(beside_constant(id, Op::Min, high), Op::Max, low))) return Activation::Clamp;
    for (int side = 0; side < 2 && applies(id, Op::Mul); ++side) {
      const int x = code_[id].args[side], gate = code_[id].args[1 - side];
      if (applies(gate, Op::Sigmoid) && code_[gate].args[0] == x && is(x)) return Activation::Silu;
      const int clipped = beside_number(gate, Op::Mul, 1.0f / 6);
      const int shifted = beside_number(beside_number(clipped, Op::Min, 6), Op::Max, 0);
      if (beside_number(shifted, Op::Add, 3) == x && is(x)) return Activation::HardSwish;
    }
    return is(tanh_gelu_argument(id, low, high)) ? Activation::TanhGelu : Activation::None;
  }

 private:
  using Cubic = std::array<double, 4>;  // lowest power first

  // As a polynomial in `x`, if it is one within a few operations.
  std::optional<Cubic> as_cubic(int id, int x, int depth = 6) const {
    if (id == x) return Cubic{0, 1};
    if (code_[id].code == Code::Constant) return Cubic{as_double(code_[id].value)};
    const bool adds = applies(id, Op::Add);
    if (depth == 0 || (!adds && !applies(id, Op::Mul))) return std::nullopt;
    const auto a = as_cubic(code_[id].args[0], x, depth - 1), b = as_cubic(code_[id].args[1], x, depth - 1);
    if (!a || !b) return std::nullopt;
    Cubic result{};
    for (size_t i = 0; i < result.size(); ++i) {
      if (adds) result[i] += (*a)[i] + (*b)[i];
      for (size_t j = 0; j < result.size() && !adds; ++j) {
        const double term = (*a)[i] * (*b)[j];
        if (i + j >= result.size() && term != 0) return std::nullopt;
        if (i + j < result.size()) result[i + j] += term;
      }
    }
    return result;
  }

  // Models write this function out, each in an order of its own, and PyTorch's own is lowered to x * sigmoid(2u).
  int tanh_gelu_argument(int id, float& linear, float& cubic) const {
    for (int side = 0; side < 2 && applies(id, Op::Mul); ++side) {
      const int factor = code_[id].args[side], gate = code_[id].args[1 - side];
      const bool by_sigmoid = applies(gate, Op::Sigmoid);
      const int x = by_sigmoid ? factor : beside_number(factor, Op::Mul, 0.5f);
      const int curve = by_sigmoid ? gate : beside_number(gate, Op::Add, 1);
      if (x < 0 || (!by_sigmoid && !applies(curve, Op::Tanh))) continue;
      const std::optional<Cubic> terms = as_cubic(code_[curve].args[0], x);
      if (!terms || (*terms)[0] != 0 || (*terms)[2] != 0) continue;
      linear = static_cast<float>((*terms)[1] / (by_sigmoid ? 2 : 1));
      cubic = static_cast<float>((*terms)[3] / (by_sigmoid ? 2 : 1));
      if (linear > 0.5f && linear < 1 && cubic > 0.01f && cubic < 0.1f) return x;
    }
    return -1;
  }

  const std::vector<Instruction>& code_;
};

// Where a load or a store has constant strides.
std::optional<Window> window_of(const Instruction& access, const std::vector<Slot>& slots) {
  const auto down = stride_along(access.index, 0), across = stride_along(access.index, 1);
  if (depends_on(access.index, Atom::Kind::Value) || !down || !across || !down->is_constant() ||
      !across->is_constant()) {
    return std::nullopt;
  }
  return Window{.slot = access.slot,
                .dtype = slots[access.slot].dtype,
                .offset = access.index.offset(),
                .strides = {down->constant(), across->constant()}};
}

// Where it covers evenly spaced, contiguous rows of this type.
std::optional<Window> rows_of(const Instruction& access, const std::vector<Slot>& slots, DType dtype = DType::F32) {
  const auto window = window_of(access, slots);
  return window && window->dtype == dtype && window->strides[1] == 1 ? window : std::nullopt;
}

bool is_byte(DType dtype) { return dtype == DType::I8 || dtype == DType::U8; }

}  // namespace

Epilogue::Epilogue(const Group& group, Sizes sizes, int64_t rows, int64_t columns) {
  const Program program = with_sizes(group.program, sizes);
  const Instruction* store = only_store(program);
  if (store != nullptr && (match_plain(program, *store, group.slots) || match_scaled(program, *store, group.slots)))
    return;
  program_ = compile_tiles(program, group.slots, {0, 1, rows, columns});
}

bool Epilogue::match_plain(const Program& program, const Instruction& store, const std::vector<Slot>& slots) {
  const std::vector<Instruction>& code = program.code;
  const auto result = rows_of(store, slots);
  if (!result) return false;
  result_ = *result;

  const Reader reader(program);
  int id = store.args[0];
  activation_ = reader.activation(id, low_, high_);
  const auto take_addend = [&](int arg) {
    const auto addend = code[arg].code == Code::Load ? rows_of(code[arg], slots) : std::nullopt;
    if (addend) addends_.insert(addends_.begin(), *addend);
    return addend.has_value();
  };
  while (addends_.size() < 2 && reader.applies(id, Op::Add)) id = reader.beside(id, Op::Add, take_addend);
  if (id < 0 || code[id].code != Code::Accumulator || code[id].type != DType::F32) return false;
  finish_ = layer_kernels().ending(activation_, static_cast<int>(addends_.size()));
  return true;
}

bool Epilogue::match_scaled(const Program& program, const Instruction& store, const std::vector<Slot>& slots) {
  using enum ScaledEnding::Term;
  const std::vector<Instruction>& code = program.code;
  int id = store.args[0];
  const bool saturates = code[id].code == Code::Saturate && is_byte(code[id].narrow);
  const auto result = rows_of(store, slots, saturates ? code[id].narrow : DType::F32);
  if (!result) return false;
  result_ = *result;
  if (saturates) id = code[id].args[0];

  const Reader reader(program);
  // Moves `at` past an operation with a number for each column, if it is one.
  const auto take = [&](int& at, Op op, Term& term) {
    const int other = reader.beside(at, op, [&](int arg) {
      if (code[arg].code == Code::Constant) {
        term.number = static_cast<float>(as_double(code[arg].value));
        return true;
      }
      const auto row = code[arg].code == Code::Load ? window_of(code[arg], slots) : std::nullopt;
      if (!row || row->dtype != DType::F32 || row->strides[0] != 0 || (row->strides[1] != 0 && row->strides[1] != 1))
        return false;
      term.loaded = row;
      return true;
    });
    if (other >= 0) at = other;
    return other >= 0;
  };
  const auto take_shortcut = [&](int arg) {
    Term scale;
    take(arg, Op::Mul, scale);
    if (code[arg].code != Code::Cast || code[arg].narrow != DType::F32) return false;
    const Instruction& load = code[code[arg].args[0]];
    if (load.code != Code::Load || !is_byte(slots[load.slot].dtype)) return false;
    shortcut_ = rows_of(load, slots, slots[load.slot].dtype);
    terms_[kShortcutScale] = std::move(scale);
    return shortcut_.has_value();
  };

  const bool has_factor = take(id, Op::Mul, terms_[kFactor]);
  const Activation activation = reader.activation(id, low_, high_);
  if (activation != Activation::None && activation != Activation::Floor && activation != Activation::Clamp)
    return false;
  if (activation != Activation::Clamp) high_ = std::numeric_limits<float>::infinity();
  if (activation == Activation::None) low_ = -high_;
  if (const int rest = reader.beside(id, Op::Add, take_shortcut); rest >= 0) id = rest;
  if (!take(id, Op::Add, terms_[kBias])) terms_[kBias].number = -0.0f;  // which leaves the sign of a zero too
  take(id, Op::Mul, terms_[kScale]);
  if (code[id].code != Code::Accumulator || code[id].type != DType::F32) return false;
  finish_scaled_ = scaled_ending(result_.dtype, shortcut_ ? std::optional(shortcut_->dtype) : std::nullopt,
                                 has_factor || activation != Activation::None);
  return true;
}

Epilogue::Runner::Runner(const Epilogue& epilogue, const Call& call, std::byte* scratch)
    : epilogue_(epilogue), interpreter_(epilogue.program_, call, scratch) {
  const auto block_of = [&](const Window& window) {
    return window.block(call, 0, window.strides[0], window.strides[1]);
  };
  if (epilogue.finish_ != nullptr) {
    addends_[0] = addends_[1] = result_ = block_of(epilogue.result_);
    std::ranges::transform(epilogue.addends_, addends_, block_of);
  } else if (epilogue.finish_scaled_ != nullptr) {
    scaled_.result = block_of(epilogue.result_);
    if (epilogue.shortcut_) scaled_.shortcut = block_of(*epilogue.shortcut_);
    std::ranges::transform(epilogue.terms_, scaled_.terms, [&](const Term& term) {
      return term.loaded ? block_of(*term.loaded) : Block{const_cast<float*>(&term.number), 0, 0};
    });
    scaled_.low = epilogue.low_;
    scaled_.high = epilogue.high_;
  }
}

}  // namespace cupola::cpu
