// One step of a recurrent layer.
#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

Value from_input(Call& c) { return widen(linear(c.tensor("input"), c.tensor("w_ih"), c.optional_tensor("b_ih"))); }
Value from_state(Call& c, Value state) { return widen(linear(state, c.tensor("w_hh"), c.optional_tensor("b_hh"))); }

Value gate(Value gates, int which, Value state) {
  return slice(gates, gates.rank() - 1, state.size(-1) * which, state.size(-1));
}

Item lstm_cell(Call& c) {
  const std::vector<Value> states = c.tensors("hx");
  const Value state = states.at(0);
  const auto [inputs, previous] = broadcast(from_input(c), from_state(c, state));
  const Value gates = inputs + previous;
  const Value cell = sigmoid(gate(gates, 1, state)) * conform(widen(states.at(1)), state.shape()) +
                     sigmoid(gate(gates, 0, state)) * unary(Op::Tanh, gate(gates, 2, state));
  const Value hidden = sigmoid(gate(gates, 3, state)) * unary(Op::Tanh, cell);
  return tuple({cast(hidden, state.dtype()), cast(cell, state.dtype())});
}

Value gru_cell(Call& c) {
  const Value state = c.tensor("hx");
  const auto [inputs, previous] = broadcast(from_input(c), from_state(c, state));
  const Value reset = sigmoid(gate(inputs, 0, state) + gate(previous, 0, state));
  const Value update = sigmoid(gate(inputs, 1, state) + gate(previous, 1, state));
  const Value candidate = unary(Op::Tanh, gate(inputs, 2, state) + reset * gate(previous, 2, state));
  return cast((expand(widen(state), candidate.shape()) - candidate) * update + candidate, state.dtype());
}

Value plain_cell(Call& c) {
  const auto [inputs, previous] = broadcast(from_input(c), from_state(c, c.tensor("hx")));
  const Value total = inputs + previous;
  return cast(c.op() == "rnn_relu_cell" ? maximum(total, 0) : unary(Op::Tanh, total), c.tensor("hx").dtype());
}

constexpr Name kCellParameters = "input,hx,w_ih,w_hh,b_ih,b_hh";

constexpr Operator kOperators[] = {
    {"lstm_cell", kCellParameters, lstm_cell},
    {"gru_cell", kCellParameters, gru_cell},
    {"rnn_tanh_cell rnn_relu_cell", kCellParameters, plain_cell},
};

}  // namespace

Operators recurrent_operators() { return kOperators; }

}  // namespace cupola::lowering
