// Recurrent layers, and their single steps.
#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

// The hidden state, and for an LSTM the cell's.
using States = std::vector<Value>;

// What a step applies to the hidden state. Only the first is always there.
struct StateWeights {
  Value weight, bias, projection;
};

// Of the states it reads only the last.
States after_gates(Name op, Value from_input, Value from_hidden, const States& states) {
  const DType dtype = states.back().dtype();
  const auto both = broadcast(widen(from_input), widen(from_hidden));
  const Value inputs = both[0], previous = both[1];
  const auto gate = [width = states.back().size(-1)](Value gates, int which) {
    return slice(gates, gates.rank() - 1, width * which, width);
  };
  if (op.starts_with("gru")) {
    const Value reset = sigmoid(gate(inputs, 0) + gate(previous, 0));
    const Value update = sigmoid(gate(inputs, 1) + gate(previous, 1));
    const Value candidate = unary(Op::Tanh, gate(inputs, 2) + reset * gate(previous, 2));
    return {cast((expand(widen(states.back()), candidate.shape()) - candidate) * update + candidate, dtype)};
  }
  const Value total = inputs + previous;
  if (op.starts_with("rnn"))
    return {cast(op.starts_with("rnn_relu") ? maximum(total, 0) : unary(Op::Tanh, total), dtype)};
  const Value forget = sigmoid(gate(total, 1));
  const Value cell = forget * conform(widen(states.back()), forget.shape()) +
                     sigmoid(gate(total, 0)) * unary(Op::Tanh, gate(total, 2));
  return {cast(sigmoid(gate(total, 3)) * unary(Op::Tanh, cell), dtype), cast(cell, dtype)};
}

States next_states(Name op, Value from_input, const States& states, const StateWeights& weights) {
  if (op.starts_with("lstm") && states.size() != 2) fail(ErrorKind::InvalidArgument, "an LSTM has two states");
  States next = after_gates(op, from_input, linear(states.at(0), weights.weight, weights.bias), states);
  if (weights.projection) next[0] = linear(next[0], weights.projection);
  return next;
}

// What a cell decomposes to on a GPU. Its last result serves only the backward pass.
Item fused_cell(Call& c) {
  const bool is_lstm = c.op().ends_with("lstm_cell");
  const auto biased = [&](Name gates, Name name) {
    const Value bias = c.optional_tensor(name), wide = widen(c.tensor(gates));
    return bias ? wide + widen(bias) : wide;
  };
  const Value state = c.tensor(is_lstm ? "cx" : "hx");
  States results = after_gates(is_lstm ? "lstm" : "gru", biased("input_gates", "input_bias"),
                               biased("hidden_gates", "hidden_bias"), {state});
  const Value unused = state.builder->fill(state.dtype(), {state.size(0), state.size(1) * (is_lstm ? 4 : 5)}, 0.0);
  return is_lstm ? tuple({results[0], results[1], unused}) : tuple({results[0], unused});
}

Item cell(Call& c) {
  const Value from_input = linear(c.tensor("input"), c.tensor("w_ih"), c.optional_tensor("b_ih"));
  const States next = next_states(c.op(), from_input, c.tensors("hx"), {c.tensor("w_hh"), c.optional_tensor("b_hh")});
  return next.size() == 1 ? Item(next[0]) : tuple({next[0], next[1]});
}

