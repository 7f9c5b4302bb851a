#include "cases/cases.hpp"

#include <fmt/core.h>

#include <cmath>
#include <random>

namespace cupola::testing {

Tensor make_tensor(DType dtype, std::vector<int64_t> shape, const Values& values, uint32_t seed) {
  Tensor tensor = Tensor::allocate(dtype, std::move(shape));
  std::mt19937 random(seed);
  for (int64_t i = 0, count = tensor.count(); i < count; ++i) {
    const double share = std::ldexp(static_cast<double>(random()), -32);
    if (i < std::ssize(values.first)) {
      tensor.set(i, values.first[i]);
    } else if (is_float(dtype)) {
      tensor.set(i, values.low + share * (values.high - values.low));
    } else {
      tensor.set(i, static_cast<int64_t>(std::floor(values.low + share * (values.high + 1 - values.low))));
    }
  }
  return tensor;
}

Expr Model::size(const std::vector<int64_t>& in_each_run) {
  runs.resize(in_each_run.size());
  for (size_t run = 0; run < runs.size(); ++run) runs[run].push_back(in_each_run[run]);
  return builder.symbol({.name = fmt::format("size{}", graph.symbols.size()), .hint = in_each_run[0]});
}

Value Model::input(DType dtype, Shape shape, Values values) {
  input_values.push_back(std::move(values));
  return builder.input(fmt::format("input{}", graph.inputs.size()), dtype, std::move(shape));
}

Value Model::constant(DType dtype, std::vector<int64_t> shape, const Values& values) {
  return builder.constant(make_tensor(dtype, std::move(shape), values, 1000 + graph.size()));
}

Value Model::weight(DType dtype, std::vector<int64_t> shape) {
  double variance = 3;
  for (size_t axis = 1; axis < shape.size(); ++axis) variance /= static_cast<double>(shape[axis]);
  return constant(dtype, std::move(shape), {-std::sqrt(variance), std::sqrt(variance)});
}

void Model::output(Value value) { builder.output(fmt::format("output{}", graph.outputs.size()), value); }

void Cases::add(const std::string& name, std::function<void(Model&)> define) {
  list.push_back({name, std::move(define)});
}

void Cases::add(const std::string& name, const std::vector<DType>& dtypes,
                const std::function<void(Model&, DType)>& define) {
  for (const DType dtype : dtypes) {
    add(fmt::format("{}_{}", name, name_of(dtype)), [define, dtype](Model& model) { define(model, dtype); });
  }
}

const std::vector<Case>& all_cases() {
  static const std::vector<Case> list = [] {
    Cases cases;
    for (const auto add : {add_pointwise_cases, add_movement_cases, add_reduction_cases, add_scan_and_sort_cases,
                           add_matmul_cases, add_conv_cases, add_attention_cases, add_narrow_cases, add_fused_cases}) {
      add(cases);
    }
    return cases.list;
  }();
  return list;
}

}  // namespace cupola::testing
