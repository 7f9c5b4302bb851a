// The CPU's kernels for particular shapes of layer.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>

#include "backends/cpu/backend.hpp"
#include "cpu/checks.hpp"
#include "cpu/random_graphs.hpp"
#include "cpu/reference.hpp"
#include "plan/evaluate.hpp"
#include "plan/plan.hpp"

namespace cupola::testing {
namespace {

using enum DType;

// --gtest_random_seed draws others.
TEST(Layers, RandomConvolutionsMatchPlainEvaluation) {
  constexpr uint32_t kLayers = 400;
  for (uint32_t i = 0; i < (is_light_run() ? 30 : kLayers) && !HasFailure(); ++i) {
    Model model;
    define_random_convolution(model, GTEST_FLAG_GET(random_seed) * kLayers + i);
    SCOPED_TRACE(to_string(model.graph));
    check(model, 2e-6);
  }
}

TEST(Layers, PixelsShuffledIntoPlanesMatchPlainEvaluation) {
  for (const DType type : {F32, F16}) {
    Model model;
    const Value sums = matmul(model.input(type, {1, 16 * 32, 8}), model.weight(type, {1, 4 * 3, 8}));
    const Shape planes = {3, 2 * 16, 2 * 32};
    const IndexMap at = axes_of(planes);
    const Expr pixel = floor_div(at[1], 2) * 32 + floor_div(at[2], 2);
    model.output(-view(sums, planes, {0, pixel, at[0] + mod(at[1], 2) * 6 + mod(at[2], 2) * 3}));
    ASSERT_EQ(fuse(model.graph).steps.size(), 1);
    check(model, tolerance_for(model.graph));
  }
}

TEST(Layers, SumsOverPixelsMatchPlainEvaluation) {
  for (const int64_t channels : {16, 87, 2100}) {
    Model model;
    const Expr images = model.size({1, 3, 2, 2}), pixels = model.size({49, channels > 100 ? 33 : 391, 5, 0});
    const Value x = model.input(F32, {images, pixels, channels + 5}, {0, 1, {double{INFINITY}}});
    model.output(reduce(Op::Add, x, {1}) * model.input(F32, {channels + 5}));
    model.output(reduce(Op::Add, slice(model.input(F32, x.shape()), 2, 3, channels), {1}));
    check(model, 2e-6);
  }
}

// Of a product, whose ending it becomes.
void check_activation(const std::function<Value(Value)>& activation, double (*exact)(double),
                      double (*bound)(double x, double y)) {
  std::vector<Scalar> numbers = {double{INFINITY}, -double{INFINITY}, double{NAN}, 0.0, 3e38, -3e38, 1e-30};
  for (int i = -1200; i < 1200; ++i) numbers.emplace_back(i / 11.0);
  Model model;
  const Value x = model.input(F32, {1, std::ssize(numbers), 1}, {.first = numbers});
  model.output(activation(matmul(x, model.constant(F32, {1, 1, 1}, {1, 1}))));
  const std::vector<Tensor> inputs = inputs_of(model, {});
  for_each_instruction_set([&] {
    const Tensor result = run_guarded(model.graph, inputs, {})[0];
    for (int64_t i = 0; i < result.count(); ++i) {
      const double at = as_double(inputs[0].at(i)), expected = exact(at), got = as_double(result.at(i));
      if (std::isnan(expected) ? std::isnan(got) : got == expected) continue;
      ASSERT_NEAR(got, expected, bound(at, expected)) << at;
    }
  });
}

TEST(Layers, SiluIsAccurateOverTheWholeRange) {
  check_activation([](Value x) { return x * apply(Op::Sigmoid, {x}); }, [](double x) { return x / (1 + std::exp(-x)); },
                   [](double x, double y) { return x < -87 ? 1e-35 : std::abs(y) * 0x1p-22; });
}

template <int kSquares>
void check_tanh_gelu() {
  const auto inner = [](Value x) { return x + x * x * (x * fill_like(x, 0.044715) + fill_like(x, 0.01 * kSquares)); };
  const auto gelu = [&](Value x) {
    return x * fill_like(x, 0.5) * (apply(Op::Tanh, {inner(x) * fill_like(x, 0.8)}) + fill_like(x, 1.0));
  };
  const auto exact = [](double x) {
    return x / 2 * (1 + std::tanh(0.8 * (x + x * x * (0.044715 * x + 0.01 * kSquares))));
  };
  const auto by_sigmoid = [&](Value x) { return x * apply(Op::Sigmoid, {inner(x) * fill_like(x, 1.6)}); };
  const auto bound = [](double x, double) { return std::abs(x) * 0x1p-22; };
  check_activation(gelu, exact, bound);
  check_activation(by_sigmoid, exact, bound);
}

TEST(Layers, GeluByTanhIsAccurateAndNotMistakenForALikeFunction) {
  check_tanh_gelu<0>();
  check_tanh_gelu<1>();
}

// A product, then `between`, then another product. The reference must agree, and the arena's size is returned.
size_t arena_with(const std::function<Value(Model&, Value)>& between) {
  Model model;
  const Value x = matmul(model.input(F32, {1, 64, 64}), model.weight(F32, {1, 64, 64}));
  model.output(matmul(between(model, x), model.weight(F32, {1, 8, 64})));
  const auto backend = cpu::make_backend();
  const std::vector<Tensor> inputs = inputs_of(model, {});
  compare(evaluate_plainly(model.graph, inputs, {}), run_graph(model.graph, *backend, inputs), {}, 1e-5);
  return Plan(fuse(model.graph), *backend, {}).bind({}).arena_bytes();
}

TEST(Layers, AResultReplacesAnOperandThatOnlyItsOwnElementReads) {
  constexpr size_t kBytes = sizeof(float) * 64 * 64;
  const auto scale = [](Model& model, Value x) {
    return x * matmul(reshape(reduce(Op::Max, x, {1}), {1, 1, 64}), model.weight(F32, {1, 64, 64}));
  };
  EXPECT_LT(arena_with(scale), 2 * kBytes);
  EXPECT_GE(arena_with([&](Model& model, Value x) { return scale(model, x) + permute(x, {0, 2, 1}); }), 2 * kBytes);
  const auto read_again = [&](Model& model, Value x) {
    const Value scaled = scale(model, x);
    model.output(matmul(x, scaled));
    return scaled;
  };
  EXPECT_GE(arena_with(read_again), 2 * kBytes);
}

}  // namespace
}  // namespace cupola::testing