// Each state as [length + 1, batch, width]: the first one, then the one after each step of `from_inputs`.
States run_steps(Name op, Value from_inputs, const States& first, const StateWeights& weights) {
  Builder& outer = *from_inputs.builder;
  const auto body = std::make_shared<Graph>(Graph{.symbols = outer.graph().symbols});
  Builder builder(*body);
  std::vector<Value> operands;
  const auto pass = [&](Value operand, int first_axis = 0) {
    if (!operand) return Value{};
    operands.push_back(operand);
    return builder.input({}, operand.dtype(), sizes_between(operand, first_axis, operand.rank()));
  };
  States states;
  for (const Value state : first) states.push_back(pass(state));
  const Value from_input = pass(from_inputs, 1);
  Expr width = 0;
  for (const Value next :
       next_states(op, from_input, states, {pass(weights.weight), pass(weights.bias), pass(weights.projection)})) {
    builder.output({}, next);
    width = width + next.size(-1);
  }
  outer.graph().guards.insert(outer.graph().guards.end(), body->guards.begin(), body->guards.end());
  body->guards.clear();

  const Shape shape = {from_inputs.size(0) + 1, from_inputs.size(1), width};
  const Value all = outer.add(Prim::Loop, first[0].dtype(), shape, operands, LoopAttr{body, 1});
  States histories;
  Expr start = 0;
  for (const Value state : first) {
    histories.push_back(slice(all, 2, start, state.size(-1)));
    start = start + state.size(-1);
  }
  return histories;
}

Item layers(Call& c) {
  const int64_t depth = c.integer("num_layers"), directions = c.flag("bidirectional") ? 2 : 1;
  if (c.flag("train") && c.real("dropout") > 0 && depth > 1) refuse_training();
  Value x = c.flag("batch_first") ? transpose(c.tensor("input"), 0, 1) : c.tensor("input");
  const States given = c.tensors("hx");
  const std::vector<Value> parameters = c.tensors("params");
  const bool has_biases = c.flag("has_biases"), projects = given.at(0).size(-1) != given.back().size(-1);
  if (x.rank() != 3 || depth < 1 ||
      std::ssize(parameters) != depth * directions * (2 + (has_biases ? 2 : 0) + (projects ? 1 : 0))) {
    fail(ErrorKind::InvalidArgument, "its input and weights do not fit its layers");
  }
  const Expr length = x.size(0), batch = x.size(1);
  require_at_most(c.builder(), 1, length);

  auto parameter = parameters.begin();
  const auto take = [&](bool is_there = true) { return is_there ? *parameter++ : Value{}; };
  std::vector<States> last(given.size());
  for (int64_t layer = 0; layer < depth; ++layer) {
    std::vector<Value> outputs;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const auto in_order = [&](Value sequence) {
        return remap_axis(sequence, 0, length, [&](const Expr& i) { return direction == 0 ? i : length - 1 - i; });
      };
      const Value input_weight = take(), state_weight = take(), input_bias = take(has_biases);
      const StateWeights weights{state_weight, take(has_biases), take(projects)};
      States first;
      for (const Value state : given) {
        const Value all = conform(state, {depth * directions, batch, state.size(-1)});
        first.push_back(remove_axes(slice(all, 0, layer * directions + direction, 1), {0}));
      }
      // The inputs' share of the gates needs no earlier step, so one product serves for all.
      const States histories = run_steps(c.op(), linear(in_order(x), input_weight, input_bias), first, weights);
      outputs.push_back(in_order(slice(histories[0], 0, 1, length)));
      for (size_t i = 0; i < last.size(); ++i) last[i].push_back(slice(histories[i], 0, length, 1));
    }
    x = concat(outputs, 2);
  }
  Item::List results = {c.flag("batch_first") ? Item(Alias(transpose(x, 0, 1), std::vector{1, 0, 2})) : Item(x)};
  for (const States& parts : last) results.emplace_back(concat(parts, 0));
  return results;
}

constexpr Operator kOperators[] = {
    {"lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", "input,hx,w_ih,w_hh,b_ih,b_hh", cell},
    {"_thnn_fused_lstm_cell", "input_gates,hidden_gates,cx,input_bias,hidden_bias", fused_cell},
    {"_thnn_fused_gru_cell", "input_gates,hidden_gates,hx,input_bias,hidden_bias", fused_cell},
    {"lstm gru rnn_tanh rnn_relu", "input,hx,params,has_biases,num_layers,dropout,train,bidirectional,batch_first",
     layers},
};

}  // namespace

Operators recurrent_operators() { return kOperators; }

}  // namespace cupola::lowering
