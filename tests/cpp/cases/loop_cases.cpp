// Cases without a matrix product.
#include <limits>

#include "cases/cases.hpp"

namespace cupola::testing {
namespace {

using enum DType;

const std::vector<DType> kAllTypes = {Bool, U8, I8, I16, I32, I64, F8E4M3, F16, BF16, F32, F64};
constexpr double kInfinity = std::numeric_limits<double>::infinity(), kNaN = std::numeric_limits<double>::quiet_NaN();

// Ordinary values, after those at which operations have special rules.
Values awkward_values(DType dtype) {
  using Limits = std::numeric_limits<int64_t>;
  if (dtype == Bool) return {0, 1};
  if (is_float(dtype)) return {-4, 4, {0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -1.5, 2.0, kInfinity, -kInfinity, kNaN}};
  Values values{-100, 100};
  for (const int64_t value : std::vector<int64_t>{0, 1, -1, 63, 64, Limits::min(), Limits::max(), (1LL << 53) + 63}) {
    values.first.emplace_back(value);
  }
  return values;
}

bool takes(Op op, DType dtype) {
  switch (info(op).domain) {
    case OpDomain::Number: return dtype != Bool;
    case OpDomain::Float: return is_float(dtype);
    case OpDomain::Integer: return is_integer(dtype);
    case OpDomain::Bits: return !is_float(dtype);
    default: return true;
  }
}

// Kernels compute in the widest types, so those get every operation; the others differ only in loads and stores.
void every_operation(Model& m, DType dtype) {
  const Value x = m.input(dtype, {1, 136}, awkward_values(dtype)), y = m.input(dtype, {37, 1}, awkward_values(dtype));
  const bool is_computed_in = compute_type(dtype) == dtype;
  int applicable = static_cast<int>(dtype);
  for (int id = 0; id < static_cast<int>(Op::Select); ++id) {
    const auto op = static_cast<Op>(id);
    if (!takes(op, dtype) || (!is_computed_in && ++applicable % 4 != 0)) continue;
    m.output(info(op).arity == 1 ? apply(op, {x}) : apply(op, {x, y}));
  }
  m.output(select(m.input(Bool, {37, 136}, {0, 1}), x, y));
}

Value mean(Value x, int axis) {
  const Value sum = reduce(Op::Add, x, {axis});
  return sum / cast(x.builder->index(sum.shape(), x.size(axis)), x.dtype());
}

Value layer_norm(Model& m, Value input, int axis) {
  const Value x = cast(input, F32), centred = x - mean(x, axis), variance = mean(centred * centred, axis);
  std::vector<int64_t> shape(x.rank(), 1);
  shape[axis] = x.size(axis).constant();
  const Value scale = cast(m.constant(input.dtype(), shape), F32), shift = cast(m.constant(input.dtype(), shape), F32);
  return cast(centred * apply(Op::Rsqrt, {variance + fill_like(variance, 1e-5)}) * scale + shift, input.dtype());
}

Value softmax(Value input, int axis) {
  const Value x = cast(input, F32), weights = apply(Op::Exp, {x - reduce(Op::Max, x, {axis})});
  return cast(weights / reduce(Op::Add, weights, {axis}), input.dtype());
}

// 3 by 3 windows, two apart, of a channels-last image that is padded with `border`.
Value pool(Op op, Value image, double border) {
  const std::vector<Expr> margin = {0, 1, 1, 0};
  const Shape shape = {image.size(0), ceil_div(image.size(1), 2), ceil_div(image.size(2), 2), image.size(3), 3, 3};
  const auto i = axes_of(shape);
  const Value windows = view(pad(image, margin, margin, border), shape, {i[0], 2 * i[1] + i[4], 2 * i[2] + i[5], i[3]});
  return reduce(op, windows, {4, 5});
}

}  // namespace

Value group_norm(Model& m, Value input) {
  const auto average = [](Value x) {
    const Value sum = reduce(Op::Add, x, {1, 3});
    return sum / cast(x.builder->index(sum.shape(), x.size(1) * x.size(3)), F32);
  };
  const Value x = cast(input, F32), centred = x - average(x), variance = average(centred * centred);
  const Value scale = m.constant(F32, {x.size(2).constant(), x.size(3).constant()});
  return cast(centred * apply(Op::Rsqrt, {variance + fill_like(variance, 1e-5)}) * scale, input.dtype());
}

void add_pointwise_cases(Cases& cases) {
  cases.add("pointwise_operations", kAllTypes, every_operation);
  cases.add("pointwise_casts", {Bool, I8, I64, F8E4M3, F16, BF16, F32, F64}, [](Model& m, DType from) {
    const Value small = m.input(from, {5, 24}, {0, from == Bool ? 1.0 : 100.0});
    const Value awkward = m.input(from, {131}, awkward_values(from));
    for (const DType to : {Bool, U8, I32, F8E4M3, F16, BF16, F64}) {
      // A float that no integer can hold has no defined result.
      if (to != from) m.output(cast(is_float(from) && is_integer(to) ? small : awkward, to));
    }
  });
  cases.add("pointwise_broadcast", {F16, BF16, F32}, [](Model& m, DType t) {
    const Value x = m.input(t, {3, 50, 96}) * m.constant(t, {96}) + m.input(t, {3, 1, 1});
    m.output(apply(Op::Gelu, {x}) + m.input(t, {50, 1}));
  });
  cases.add("pointwise_ragged", {F16, F32}, [](Model& m, DType t) {
    m.output(apply(Op::Sigmoid, {m.input(t, {1001, 333})}) - m.constant(t, {333}));
  });
  cases.add("pointwise_scalar", [](Model& m) { m.output(m.input(F32, {}) * m.input(F32, {})); });
  cases.add("pointwise_two_results", [](Model& m) {
    const Value sum = m.input(F16, {700, 1024}) + m.input(F16, {700, 1024});
    m.output(sum);
    m.output(cast(apply(Op::Tanh, {sum}), F32));
  });
  cases.add("pointwise_dynamic", {F16, F32}, [](Model& m, DType t) {
    const Expr rows = m.size({64, 1, 301, 0}), columns = m.size({128, 1, 7, 5});
    m.output(m.input(t, {rows, columns}) * m.input(t, {columns}));
    m.output(m.input(t, {rows, 64}) + m.constant(t, {64}));
  });
  cases.add("pointwise_index", [](Model& m) {
    const Shape shape = {m.size({13, 70}), 45};
    const auto i = axes_of(shape);
    m.output(m.builder.index(shape, floor_div(i[0] - i[1], 4) * 100 + mod(i[1] - 3 * i[0], 7) + min(i[0], i[1])));
    m.output(m.builder.fill(BF16, shape, 1.5));
  });
}

void add_movement_cases(Cases& cases) {
  cases.add("movement_transpose", {U8, F16, F32, I64}, [](Model& m, DType t) {
    m.output(permute(m.input(t, {3, 130, 67}, {0, 200}), {0, 2, 1}));
    m.output(permute(m.input(t, {256, 192}, {0, 200}), {1, 0}));
  });
  cases.add("movement_channels_last", {F16, F32}, [](Model& m, DType t) {
    const std::vector<Expr> before = {0, 3, 3, 0}, after = {0, 3, 3, 5};
    m.output(pad(permute(m.input(t, {2, 3, 60, 44}), {0, 2, 3, 1}), before, after, 0.0));
  });
  cases.add("movement_heads", [](Model& m) {
    m.output(permute(reshape(m.input(F16, {2, 50, 192}), {2, 50, 3, 64}), {0, 2, 1, 3}));
  });
  cases.add("movement_slices", {F16, F32}, [](Model& m, DType t) {
    const Value x = m.input(t, {40, 136});
    m.output(slice(x, 1, 3, 64) + slice(x, 1, 8, 64, 2) + slice(x, 1, 135, 64, -1));
  });
  cases.add("movement_dynamic", [](Model& m) {
    const Expr rows = m.size({96, 1, 33}), columns = m.size({64, 9, 130});
    m.output(reshape(permute(m.input(F16, {rows, columns}), {1, 0}), {rows * columns}));
  });
  cases.add("movement_concat", {F16, Bool}, [](Model& m, DType t) {
    const Expr length = m.size({16, 3, 0});
    m.output(concat(std::vector{m.input(t, {4, 1, 40}, {0, 1}), m.input(t, {4, length, 40}, {0, 1})}, 1));
    m.output(concat(
        std::vector{m.input(t, {9, 24}, {0, 1}), m.input(t, {9, 5}, {0, 1}), m.constant(t, {9, 16}, {0, 1})}, 1));
  });
  cases.add("movement_embedding", {F16, F32}, [](Model& m, DType t) {
    const Shape shape = {m.size({128, 5}), 96};
    const Value tokens = m.input(I64, {shape[0], 1}, {0, 499});
    m.output(gather(m.constant(t, {500, 96}), shape, {Expr::value(0, 500), axes_of(shape)[1]}, {tokens}));
  });
  cases.add("movement_gather", [](Model& m) {
    const Value rows = m.input(I32, {21, 33}, {0, 16}), columns = m.input(I64, {33}, {0, 28});
    m.output(gather(m.input(BF16, {17, 29}), {21, 33}, {Expr::value(0, 17), Expr::value(1, 29)}, {rows, columns}));
  });
  cases.add("movement_scatter", {F16, I64}, [](Model& m, DType t) {
    const Value updates = m.input(t, {3, 64}, {0, 50}), base = m.input(t, {20, 64}, {0, 50});
    const Value rows = m.input(I64, {3, 1}, {0, 0, {int64_t{19}, int64_t{0}, int64_t{7}}});
    const auto i = axes_of(updates.shape());
    m.output(scatter(base, updates, {Expr::value(0, 20), i[1]}, {rows}));
    m.output(scatter(base, updates, {2 * i[0] + 5, i[1]}, {}));
  });
  cases.add("movement_scatter_combine", {U8, I16, I32, I64, F16, BF16, F32, F64}, [](Model& m, DType t) {
    // Small whole numbers, so that the order of collisions cannot change the result.
    const Value updates = cast(m.input(I32, {40, 33}, {1, 2}), t), base = cast(m.input(I32, {15, 33}, {0, 3}), t);
    const Value rows = m.input(I64, {40, 33}, {0, 14});
    for (const Op op : {Op::Add, t == F16 || t == I32 ? Op::Mul : t == F32 || t == U8 ? Op::Min : Op::Max}) {
      m.output(scatter(base, updates, {Expr::value(0, 15), Expr::axis(1, 33)}, {rows}, op));
    }
  });
}

void add_reduction_cases(Cases& cases) {
  cases.add("reduce_rows", {F16, F32, F64, I32}, [](Model& m, DType t) {
    m.output(reduce(Op::Add, m.input(t, {70, 1001}, {-3, 5}), {1}));
    m.output(reduce(Op::Max, m.input(t, {300, 24}, awkward_values(t)), {1}));
  });
  cases.add("reduce_columns", {BF16, F32, I64}, [](Model& m, DType t) {
    m.output(reduce(Op::Add, m.input(t, {3, 49, 520}, {-3, 5}), {1}));
    m.output(reduce(Op::Min, m.input(t, {2000, 13}, awkward_values(t)), {0}));
  });
  cases.add("reduce_everything", [](Model& m) { m.output(reduce(Op::Add, m.input(F32, {700, 999}, {0, 1}), {0, 1})); });
  cases.add("reduce_separate_axes", [](Model& m) {
    m.output(reduce(Op::Mul, m.input(F32, {5, 12, 7, 10}, {0.9, 1.1}), {0, 2}));
    m.output(reduce(Op::Add, m.input(F16, {2, 196, 8, 12}), {1, 3}));
  });
  cases.add("reduce_any_and_all", [](Model& m) {
    const Value flags = m.input(Bool, {90, 3}, {0, 1});
    m.output(reduce(Op::Max, flags, {1}));
    m.output(reduce(Op::Min, flags, {1}));
  });
  cases.add("reduce_dynamic", [](Model& m) {
    const Value x = m.input(F16, {m.size({32, 1, 5, 3}), m.size({256, 1, 5001, 0})});
    m.output(reduce(Op::Add, x, {1}));
    m.output(reduce(Op::Add, x, {0}));
  });
  cases.add("reduce_layer_norm", {F16, BF16, F32}, [](Model& m, DType t) {
    const Value sum = m.input(t, {128, 768}) + m.input(t, {128, 768});
    m.output(sum);
    m.output(layer_norm(m, sum, 1));
  });
  cases.add("reduce_layer_norm_sizes", [](Model& m) {
    m.output(layer_norm(m, m.input(F16, {3136, 96}), 1));
    m.output(layer_norm(m, m.input(F16, {2200, 768}), 1));
    m.output(layer_norm(m, m.input(F16, {7, 1001}, {390, 410}), 1));
    m.output(layer_norm(m, m.input(F16, {m.size({197, 1, 2000}), 384}), 1));
    m.output(layer_norm(m, m.input(F16, {2, 48, 225}), 1));
  });
  cases.add("reduce_many_rows", [](Model& m) {
    const Shape shape = {m.size({4301, 1, 530}), 520};
    const Value sum = m.input(F16, shape) + m.input(F16, shape);
    m.output(sum);
    m.output(layer_norm(m, sum, 1));
    m.output(layer_norm(m, m.input(BF16, {1201, 2048}), 1));
  });
  cases.add("reduce_few_and_long", [](Model& m) {
    const Value x = m.input(F16, {2, m.size({1100, 3}), 3, 10});
    m.output(x * reduce(Op::Max, x - reduce(Op::Min, x, {1, 3}), {1, 3}));
    m.output(layer_norm(m, m.input(F16, {3000, 24}), 0));
  });
  cases.add("reduce_group_norm", {F16, F32}, [](Model& m, DType t) {
    m.output(group_norm(m, m.input(t, {2, m.size({2499, 0, 129}) + 1, 12, 10}, {1, 3})));
    m.output(group_norm(m, m.input(t, {1, 4096, 32, 4})));
  });
  cases.add("reduce_long_columns_and_rows", [](Model& m) {
    m.output(layer_norm(m, m.input(F16, {4099, 136}), 0));
    m.output(layer_norm(m, m.input(BF16, {3, 200008}), 1));
  });
  cases.add("reduce_softmax", {F16, F32}, [](Model& m, DType t) {
    m.output(softmax(m.input(t, {60, 197}, {-8, 8, {-kInfinity}}), 1));
    m.output(softmax(m.input(t, {2, 50257}, {-8, 8}), 1));
    m.output(softmax(m.input(t, {4, 21, 100}, {-8, 8}), 1));
    m.output(softmax(m.input(t, {9, m.size({128, 1, 3001})}, {-8, 8}), 1));
  });
  cases.add("reduce_pooling", {F16, F32}, [](Model& m, DType t) {
    m.output(pool(Op::Max, m.input(t, {1, 112, 112, 64}), -kInfinity));
    m.output(pool(Op::Add, m.input(t, {3, m.size({15, 1, 8}), 9, 20}), 0));
    m.output(mean(m.input(t, {1, 49, 2048}), 1));
  });
}

void add_scan_and_sort_cases(Cases& cases) {
  cases.add("scan_sum", {I32, I64, F16, F32, F64}, [](Model& m, DType t) {
    m.output(scan(Op::Add, m.input(t, {5, m.size({300, 1, 40001})}, {-2, 3}), 1));
  });
  cases.add("scan_columns", [](Model& m) { m.output(scan(Op::Mul, m.input(F32, {70, 9}, {0.9, 1.1}), 0)); });
  cases.add("scan_extremes", {Bool, I8, BF16}, [](Model& m, DType t) {
    const Value x = m.input(t, {3, 1500}, awkward_values(t));
    m.output(scan(Op::Min, x, 1));
    m.output(scan(Op::Max, x, 1));
  });
  cases.add("sort_short", {Bool, U8, I64, F16, F64}, [](Model& m, DType t) {
    m.output(argsort(m.input(t, {6, 100}, awkward_values(t)), 1, t == F16 || t == I64));
  });
  cases.add("sort_long", {I16, BF16, F32}, [](Model& m, DType t) {
    const Value x = m.input(t, {3, m.size({5000, 1, 1024, 1025, 20011})}, awkward_values(t));
    m.output(argsort(x, 1, t == BF16));
  });
}

}  // namespace cupola::testing
