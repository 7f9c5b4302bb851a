// Cases of matrix products, convolutions and attention.
#include <cmath>
#include <limits>

#include "cases/cases.hpp"

namespace cupola::testing {
namespace {

using enum DType;

enum Ending { kPlain, kBias, kGelu, kResidualRelu };

Value with_ending(Model& m, Value x, Ending ending) {
  if (ending == kPlain) return x;
  x = x + m.constant(x.dtype(), {x.size(-1).constant()});
  if (ending == kGelu) return apply(Op::Gelu, {x});
  if (ending == kResidualRelu) return apply(Op::Max, {x + m.input(x.dtype(), x.shape()), fill_like(x, 0.0)});
  return x;
}

Value linear(Model& m, Value x, int64_t columns) {
  return matmul(x, m.weight(x.dtype(), {1, columns, x.size(2).constant()}));
}

struct Filter {
  int64_t outputs, size, stride = 1, dilation = 1, groups = 1;
};

// Padded so that stride 1 keeps the image's size.
Value convolve(Model& m, Value x, const Filter& filter) {
  const auto each_axis = [&](int64_t value) { return std::vector<int64_t>(x.rank() - 2, value); };
  std::vector<int64_t> shape(x.rank(), filter.size);
  shape.front() = filter.outputs;
  shape.back() = x.size(-1).constant() / filter.groups;
  const int64_t reach = (filter.size - 1) * filter.dilation;
  return conv(x, m.weight(x.dtype(), shape),
              {each_axis(filter.stride), each_axis(filter.dilation), each_axis(reach / 2), each_axis(reach - reach / 2),
               filter.groups});
}

// The greatest of 3 by 3 windows, two apart, as lowering writes it.
Value max_pool(Value image, int64_t padding, const Expr& rows, const Expr& columns) {
  const Shape shape = {image.size(0), rows, columns, image.size(3), 3, 3};
  const auto i = axes_of(shape);
  const auto tap = [&](int axis) { return max(min(2 * i[axis] + i[axis + 3] - padding, image.size(axis) - 1), 0); };
  return reduce(Op::Max, view(image, shape, {i[0], tap(1), tap(2), i[3]}), {4, 5});
}

// Wide enough that a few keys take most of each row's weight.
const Values kHeadValues = {-2, 2};

struct Heads {
  Expr batch, queries, keys;
  int64_t heads, key_heads, depth, value_depth = depth;
};

void attend(Model& m, DType t, const Heads& h, Value mask, bool causal, double scale = 1) {
  const Value q = m.input(t, {h.batch, h.queries, h.heads, h.depth}, kHeadValues);
  const Value k = m.input(t, {h.batch, h.keys, h.key_heads, h.depth}, kHeadValues);
  const Value v = m.input(t, {h.batch, h.keys, h.key_heads, h.value_depth});
  m.output(attention(q, k, v, mask, {scale / std::sqrt(static_cast<double>(h.depth)), causal}));
}

// q, k and v are thirds of the rows of one tensor.
void attend_packed(Model& m, DType t, const Expr& batch, const Expr& tokens, int64_t heads, bool causal) {
  const Value packed = m.input(t, {batch, tokens, 3 * heads, 64}, kHeadValues);
  const auto third = [&](int64_t index) { return slice(packed, 2, index * heads, heads); };
  m.output(attention(third(0), third(1), third(2), {}, {0.125, causal}));
}

}  // namespace

void add_matmul_cases(Cases& cases) {
  const auto add = [&](const std::string& name, const std::vector<DType>& dtypes, int64_t rows, int64_t columns,
                       int64_t depth, Ending ending) {
    cases.add(name, dtypes, [=](Model& m, DType t) {
      m.output(with_ending(m, linear(m, m.input(t, {1, rows, depth}), columns), ending));
    });
  };
  add("matmul_128x2304x768", {F16}, 128, 2304, 768, kBias);
  add("matmul_197x768x3072", {F16}, 197, 768, 3072, kResidualRelu);
  add("matmul_2000x768x768", {F16, BF16}, 2000, 768, 768, kGelu);
  add("matmul_49x512x2048", {F16, F32}, 49, 512, 2048, kResidualRelu);
  add("matmul_20000x200x96", {F16}, 20000, 200, 96, kResidualRelu);
  add("matmul_77x1000x200", {BF16}, 77, 1000, 200, kPlain);
  add("matmul_130x37x72", {F16}, 130, 37, 72, kBias);
  add("matmul_33x45x27", {F16, F32, F64}, 33, 45, 27, kGelu);
  cases.add("matmul_then_matmul_64x256x128", [](Model& m) {
    const Value first = with_ending(m, linear(m, m.input(F16, {1, m.size({33000, 1, 130}), 64}), 256), kResidualRelu);
    m.output(with_ending(m, linear(m, first, 128), kBias));
    m.output(slice(first, 2, 0, 1) * linear(m, slice(first, 2, 192, 64), 1));  // so that the first must be stored
  });
  cases.add("matmul_then_matmul_96x192x32", [](Model& m) {
    const Value first = with_ending(m, linear(m, m.input(BF16, {1, 32771, 96}), 192), kGelu);
    m.output(with_ending(m, linear(m, first, 32), kResidualRelu));
  });
  cases.add("matmul_then_matmul_with_a_sample", [](Model& m) {
    const Value first = with_ending(m, linear(m, m.input(F16, {1, 11 * 55 * 57, 32}), 64), kResidualRelu);
    m.output(linear(m, first, 32));
    m.output(slice(slice(reshape(first, {11, 55, 57, 64}), 1, 0, 28, 2), 2, 0, 29, 2));
  });
  cases.add("matmul_with_a_sample", [](Model& m) {
    const Expr images = m.size({3, 1});
    const Value all = with_ending(m, linear(m, m.input(F16, {1, images * 14 * 9, 72}), 40), kGelu);
    m.output(all);
    m.output(slice(slice(reshape(all, {images, 14, 9, 40}), 1, 0, 7, 2), 2, 0, 5, 2));
  });
  cases.add("matmul_in_two_types", [](Model& m) {
    m.output(linear(m, cast(linear(m, m.input(F16, {1, 32768, 32}), 64), BF16), 32));
  });
  cases.add("matmul_tf32", [](Model& m) {
    m.options.tf32_matmul = true;
    m.output(with_ending(m, linear(m, m.input(F32, {1, 300, 520}), 200), kResidualRelu));
  });
  cases.add("matmul_integers", [](Model& m) {
    m.output(matmul(m.input(I32, {2, 9, 30}, {-99, 99}), m.input(I32, {2, 11, 30}, {-99, 99})));
  });
  cases.add("matmul_batched", {F16, F32}, [](Model& m, DType t) {
    m.output(matmul(m.input(t, {6, 100, 64}), m.input(t, {6, 72, 64})));
  });
  cases.add("matmul_of_few_rows_by_an_input", {F16, F32}, [](Model& m, DType t) {
    const Expr rows = m.size({1, 7, 13});
    m.output(with_ending(m, matmul(m.input(t, {1, rows, 803}), m.input(t, {1, 301, 803})), kResidualRelu));
    m.output(matmul(m.input(t, {3, rows, 70}), m.input(t, {3, 5, 70})));
  });
  cases.add("matmul_transposed", {BF16, F32}, [](Model& m, DType t) {
    m.output(matmul(m.input(t, {3, 70, 88}), permute(m.input(t, {3, 88, 64}), {0, 2, 1})));
    m.output(linear(m, permute(m.input(t, {1, 96, 200}), {0, 2, 1}), 48));
  });
  cases.add("matmul_strided_views", [](Model& m) {
    const Value result = linear(m, slice(m.input(F16, {1, 150, 384}), 2, 128, 128), 192);
    m.output(permute(reshape(result, {3, 50, 3, 64}), {0, 2, 1, 3}));
  });
  cases.add("matmul_chain", [](Model& m) {
    const Value x = m.input(F16, {1, 196, 192}), hidden = with_ending(m, linear(m, x, 384), kGelu);
    m.output(cast(linear(m, linear(m, hidden, 192) + x, 64), F32));
  });
  cases.add("matmul_dynamic_rows", {F16, F32}, [](Model& m, DType t) {
    m.output(with_ending(m, linear(m, m.input(t, {1, m.size({128, 1, 777, 0}), 256}), 320), kResidualRelu));
  });
  cases.add("matmul_dynamic_everything", [](Model& m) {
    const Expr batch = m.size({2, 1, 3}), rows = m.size({64, 5, 70}), columns = m.size({64, 131, 9});
    const Expr depth = m.size({64, 21, 0});
    m.output(matmul(m.input(F16, {batch, rows, depth}), m.input(F16, {batch, columns, depth})));
  });

  const auto add_norm = [&](const std::string& name, DType dtype, const std::vector<int64_t>& rows, int64_t columns,
                            int64_t depth, const Values& values, bool centred) {
    cases.add(name, {dtype}, [=](Model& m, DType t) {
      const Value x = m.input(t, {1, rows.size() > 1 ? m.size(rows) : rows[0], depth}, values);
      const NormAttr norm{1e-5, centred};
      m.output(m.builder.add(Prim::Moments, F32, {1, x.size(1), 2}, std::vector{x}, norm) + m.input(F32, {2}));
      const std::vector operands = {x, m.weight(t, {1, columns, depth})};
      m.output(with_ending(m, m.builder.add(Prim::NormMatMul, t, {1, x.size(1), columns}, operands, norm), kGelu));
    });
  };
  add_norm("matmul_norm_128x3072x768", F16, {128}, 3072, 768, {-1, 3}, true);
  add_norm("matmul_norm_near_400", F16, {197}, 200, 96, {396, 404}, true);
  add_norm("matmul_norm_9000x768x192", BF16, {9000}, 768, 192, {-1, 2}, true);
  add_norm("matmul_rms_norm_dynamic", F16, {77, 1, 300}, 256, 520, {-300, 400}, false);

  for (const int64_t rows : {1, 3}) {
    cases.add("matrix_vector_rms_norm_" + std::to_string(rows), [rows](Model& m) {
      const std::vector operands = {m.input(BF16, {1, rows, 1288}, {-3, 4}), m.weight(BF16, {1, 600, 1288})};
      m.output(m.builder.add(Prim::NormMatMul, BF16, {1, rows, 600}, operands, NormAttr{1e-5, false}));
    });
  }

  cases.add("matmul_norm_of_equal_values", [](Model& m) {
    const Value x = m.input(F16, {1, 40, 256}, {-1, 1, std::vector<Scalar>(256, 37.5)});
    const std::vector operands = {x, m.weight(F16, {1, 64, 256})};
    m.output(m.builder.add(Prim::NormMatMul, F16, {1, 40, 64}, operands, NormAttr{1e-12, true}));
  });

  // The first product measures its result for the second.
  const auto add_measured = [&](const std::string& name, DType dtype, int64_t rows, int64_t depth, int64_t width,
                                bool centred) {
    cases.add(name, {dtype}, [=](Model& m, DType t) {
      const Value x = linear(m, m.input(t, {1, rows, depth}), width) + m.input(t, {1, rows, width}, {2, 4});
      const std::vector operands = {x, m.weight(t, {1, 136, width})};
      m.output(m.builder.add(Prim::NormMatMul, t, {1, rows, 136}, operands, NormAttr{1e-5, centred}));
    });
  };
  add_measured("matmul_statistics_197x768", F16, 197, 2048, 768, true);
  add_measured("matmul_statistics_30000x96", F16, 30000, 64, 96, true);
  add_measured("matmul_statistics_2100x384", F16, 2100, 128, 384, true);
  add_measured("matmul_rms_statistics_77x576", BF16, 77, 200, 576, false);

  add("matvec_1x1000x2048", {F16, F32}, 1, 1000, 2048, kBias);
  add("matvec_3x555x776", {BF16}, 3, 555, 776, kResidualRelu);
  add("matvec_8x600x5000", {F16}, 8, 600, 5000, kGelu);
  add("matvec_2x10x333", {F16}, 2, 10, 333, kPlain);
  cases.add("matvec_dynamic_rows", [](Model& m) {
    m.output(with_ending(m, linear(m, m.input(F16, {1, m.size({4, 1, 19}), 768}), 300), kResidualRelu));
  });
}

void add_conv_cases(Cases& cases) {
  const auto add = [&](const std::string& name, const std::vector<DType>& dtypes, const Shape& image,
                       const Filter& filter, Ending ending) {
    cases.add(name, dtypes,
              [=](Model& m, DType t) { m.output(with_ending(m, convolve(m, m.input(t, image), filter), ending)); });
  };
  add("conv_3x3_on_56x56x64", {F16}, {1, 56, 56, 64}, {64, 3}, kResidualRelu);
  add("conv_3x3_on_7x7x256", {F16, F32}, {1, 7, 7, 256}, {256, 3}, kBias);
  add("conv_3x3_on_3x7x7x96", {BF16}, {3, 7, 7, 96}, {136, 3}, kGelu);
  add("conv_3x3_on_3x19x33x24", {F16}, {3, 19, 33, 24}, {24, 3}, kPlain);
  add("conv_3x3_on_8x56x56x64", {F16}, {8, 56, 56, 64}, {64, 3}, kBias);
  add("conv_5x5_dilated_on_2x30x45x32", {F16}, {2, 30, 45, 32}, {40, 5, 1, 3}, kResidualRelu);
  add("conv_4x4_on_5x33x50x16", {F16}, {5, 33, 50, 16}, {16, 4}, kBias);
  cases.add("conv_with_uneven_padding", [](Model& m) {
    const Value x =
        m.input(F16, {m.size({3, 1, 2}), m.size({41, 3, 9}), m.size({60, 3, 130}), 128}, {-1, 1, {std::nan("")}});
    m.output(conv(x, m.weight(F16, {32, 3, 3, 128}), {{1, 1}, {1, 1}, {0, 0}, {0, 0}}));
    m.output(conv(x, m.weight(F16, {32, 2, 3, 128}), {{2, 1}, {1, 1}, {1, 2}, {0, 0}}));
    m.output(conv(x, m.weight(F16, {32, 1, 2, 128}), {{1, 1}, {1, 1}, {0, 1}, {0, 3}}));
  });
  add("conv_3x3_stride_2", {F16}, {3, 29, 28, 64}, {128, 3, 2}, kResidualRelu);
  add("conv_3x3_dilated", {F16}, {1, 20, 20, 64}, {96, 3, 1, 3}, kBias);
  add("conv_1x1", {F16}, {3, 14, 14, 256}, {64, 1}, kResidualRelu);
  add("conv_1x1_stride_2", {F16}, {1, 56, 56, 256}, {128, 1, 2}, kBias);
  add("conv_2x2_stride_2", {BF16}, {1, 28, 28, 96}, {192, 2, 2}, kBias);
  add("conv_7x7_on_3_channels", {F16, F32}, {1, 40, 40, 3}, {21, 7, 2}, kBias);
  add("conv_7x7_on_an_image", {F16}, {3, 61, 90, 4}, {64, 7, 2}, kResidualRelu);
  add("conv_3x3_on_a_large_image", {BF16}, {2, 300, 171, 4}, {24, 3}, kGelu);
  add("conv_5x5_dilated_on_an_image", {F16}, {1, 20, 23, 4}, {150, 5, 1, 2}, kBias);
  cases.add("conv_on_an_image_in_planes", {F16, F32}, [](Model& m, DType t) {
    m.options.tf32_conv = true;
    const Value planes = m.input(t, {m.size({6, 1}), 3, m.size({130, 5}), m.size({75, 40})});
    m.output(with_ending(m, convolve(m, permute(planes, {0, 2, 3, 1}), {40, 7, 2}), kBias));
  });
  cases.add("conv_pooled_7x7", [](Model& m) {
    const Value image = m.input(F16, {m.size({12, 1}), 122, 90, 3}, {-1, 1, {std::nan("")}});
    m.output(max_pool(with_ending(m, convolve(m, image, {64, 7, 2}), kBias), 1, 31, 23));
  });
  cases.add("conv_pooled_to_bytes", [](Model& m) {
    // Small whole numbers, so that the sums are exact.
    const Tensor filter = make_tensor(I8, {24, 3, 3, 3}, {-3, 3}, 1), weights = Tensor::allocate(F16, filter.shape);
    for (int64_t i = 0; i < filter.count(); ++i) weights.set(i, as_double(filter.at(i)));
    const Value sums = conv(cast(m.input(I8, {2, 30, 30, 3}, {-20, 20}), F16), m.builder.constant(weights),
                            {{1, 1}, {1, 1}, {1, 1}, {1, 1}});
    // Some of these lie so near a half that 16 bits would round them to it.
    const Value steps = cast(sums, F32) * fill_like(cast(sums, F32), 0.984375);
    m.output(saturate(max_pool(cast(saturate(steps, U8), F32), 1, 15, 15), U8));
  });
  cases.add("conv_pooled_ragged", [](Model& m) {
    const Value pooled = max_pool(convolve(m, m.input(BF16, {1, 20, 33, 1}), {76, 3}), 0, 10, 16);
    m.output(pooled + m.input(BF16, pooled.shape()));
  });
  cases.add("conv_on_an_image_before_a_norm", [](Model& m) {
    const Value patches = with_ending(m, convolve(m, m.input(F16, {1, 40, 48, 3}), {64, 7, 4}), kBias);
    const std::vector operands = {reshape(patches, {1, 120, 64}), m.weight(F16, {1, 72, 64})};
    m.output(m.builder.add(Prim::NormMatMul, F16, {1, 120, 72}, operands, NormAttr{1e-5, true}));
  });
  add("conv_4x4_on_one_channel", {F16}, {2, 90, 101, 1}, {16, 4, 3}, kPlain);
  add("conv_grouped", {F16}, {3, 14, 14, 96}, {48, 3, 1, 1, 3}, kBias);
  add("conv_in_groups_of_8", {F16}, {2, 29, 28, 40}, {40, 3, 2, 1, 5}, kResidualRelu);
  add("conv_in_groups_of_24", {BF16}, {9, 40, 41, 72}, {72, 3, 1, 2, 3}, kGelu);
  add("conv_in_groups_of_112", {F16}, {1, 7, 7, 224}, {224, 3, 1, 1, 2}, kBias);
  cases.add("conv_in_groups_along_a_line", [](Model& m) {
    const Value x = m.input(F16, {m.size({3, 1}), 1, m.size({149, 20}), 96});
    m.output(with_ending(m, conv(x, m.weight(F16, {96, 1, 128, 48}), {{1, 1}, {1, 1}, {0, 64}, {0, 64}, 2}), kGelu));
    m.output(conv(x, m.weight(F16, {48, 1, 41, 16}), {{2, 4}, {1, 1}, {0, 20}, {1, 20}, 6}));
  });
  add("conv_3d", {F16, F32}, {1, 5, 9, 10, 24}, {32, 3}, kBias);
  cases.add("conv_overlapping_windows", [](Model& m) {
    // Each "pixel" is eight neighbouring pixels of four channels, as where a first layer is rearranged.
    const Shape shape = {2, 38, 16, 32};
    const auto i = axes_of(shape);
    const Value windows = view(m.input(F16, {2, 38, 152}), shape, {i[0], i[1], 8 * i[2] + i[3]});
    m.output(with_ending(m, conv(windows, m.weight(F16, {64, 7, 1, 32}), {{2, 1}, {1, 1}, {0, 0}, {0, 0}}), kBias));
  });
  cases.add("conv_tf32", [](Model& m) {
    m.options.tf32_conv = true;
    m.output(with_ending(m, convolve(m, m.input(F32, {2, 14, 14, 72}), {64, 3}), kResidualRelu));
  });
  cases.add("conv_variable_weight", [](Model& m) {
    m.output(conv(m.input(F16, {1, 9, 9, 32}), m.input(F16, {16, 1, 3, 32}), {{1, 1}, {1, 1}, {0, 2}, {0, 0}}));
  });
  cases.add("conv_dynamic", [](Model& m) {
    const Shape image = {m.size({2, 1, 5}), m.size({14, 1, 9}), m.size({14, 3, 31}), 64};
    m.output(with_ending(m, convolve(m, m.input(F16, image), {64, 3}), kResidualRelu));
  });

  add("depthwise_7x7_on_56x56x96", {F16}, {1, 56, 56, 96}, {96, 7, 1, 1, 96}, kBias);
  add("depthwise_7x7_on_7x7x768", {F16, F32}, {1, 7, 7, 768}, {768, 7, 1, 1, 768}, kBias);
  add("depthwise_3x3_stride_2", {BF16}, {3, 29, 30, 72}, {72, 3, 2, 1, 72}, kResidualRelu);
  add("depthwise_5x5_dilated", {F16}, {2, 17, 13, 20}, {20, 5, 1, 3, 20}, kGelu);
  add("depthwise_16x16_on_5_channels", {F32}, {1, 20, 21, 5}, {5, 16, 1, 1, 5}, kPlain);
  add("depthwise_two_results_a_channel", {F16}, {1, 12, 12, 16}, {32, 3, 1, 1, 16}, kBias);
  cases.add("depthwise_with_uneven_padding", {F16, F32}, [](Model& m, DType t) {
    const Value x = m.input(t, {2, 14, 18, 40});
    m.output(conv(x, m.weight(t, {40, 3, 3, 1}), {{2, 2}, {1, 1}, {0, 0}, {1, 1}, 40}));
    m.output(conv(x, m.weight(t, {40, 1, 7, 1}), {{1, 1}, {1, 1}, {0, 6}, {0, 0}, 40}));
  });
  cases.add("depthwise_dynamic", [](Model& m) {
    const Shape image = {m.size({8, 1, 3}), m.size({28, 1, 9}), m.size({28, 2, 37}), 48};
    m.output(with_ending(m, convolve(m, m.input(F16, image), {48, 3, 1, 1, 48}), kResidualRelu));
  });
}

void add_attention_cases(Cases& cases) {
  const auto add_packed = [&](const std::string& name, DType dtype, int64_t batch, int64_t tokens, bool causal) {
    cases.add(name, {dtype}, [=](Model& m, DType t) { attend_packed(m, t, batch, tokens, 12, causal); });
  };
  add_packed("attention_1x128", F16, 1, 128, false);
  add_packed("attention_1x128_causal", F16, 1, 128, true);
  add_packed("attention_1x197", BF16, 1, 197, false);
  add_packed("attention_1x77_causal", F32, 1, 77, true);
  add_packed("attention_12x128", BF16, 12, 128, false);
  add_packed("attention_24x197", F16, 24, 197, false);
  add_packed("attention_56x100_causal", F16, 56, 100, true);
  add_packed("attention_2x600_causal", F16, 2, 600, true);
  cases.add("attention_dynamic", [](Model& m) {
    attend_packed(m, F16, m.size({1, 3, 1}), m.size({100, 1, 515}), 4, true);
  });
  cases.add("attention_dynamic_keys", [](Model& m) {
    attend(m, F16, {16, m.size({150, 3, 20}), m.size({150, 401, 0}), 6, 6, 64}, {}, false);
  });
  cases.add("attention_one_query", [](Model& m) { attend(m, BF16, {2, 1, 1000, 8, 2, 128}, {}, false); });
  cases.add("attention_grouped_large", [](Model& m) { attend(m, BF16, {4, 260, 300, 8, 2, 128}, {}, true); });
  cases.add("attention_depth_40_to_72", [](Model& m) { attend(m, F16, {2, 50, 77, 3, 3, 40, 72}, {}, false); });
  cases.add("attention_depth_88_to_24", [](Model& m) { attend(m, F16, {20, 70, 77, 3, 3, 88, 24}, {}, false); });
  cases.add("attention_depth_256", [](Model& m) { attend(m, F16, {1, 90, 70, 2, 1, 256}, {}, true); });
  cases.add("attention_depth_512", [](Model& m) { attend(m, F16, {1, 150, 90, 1, 1, 512}, {}, false); });
  cases.add("attention_depth_64_to_304", [](Model& m) { attend(m, BF16, {2, 40, 70, 2, 2, 64, 304}, {}, true); });
  cases.add("attention_depth_75", [](Model& m) { attend(m, F16, {1, 35, 66, 2, 2, 75, 130}, {}, false); });
  cases.add("attention_negative_scale", [](Model& m) { attend(m, F16, {1, 20, 40, 2, 2, 32}, {}, false, -1); });
  cases.add("attention_bool_mask", {F16, F32}, [](Model& m, DType t) {
    // The first query attends to nothing.
    const Value mask = m.input(Bool, {2, 1, 45, 150}, {0, 1, std::vector<Scalar>(150, int64_t{0})});
    attend(m, t, {2, 45, 150, 3, 3, 32}, mask, false);
  });
  cases.add("attention_padding_mask", [](Model& m) {
    attend(m, F16, {12, 100, 100, 12, 12, 64}, m.input(Bool, {12, 1, 1, 100}, {0, 1}), true);
  });
  cases.add("attention_wide_mask", [](Model& m) {
    attend(m, F16, {2, 70, 150, 4, 4, 64}, m.input(F32, {4, 70, 150}, {-3, 3, std::vector<Scalar>(200, -1e9)}), false);
  });
  cases.add("attention_additive_mask", {BF16, F32}, [](Model& m, DType t) {
    // A row of the lowest float attends to all keys alike, and a row of -infinity to none.
    Values values{-3, 3, std::vector<Scalar>(70, -0x1.fep127)};
    values.first.resize(170, -std::numeric_limits<double>::infinity());
    attend(m, t, {2, 33, 70, 4, 2, 64}, m.input(t, {4, 33, 70}, values), false);
  });
  cases.add("attention_transposed_bias", [](Model& m) {
    attend(m, F16, {40, 49, 49, 6, 6, 64}, permute(m.input(F16, {6, 49, 49}, {-3, 3}), {0, 2, 1}), false);
  });
}

}  // namespace cupola::testing
