// Narrow products with their epilogues, at sizes that fill tensor-core tiles, and attention with an 8-bit result.
#include <cmath>

#include "cases/cases.hpp"

namespace cupola::testing {
namespace {

using enum DType;

Values range_of(DType dtype) { return dtype == U8 ? Values{0, 255} : Values{-127, 127}; }
DType weights_for(DType input) { return input == F8E4M3 ? F8E4M3 : I8; }

// Scales each column's sums to about 40, and adds a bias.
Value scaled(Model& m, Value sums, int64_t depth, double input_size) {
  const double scale = 40 / (73 * input_size * std::sqrt(static_cast<double>(depth)));
  const std::vector<int64_t> columns = {sums.size(-1).constant()};
  return sums * m.constant(F32, columns, {scale / 2, scale}) + m.constant(F32, columns);
}

Value narrow_linear(Model& m, DType dtype, const Expr& rows, int64_t columns, int64_t depth) {
  const bool bytes = is_quantised(dtype);
  const std::vector operands = {m.input(dtype, {1, rows, depth}, bytes ? range_of(dtype) : Values{}),
                                m.constant(weights_for(dtype), {1, columns, depth}, range_of(I8))};
  return scaled(m, m.builder.add(Prim::MatMul, F32, {1, rows, columns}, operands), depth, bytes ? 100 : 1);
}

void add_conv(Model& m, DType dtype, const std::vector<int64_t>& image, int64_t outputs, int64_t stride) {
  const std::vector operands = {m.input(dtype, {image[0], image[1], image[2], image[3]}, range_of(dtype)),
                                m.constant(weights_for(dtype), {outputs, 3, 3, image[3]}, range_of(I8))};
  const Shape shape = {image[0], (image[1] - 1) / stride + 1, (image[2] - 1) / stride + 1, outputs};
  const Value sums =
      m.builder.add(Prim::Conv, F32, shape, operands, ConvAttr{{stride, stride}, {1, 1}, {1, 1}, {1, 1}});
  const Value shortcut = cast(m.input(dtype, shape, range_of(dtype)), F32);
  m.output(saturate(scaled(m, sums, 9 * image[3], 100) + shortcut * fill_like(shortcut, 0.25), dtype));
}

void add_four_bits(Model& m, DType dtype, const Expr& rows, int64_t columns, int64_t depth) {
  const std::vector operands = {m.input(dtype, {1, rows, depth}), m.constant(U8, {1, columns, depth / 2}, range_of(U8)),
                                m.constant(dtype, {1, columns, depth / kWeightGroup}, {0.01, 0.03})};
  m.output(cast(gated(m.builder.add(Prim::MatMul, F32, {1, rows, columns}, operands)), dtype));
}

void add_attention(Model& m, DType dtype, DType result, int64_t batch, int64_t tokens) {
  const Shape shape = {batch, tokens, 12, 64};
  const std::vector operands = {m.input(dtype, shape, {-2, 2}), m.input(dtype, shape, {-2, 2}), m.input(dtype, shape),
                                m.constant(F32, {1}, {300, 400})};
  m.output(m.builder.add(Prim::Attention, result, shape, operands, AttentionAttr{0.125, false}));
}

}  // namespace

void add_byte_cases(Cases& cases) {
  cases.add("bytes_matmul_2000x768x768", {I8, F8E4M3},
            [](Model& m, DType t) { m.output(saturate(apply(Op::Gelu, {narrow_linear(m, t, 2000, 768, 768)}), t)); });
  cases.add("bytes_matmul_to_halves", {U8, F8E4M3}, [](Model& m, DType t) {
    m.output(cast(narrow_linear(m, t, m.size({197, 1, 300}), 200, 2064), F16));
  });
  cases.add("bytes_matmul_20000x256x64",
            [](Model& m) { m.output(saturate(narrow_linear(m, U8, 20000, 256, 64), U8)); });
  cases.add("bytes_matmul_of_two_rows", {I8, F8E4M3},
            [](Model& m, DType t) { m.output(cast(narrow_linear(m, t, 2, 555, 784), F16)); });
  cases.add("bytes_conv_on_3x29x28x64", {U8, F8E4M3}, [](Model& m, DType t) {
    add_conv(m, t, {3, 29, 28, 64}, 64, 1);
  });
  cases.add("bytes_conv_on_2x15x14x144", [](Model& m) { add_conv(m, I8, {2, 15, 14, 144}, 136, 2); });
  cases.add("bytes_conv_on_1x20x20x16", [](Model& m) { add_conv(m, U8, {1, 20, 20, 16}, 48, 1); });
  cases.add("bytes_weights", {F16, F32}, [](Model& m, DType t) {
    m.output(cast(narrow_linear(m, t, m.size({1, 40}), 600, 2064), t));
  });
  cases.add("bytes_weights_of_four_bits", {BF16, F32}, [](Model& m, DType t) {
    add_four_bits(m, t, m.size({3, 40}), 600, 2080);
  });
  cases.add("bytes_attention_8x100", {I8, F8E4M3}, [](Model& m, DType t) { add_attention(m, F16, t, 8, 100); });
  cases.add("bytes_attention_1x77", {F16, F32}, [](Model& m, DType t) { add_attention(m, t, I8, 1, 77); });
}

}  // namespace cupola::testing
