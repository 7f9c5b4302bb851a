// Builds a graph, optimises it, and checks on the CPU that its results have not changed.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "backends/cpu/backend.hpp"
#include "fuse/schedule.hpp"
#include "ir/builder.hpp"
#include "passes/optimise.hpp"
#include "plan/evaluate.hpp"

namespace cupola {

constexpr Target kMatrixUnits{.depth_alignment_bytes = 16};

class PassTest : public testing::Test {
 protected:
  Tensor random(DType dtype, std::vector<int64_t> shape, double least = -1, double most = 1) {
    const Tensor tensor = Tensor::allocate(dtype, std::move(shape));
    for (int64_t i = 0; i < tensor.count(); ++i) tensor.set(i, std::uniform_real_distribution(least, most)(random_));
    return tensor;
  }

  static Tensor tensor_of(DType dtype, std::vector<int64_t> shape, const std::function<double(int64_t)>& element) {
    const Tensor tensor = Tensor::allocate(dtype, std::move(shape));
    for (int64_t i = 0; i < tensor.count(); ++i) tensor.set(i, element(i));
    return tensor;
  }

  // The graphs are run with the symbol at its hint.
  Expr symbol(int64_t hint, int64_t most) { return builder_.symbol({"s", 1, most, hint}); }

  Value input(const Shape& shape, Tensor tensor) {
    inputs_.push_back(std::move(tensor));
    return builder_.input("x", inputs_.back().dtype, shape);
  }
  Value input(const Shape& shape) { return input(shape, random(dtype_, evaluate(shape, graph_.size_hints()))); }
  Value weight(std::vector<int64_t> shape, double least = -1, double most = 1) {
    return builder_.constant(random(dtype_, std::move(shape), least, most), "weight");
  }

  Value linear(Value x, int64_t columns, bool bias = true) {
    Shape shape = x.shape();
    const Expr depth = std::exchange(shape.back(), 1);
    const Value w = reshape(weight({columns, depth.constant()}), {1, columns, depth});
    const Value product = matmul(reshape(x, {1, element_count(shape), depth}), w);
    shape.back() = columns;
    return bias ? reshape(product, shape) + weight({columns}) : reshape(product, shape);
  }

  // As PyTorch has it, with the channels first.
  Value conv2d(Value x, int64_t channels, int64_t kernel, int64_t stride = 1, int64_t padding = 0,
               int64_t dilation = 1) {
    const Value w = permute(weight({channels, x.size(1).constant(), kernel, kernel}), {0, 2, 3, 1});
    const ConvAttr attr{{stride, stride}, {dilation, dilation}, {padding, padding}, {padding, padding}};
    return permute(conv(permute(x, {0, 2, 3, 1}), w, attr), {0, 3, 1, 2});
  }

  static Value relu(Value x) { return apply(Op::Max, {x, fill_like(x, 0.0)}); }

  void optimise_and_compare(const std::vector<Value>& results, const Target& target = {}) {
    for (const Value& result : results) builder_.output("y", result);
    optimised_ = optimise(graph_, target, make_evaluator(*cpu_));
    const std::vector<int64_t> sizes = graph_.size_hints();
    const std::vector<Tensor> before = run_graph(graph_, *cpu_, inputs_, sizes);
    const std::vector<Tensor> after = run_graph(optimised_, *cpu_, inputs_, sizes);
    for (size_t i = 0; i < before.size(); ++i) expect_close(before[i], after[i]);
  }

  std::vector<Node> all(Prim prim) const {
    std::vector<Node> found;
    std::ranges::copy_if(optimised_.nodes, std::back_inserter(found),
                         [&](const Node& node) { return node.prim == prim; });
    return found;
  }
  size_t count(Prim prim) const { return all(prim).size(); }
  size_t kernels() const { return fuse(optimised_).steps.size(); }

  void TearDown() override {
    if (HasFailure()) ADD_FAILURE() << to_string(optimised_);
  }

  DType dtype_ = DType::F32;
  Graph graph_, optimised_;
  Builder builder_{graph_};

 private:
  void expect_close(const Tensor& expected, const Tensor& actual) const {
    ASSERT_EQ(expected.shape, actual.shape);
    double error = 0, norm = 0;
    for (int64_t i = 0; i < expected.count(); ++i) {
      const double want = as_double(expected.at(i)), got = as_double(actual.at(i));
      ASSERT_EQ(std::isnan(want), std::isnan(got)) << "at " << i;
      if (!std::isfinite(want) && (std::isnan(want) || want == got)) continue;
      error += (want - got) * (want - got);
      norm += want * want;
    }
    const double tolerance = !is_float(expected.dtype) ? 0 : dtype_ == DType::F16 ? 2e-3 : 1e-5;
    EXPECT_LE(std::sqrt(error), tolerance * std::sqrt(norm));
  }

  std::shared_ptr<Backend> cpu_ = cpu::make_backend();
  std::vector<Tensor> inputs_;
  std::mt19937 random_{1};
};

}  // namespace cupola
