// Cases of narrow products, and of conversions to and from eight bits. Scales are powers of two, so integers are exact.
#include <limits>

#include "cases/cases.hpp"

namespace cupola::testing {
namespace {

using enum DType;

Values all_of(DType dtype) { return dtype == U8 ? Values{0, 255} : dtype == I8 ? Values{-128, 127} : Values{-2, 2}; }

Value sums(Model& m, Value x, std::vector<int64_t> weight_shape, const Attr& attr = {}) {
  const DType dtype = x.dtype() == F8E4M3 ? F8E4M3 : I8;
  const Value weight = m.constant(dtype, std::move(weight_shape), all_of(dtype));
  const auto* conv = std::get_if<ConvAttr>(&attr);
  const Shape shape =
      conv != nullptr ? conv_shape(x.shape(), weight.shape(), *conv) : Shape{1, x.size(1), weight.size(1)};
  return m.builder.add(conv != nullptr ? Prim::Conv : Prim::MatMul, F32, shape, std::vector{x, weight}, attr);
}

}  // namespace

void add_narrow_cases(Cases& cases) {
  cases.add("narrow_saturate", {I8, U8, F8E4M3}, [](Model& m, DType t) {
    constexpr double kInfinity = std::numeric_limits<double>::infinity(),
                     kNaN = std::numeric_limits<double>::quiet_NaN();
    const Values edges = {
        -600, 600, {0.5, 1.5, -2.5, 127.5, -128.5, 254.5, 464.0, 3e9, -3e9, kInfinity, -kInfinity, kNaN}};
    for (const Values& values : {edges, Values{-0.04, 0.04}}) {
      const Value bytes = saturate(m.input(F32, {37, 48}, values), t);
      m.output(cast(bytes, F32));
    }
    m.output(saturate(m.input(F32, {37, 48}, {-300, 300}), t));
    m.output(cast(m.input(t, {5, 24}, all_of(t)), F32));
  });
  cases.add("narrow_matmul", {I8, U8, F8E4M3}, [](Model& m, DType t) {
    m.output(sums(m, m.input(t, {1, m.size({130, 1, 7}), 144}, all_of(t)), {1, 88, 144}));
  });
  cases.add("narrow_matmul_deep", {I8, U8}, [](Model& m, DType t) {
    m.output(sums(m, m.input(t, {1, 9, 4608}, all_of(t)), {1, 32, 4608}));
  });
  cases.add("narrow_matmul_with_shortcut", {I8, U8}, [](Model& m, DType t) {
    const Value x = m.input(t, {1, 70, 64}, all_of(t)), y = sums(m, x, {1, 64, 64});
    m.output(saturate(y * fill_like(y, 0x1p-10) + cast(x, F32), t));
  });
  for (const int64_t channels : {16, 64}) {
    cases.add("narrow_conv_" + std::to_string(channels), {I8, U8, F8E4M3}, [=](Model& m, DType t) {
      const Value x = m.input(t, {2, 9, 11, channels}, all_of(t));
      m.output(sums(m, x, {48, 3, 3, channels}, ConvAttr{{1, 1}, {1, 1}, {1, 1}, {1, 1}}));
      m.output(sums(m, x, {32, 3, 3, channels}, ConvAttr{{2, 2}, {1, 1}, {1, 1}, {1, 1}}));
    });
  }
  cases.add("narrow_int8_weights", {F32, F16}, [](Model& m, DType t) {
    m.output(sums(m, m.input(t, {1, m.size({1, 20}), 1040}), {1, 72, 1040}));
  });
  cases.add("narrow_int4_weights", {F32, F16}, [](Model& m, DType t) {
    const std::vector operands{m.input(t, {1, m.size({1, 20}), 1056}), m.constant(U8, {1, 72, 528}, all_of(U8)),
                               m.constant(t, {1, 72, 33})};
    m.output(m.builder.add(Prim::MatMul, F32, {1, operands[0].size(1), 72}, operands));
  });
}

}  // namespace cupola::testing
