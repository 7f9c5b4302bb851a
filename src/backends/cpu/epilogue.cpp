#include "backends/cpu/epilogue.hpp"

#include <algorithm>
#include <cmath>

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
    return Activation::None;
  }

 private:
  const std::vector<Instruction>& code_;
};

// Where a load or a store covers evenly spaced, contiguous rows of F32.
std::optional<Window> rows_of(const Instruction& access, const std::vector<Slot>& slots) {
  const auto down = stride_along(access.index, 0), across = stride_along(access.index, 1);
  if (slots[access.slot].dtype != DType::F32 || depends_on(access.index, Atom::Kind::Value) || !down || !across ||
      !down->is_constant() || *across != 1) {
    return std::nullopt;
  }
  return Window{.slot = access.slot, .offset = access.index.offset(), .strides = {down->constant(), 1}};
}

}  // namespace

Epilogue::Epilogue(const Group& group, Sizes sizes, int64_t rows, int64_t columns) {
  const Program program = with_sizes(group.program, sizes);
  if (!match(program, group.slots)) program_ = compile_tiles(program, group.slots, {0, 1, rows, columns});
}

bool Epilogue::match(const Program& program, const std::vector<Slot>& slots) {
  const std::vector<Instruction>& code = program.code;
  const auto has_effect = [](const Instruction& each) { return each.writes() || each.code == Code::Check; };
  if (std::ranges::count_if(code, has_effect) != 1) return false;
  const Instruction& store = *std::ranges::find_if(code, has_effect);
  const auto result = store.code == Code::Store && store.args[1] < 0 ? rows_of(store, slots) : std::nullopt;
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

Epilogue::Runner::Runner(const Epilogue& epilogue, const Call& call, std::byte* scratch)
    : epilogue_(epilogue), interpreter_(epilogue.program_, call, scratch) {
  if (!epilogue.takes_one_pass()) return;
  const auto block_of = [&](const Window& window) { return window.block(call, 0, window.strides[0], 1); };
  addends_[0] = addends_[1] = result_ = block_of(epilogue.result_);
  std::ranges::transform(epilogue.addends_, addends_, block_of);
}

}  // namespace cupola::cpu
