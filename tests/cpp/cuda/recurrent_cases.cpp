// Recurrent layers, which the GPU runs as one step.
#include "cases/cases.hpp"

namespace cupola::testing {
namespace {

using enum DType;

// With one gate it is Elman's layer, with three a GRU, and with four an LSTM.
void add_layer(Model& m, DType t, const Expr& length, const Expr& rows, int64_t width, int64_t gates) {
  const auto body = std::make_shared<Graph>(Graph{.symbols = m.graph.symbols});
  Builder builder(*body);
  std::vector<Value> operands, states;
  const auto pass = [&](Value operand, const Shape& shape) {
    operands.push_back(operand);
    return builder.input({}, t, shape);
  };
  for (int i = 0; i < (gates == 4 ? 2 : 1); ++i) states.push_back(pass(m.input(t, {1, rows, width}), {1, rows, width}));
  const Value given = cast(pass(m.input(t, {length, 1, rows, gates * width}), {1, rows, gates * width}), F32);
  const Value weight = pass(m.weight(t, {1, gates * width, width}), {1, gates * width, width});
  const Value own = cast(matmul(states[0], weight) + pass(m.constant(t, {gates * width}), {gates * width}), F32);
  const auto part = [&](Value all, int64_t gate) { return slice(all, 2, gate * width, width); };
  const auto opened = [&](int64_t gate) { return apply(Op::Sigmoid, {part(given + own, gate)}); };
  const auto tanh = [](Value x) { return apply(Op::Tanh, {x}); };
  if (gates == 1) {
    builder.output({}, cast(tanh(given + own), t));
  } else if (gates == 3) {
    const Value candidate = tanh(part(given, 2) + opened(0) * part(own, 2));
    builder.output({}, cast((cast(states[0], F32) - candidate) * opened(1) + candidate, t));
  } else {
    const Value cell = opened(1) * cast(states[1], F32) + opened(0) * tanh(part(given + own, 2));
    builder.output({}, cast(opened(3) * tanh(cell), t));
    builder.output({}, cast(cell, t));
  }
  m.output(
      m.builder.add(Prim::Loop, t, {length + 1, 1, rows, width * std::ssize(states)}, operands, LoopAttr{body, 1}));
}

}  // namespace

void add_recurrent_cases(Cases& cases) {
  // Five trips use both phases of both barriers. Under racecheck, each trip of a wide layer takes seconds.
  cases.add("recurrent_lstm_8x512", [](Model& m) { add_layer(m, F16, 5, 8, 512, 4); });
  cases.add("recurrent_lstm_11x100", {BF16, F32}, [](Model& m, DType t) { add_layer(m, t, 7, 11, 100, 4); });
  cases.add("recurrent_gru_1x256", {F16, F32}, [](Model& m, DType t) { add_layer(m, t, 5, 1, 256, 3); });
  cases.add("recurrent_elman_3x5", [](Model& m) { add_layer(m, F32, 6, 3, 5, 1); });
  cases.add("recurrent_dynamic", [](Model& m) {
    const Expr length = m.size({6, 1, 2});
    add_layer(m, F16, length, m.size({5, 70, 1}), 37, 3);
  });
}

}  // namespace cupola::testing
