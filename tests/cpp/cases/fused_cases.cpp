// Cases that a backend may run as one step: columns in pairs, a norm with its rotation, and squeeze-and-excite.
#include "cases/cases.hpp"

namespace cupola::testing {
namespace {

using enum DType;

Value biased(Model& m, Value x, int64_t columns) {
  return matmul(x, m.weight(x.dtype(), {1, columns, x.size(2).constant()})) + m.constant(x.dtype(), {columns});
}

Value silu(Value x) { return x * apply(Op::Sigmoid, {x}); }

Value rotate(Value x, Value cos, Value sin) {
  const Expr half = floor_div(x.size(3), 2);
  return x * cos + concat(std::vector{-slice(x, 3, half, half), slice(x, 3, 0, half)}, 3) * sin;
}

// Each head has its own RMS norm, as Qwen3's queries and keys do.
void add_normalised_rotary(Model& m, DType dtype, const Expr& tokens, int64_t depth) {
  const Value x = cast(m.input(dtype, {2, tokens, 3, depth}), F32), squares = reduce(Op::Add, x * x, {3});
  const Value scaled =
      cast(x * apply(Op::Rsqrt, {squares + fill_like(squares, 1e-6)}), dtype) * m.constant(dtype, {depth});
  m.output(rotate(scaled, m.input(dtype, {tokens, 1, depth}), m.input(dtype, {tokens, 1, depth})));
}

}  // namespace

Value gated(Value x) {
  const Expr half = floor_div(x.size(2), 2);
  return silu(slice(x, 2, 0, half)) * slice(x, 2, half, half);
}

void add_rotary(Model& m, const Expr& batch, const Expr& tokens, int64_t heads, int64_t key_heads, int64_t depth) {
  const int64_t all = heads + 2 * key_heads;
  const Value packed =
      reshape(biased(m, m.input(F16, {1, batch * tokens, 136}), all * depth), {batch, tokens, all, depth});
  const Value cos = m.input(F16, {tokens, 1, depth}), sin = m.input(F16, {tokens, 1, depth});
  const auto rotated = [&](int64_t first, int64_t count) { return rotate(slice(packed, 2, first, count), cos, sin); };
  m.output(attention(rotated(0, heads), rotated(heads, key_heads), slice(packed, 2, all - key_heads, key_heads), {},
                     {0.125, true}));
}

Value excited(Model& m, Value x, int64_t hidden) {
  const Expr images = x.size(0), channels = x.size(3);
  const Value sums = reduce(Op::Add, cast(x, F32), {1, 2});
  const Value means = reshape(cast(sums * fill_like(sums, 0.05), x.dtype()), {1, images, channels});
  const Value gates = apply(Op::Sigmoid, {biased(m, silu(biased(m, means, hidden)), channels.constant())});
  return x * reshape(gates, {images, 1, 1, channels});
}

void add_fused_cases(Cases& cases) {
  cases.add("pairs_gated_200x1536x576", {BF16}, [](Model& m, DType t) {
    m.output(gated(biased(m, m.input(t, {1, 200, 576}), 3072)));
  });
  cases.add("pairs_gated_ragged", {F16, F32}, [](Model& m, DType t) {
    m.output(gated(biased(m, m.input(t, {1, m.size({77, 1, 300}), 72}), 200)));
  });
  cases.add("pairs_gated_20000x64x64", [](Model& m) { m.output(gated(biased(m, m.input(F16, {1, 20000, 64}), 128))); });
  cases.add("pairs_gated_one_row", [](Model& m) { m.output(gated(biased(m, m.input(F16, {1, 1, 520}), 1000))); });
  cases.add("pairs_gated_after_a_norm", [](Model& m) {
    const std::vector operands = {m.input(F16, {1, 90, 256}, {-1, 3}), m.weight(F16, {1, 384, 256})};
    m.output(gated(m.builder.add(Prim::NormMatMul, F16, {1, 90, 384}, operands, NormAttr{1e-5, true})));
  });
  cases.add("pairs_joined_again", [](Model& m) {
    const Value x = biased(m, m.input(F16, {1, 70, 136}), 128), a = slice(x, 2, 0, 64), b = slice(x, 2, 64, 64);
    m.output(-concat(std::vector{a * b, a - b}, 2));
  });
  cases.add("pairs_rotary_2x50", [](Model& m) { add_rotary(m, 2, 50, 6, 2, 64); });
  cases.add("pairs_rotary_two_heads_of_72", [](Model& m) { add_rotary(m, 1, 50, 2, 2, 72); });
  cases.add("pairs_rotary_one_token", [](Model& m) { add_rotary(m, 1, 1, 4, 1, 32); });
  cases.add("pairs_rotary_dynamic", [](Model& m) { add_rotary(m, m.size({2, 1, 3}), m.size({40, 1, 9}), 3, 3, 40); });

  cases.add("reduce_then_rotary_128", {F16, F32}, [](Model& m, DType t) { add_normalised_rotary(m, t, 50, 128); });
  cases.add("reduce_then_rotary_ragged", [](Model& m) { add_normalised_rotary(m, BF16, m.size({40, 1, 9}), 38); });

  cases.add("excite_7x7x1152", {F16, F32}, [](Model& m, DType t) {
    m.output(excited(m, m.input(t, {1, 7, 7, 1152}), 48));
  });
  cases.add("excite_3x19x33x72", [](Model& m) { m.output(excited(m, m.input(BF16, {3, 19, 33, 72}), 10)); });
  cases.add("excite_in_tf32", [](Model& m) {
    m.options.tf32_matmul = true;
    m.output(excited(m, m.input(F32, {16, 3, 3, 64}), 16));
  });
  cases.add("excite_with_a_shortcut", [](Model& m) {
    const Shape shape = {m.size({12, 1}), 9, 5, 200};
    m.output(excited(m, m.input(F16, shape), 75) + m.input(F16, shape));
  });
}

}  // namespace cupola::testing
