// Checks the CPU backend against plain evaluation, with each instruction set that this machine has.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "backends/cpu/backend.hpp"
#include "backends/cpu/routines.hpp"
#include "backends/cpu/winograd.hpp"
#include "cases/step_runner.hpp"
#include "cpu/checks.hpp"
#include "cpu/random_graphs.hpp"
#include "cpu/reference.hpp"
#include "ir/error.hpp"
#include "passes/optimise.hpp"
#include "plan/evaluate.hpp"
#include "plan/samples.hpp"
#include "platform/parallel.hpp"

namespace cupola::testing {

void PrintTo(const Case& test_case, std::ostream* out) { *out << test_case.name; }

namespace {

class OnTheCpu : public ::testing::TestWithParam<Case> {};

TEST_P(OnTheCpu, MatchesPlainEvaluation) {
  Model model;
  GetParam().define(model);
  if (is_light_run() && cost_of(model) > 100'000) GTEST_SKIP() << "too large for a light run";
  check(model, tolerance_for(model.graph));
}

INSTANTIATE_TEST_SUITE_P(, OnTheCpu, ::testing::ValuesIn(all_cases()), ::testing::PrintToStringParamName());

// --gtest_random_seed draws other graphs.
TEST(Cpu, RandomGraphsAreExact) {
  constexpr uint32_t kGraphs = 400;
  for (uint32_t i = 0; i < (is_light_run() ? 30 : kGraphs) && !HasFailure(); ++i) {
    Model model;
    const uint32_t seed = GTEST_FLAG_GET(random_seed) * kGraphs + i;
    define_random_graph(model, seed);
    SCOPED_TRACE(fmt::format("graph {}:\n{}", seed, to_string(model.graph)));
    check(model, 0);
    // In one arena, where a result may replace an operand.
    const std::vector<Tensor> inputs = inputs_of(model, model.runs[0]);
    compare(evaluate_plainly(model.graph, inputs, model.runs[0]),
            run_graph(model.graph, *cpu::make_backend(), inputs, model.runs[0]), model.runs[0], 0);
  }
}

TEST(Cpu, RandomLayersAreExact) {
  constexpr uint32_t kGraphs = 150;
  int pairs = 0, excitations = 0, waves = 0;
  for (uint32_t i = 0; i < kGraphs && !HasFailure(); ++i) {
    Model model;
    const uint32_t seed = GTEST_FLAG_GET(random_seed) * kGraphs + i;
    define_random_layers(model, seed);
    SCOPED_TRACE(fmt::format("graph {}:\n{}", seed, to_string(model.graph)));
    const auto fold = [](const Graph& constants) { return run_graph(constants, *cpu::make_backend(), {}); };
    const Graph graph = i % 2 == 0 ? model.graph : optimise(model.graph, {.pairs_columns = true}, fold);
    for (const Step& step : fuse(graph, kWholeSteps).steps) {
      pairs += pair_distance(step.group.core) > 0 ? 1 : 0;
      excitations += step.group.before.empty() ? 0 : 1;
      waves += step.wave >= 0 ? 1 : 0;
      // The runtime looks for checks in a step's own program.
      for (const Group& stage : step.group.before)
        EXPECT_EQ(std::ranges::count(stage.program.code, Instruction::Code::Check, &Instruction::code), 0);
    }
    for (const std::vector<int64_t>& sizes : model.runs) {
      const std::vector<Tensor> inputs = inputs_of(model, sizes);
      compare(evaluate_plainly(model.graph, inputs, sizes), run_guarded(graph, inputs, sizes), sizes, 0);
    }
  }
  EXPECT_GT(std::min({pairs, excitations, waves}), 10) << pairs << " " << excitations << " " << waves;
}

TEST(Cpu, AnExcitationOfNoPixelsStillGivesItsSums) {
  Model model;
  const Value x = model.input(DType::F32, {2, model.size({3, 0}), 5, 8});
  const Value sums = reshape(reduce(Op::Add, x, {1, 2}), {1, 2, 8});
  const Value gates = matmul(matmul(sums, model.weight(DType::F32, {1, 4, 8})), model.weight(DType::F32, {1, 8, 4}));
  const Value rows = reshape(x * reshape(gates, {2, 1, 1, 8}), {1, x.size(1) * 10, 8});
  model.output(matmul(rows, model.weight(DType::F32, {1, 3, 8})));
  model.output(matmul(sums, model.weight(DType::F32, {1, 3, 8})));
  check(model, 2e-6);
}

TEST(Cpu, WinogradIsAccurateAndSpreadsNoInfinity) {
  struct Layer {
    std::string tactic;
    int64_t images, height, width, channels, columns, pad;
    int64_t dilation_down = 1, dilation_across = 1;
  };
  for (const Layer& layer :
       {Layer{"winograd 4x4", 2, 13, 35, 19, 70, 1}, Layer{"winograd 2x2", 1, 7, 8, 133, 100, 1},
        Layer{"winograd 4x4", 3, 25, 22, 16, 16, 0}, Layer{"winograd 4x4", 1, 14, 14, 32, 32, 2},
        Layer{"winograd 4x4", 2, 17, 71, 32, 35, 1, 2, 2}, Layer{"winograd 4x4", 1, 23, 23, 40, 32, 3, 3, 1},
        Layer{"winograd 2x2", 1, 9, 10, 64, 64, 5, 1, 5}}) {
    for (const Values& values : {Values{}, Values{-1, 1, {double{INFINITY}}}, Values{-1, 1, {0.0, double{NAN}}}}) {
      Model model;
      const Expr width = model.size({layer.width, 3});
      const Value x = model.input(DType::F32, {layer.images, layer.height, width, layer.channels}, values);
      const Value y =
          conv(x, model.weight(DType::F32, {layer.columns, 3, 3, layer.channels}),
               {{1, 1}, {layer.dilation_down, layer.dilation_across}, {layer.pad, layer.pad}, {1, layer.pad}});
      // One ending that takes one pass, and one for the interpreter.
      model.output(layer.pad == 1 ? y + model.constant(DType::F32, {layer.columns}) : -y);
      EXPECT_EQ(cpu::make_backend()->tactics(fuse(model.graph).steps[0].group, model.runs[0]).at(1).name, layer.tactic);
      check(model, 2e-6, [](const Group& group, Sizes sizes) {
        const std::optional<Tactic> winograd = cpu::winograd_tactic(group, sizes);
        return winograd ? winograd->build() : nullptr;
      });
    }
  }
}

TEST(Cpu, SlidingFiltersEndingsAndPoolingMatchPlainEvaluation) {
  const auto number = [](Value x, double value) { return fill_like(x, value); };
  const auto clip = [&](Value x) { return apply(Op::Min, {apply(Op::Max, {x, number(x, 0)}), number(x, 6)}); };
  const std::vector<std::function<Value(Value)>> endings = {
      clip,
      [&](Value x) {
        return apply(Op::Max, {number(x, -0.5), x});
      },
      [&](Value x) { return x * (clip(x + number(x, 3)) * number(x, 1.0 / 6)); },
      [&](Value x) { return x * (clip(x + number(x, 2)) * number(x, 1.0 / 6)); },
      [](Value x) { return apply(Op::Sigmoid, {x}) * x; },
      [](Value x) { return apply(Op::Gelu, {x}); }};
  for (int64_t i = 0; i < std::ssize(endings); ++i) {
    Model model;
    const int64_t taps = 3 + i / 2 * 2, stride = 1 + i % 2, channels = i == 0 ? 300 : 21, pad = taps / 2;
    const Value x = model.input(DType::F32, {2, 3 + 6 * i, i == 1 ? 231 : 9 + i, channels}, {-9, 9, {double{NAN}}});
    Value y =
        conv(x, model.weight(DType::F32, {channels, 3, taps, 1}), {{2, stride}, {1, 1}, {1, pad}, {0, pad}, channels});
    y = endings[i](y + model.constant(DType::F32, {channels}) + model.input(DType::F32, y.shape()));
    model.output(y);
    const Value rows = reshape(x, {1, 2 * x.size(1) * x.size(2), channels});
    const Value product = matmul(rows, model.weight(DType::F32, {1, 7 + 19 * i, channels}));
    model.output(
        endings[i](product + model.constant(DType::F32, {7 + 19 * i}) + model.input(DType::F32, product.shape())));
    // Windows that repeat the edge, as max pooling's do.
    const Shape windows = {2, x.size(1), x.size(2), channels, 3, 2};
    const IndexMap at = axes_of(windows);
    const IndexMap taken = {at[0], min(max(at[1] + at[4] - 1, 0), x.size(1) - 1), min(at[2] + at[5], x.size(2) - 1),
                            at[3]};
    const Value pooled = reduce(Op::Max, view(x, windows, taken), {4, 5});
    model.output(pooled);
    if (i % 2 == 0) model.output(concat(std::vector{x, reshape(pooled, x.shape())}, 3));
    const DType narrow = i < 3 ? DType::U8 : DType::I8;
    const Value bytes = model.input(narrow, x.shape(), i < 3 ? Values{0, 255} : Values{-128, 127});
    model.output(saturate(reduce(Op::Max, cast(view(bytes, windows, taken), DType::F32), {4, 5}), narrow));
    check(model, 2e-6);
  }
}

// Every step is exact, so that no rounding can move a result to the next integer.
TEST(Cpu, ScaledEndingsMatchPlainEvaluation) {
  using enum DType;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (int i = 0; i < 18; ++i) {
    SCOPED_TRACE(i);
    const DType result = std::array{U8, I8, F32}[i % 3], shortcut = std::array{U8, I8, F32}[i / 3 % 3];
    Model model;
    const int64_t columns = i % 2 == 0 ? 87 : 128;
    const Shape shape = {1, 29, columns};
    int64_t made = i;
    const auto eighths = [&](bool each) {
      const Tensor numbers = Tensor::allocate(F32, {each ? columns : 1});
      for (int64_t c = 0; c < numbers.count(); ++c) numbers.set(c, static_cast<double>((7 * c + made) % 15 - 5) / 8);
      if (each) numbers.set(made, i % 2 == 0 ? kInfinity : double{NAN});
      ++made;
      return model.builder.constant(numbers, "scale");
    };
    const std::vector operands{model.input(U8, {1, 29, 16}, {0, 20}), model.constant(I8, {1, columns, 16}, {-9, 9})};
    Value y = model.builder.add(Prim::MatMul, F32, shape, operands) * eighths(i % 4 != 0);
    if (i % 5 != 0) y = y + eighths(true);
    if (shortcut != F32) {
      const Values all = shortcut == U8 ? Values{0, 255} : Values{-128, 127};
      y = y + cast(model.input(shortcut, shape, all), F32) * eighths(i % 4 != 1);
    }
    if (i >= 9) {
      y = apply(Op::Max, {y, fill_like(y, -20)});
      if (i % 2 == 0) y = apply(Op::Min, {y, fill_like(y, 150)});
      y = y * (i % 4 == 0 ? fill_like(y, 0.5) : eighths(true));
    }
    model.output(result == F32 ? y : saturate(y, result));
    check(model, 0);
  }
}

TEST(Cpu, ResultsDoNotDependOnTheThreads) {
  Model model;
  const Value x = matmul(model.input(DType::F32, {1, 150, 2000}), model.weight(DType::F32, {1, 200, 2000}));
  const Value heads = reshape(apply(Op::Gelu, {x}), {1, 150, 5, 40});
  model.output(reduce(Op::Add, attention(heads, heads, heads, {}, {}), {1}));
  const std::vector<Tensor> inputs = inputs_of(model, {});
  const Tensor together = run_guarded(model.graph, inputs, {})[0];
  // Work that starts inside the pool stays on its thread.
  parallel_for(2,
               [&](int64_t, int) { EXPECT_FALSE(difference(together, run_guarded(model.graph, inputs, {})[0], 0)); });
}

TEST(Cpu, ALongSumIsAccurate) {
  Model model;
  model.output(reduce(Op::Add, broadcast_to(model.input(DType::F32, {1, 1}, {0.1, 0.1}), {3000, 1001}), {0, 1}));
  model.output(reduce(Op::Add, model.input(DType::F32, {100000, 16}, {0.09, 0.11}), {0}));
  check(model, 2e-6);
}

TEST(Cpu, AnIndexOutOfRangeIsAnError) {
  for (const int64_t bad : {int64_t{-1}, int64_t{5}, int64_t{1} << 60}) {
    for (const bool scatters : {false, true}) {
      Model model;
      const Value x = model.input(DType::F32, {5}), indices = model.input(DType::I64, {3}, {0, 4, {int64_t{1}, bad}});
      const IndexMap index = {Expr::value(0, 5)};
      model.output(scatters ? scatter(x, slice(x, 0, 0, 3), index, {indices}, Op::Add)
                            : gather(x, {3}, index, {indices}));
      try {
        run_graph(model.graph, *cpu::make_backend(), inputs_of(model, {}));
        ADD_FAILURE() << bad << " passed";
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), ErrorKind::IndexOutOfRange);
      }
    }
  }
}

TEST(Cpu, FunctionsAreAccurateOverTheWholeRange) {
  const std::vector<std::pair<Op, double (*)(double)>> functions = {
      {Op::Exp, std::exp},
      {Op::Tanh, std::tanh},
      {Op::Erf, std::erf},
      {Op::Round, std::rint},
      {Op::Floor, std::floor},
      {Op::Trunc, std::trunc},
      {Op::Sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }},
      {Op::Gelu, [](double x) { return x * std::erfc(-x / std::sqrt(2.0)) / 2; }}};
  std::vector<float> x = {INFINITY, -INFINITY};
  for (uint64_t bits = 0; bits >> 32 == 0; bits += 9973) x.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  std::vector<float> y(x.size());
  for_each_instruction_set([&] {
    for (const auto& [op, function] : functions) {
      cpu::run_routine(cpu::op_routine(op, DType::F32), 1, std::ssize(x), cpu::Block{y.data()}, cpu::Block{x.data()});
      for (size_t i = 0; i < x.size(); ++i) {
        const double want = function(x[i]);
        if (y[i] == static_cast<float>(want) || (std::isnan(want) && std::isnan(y[i]))) continue;
        // GELU's definition cancels for negative x, so its error counts against x.
        const double bound =
            0x1p-22 * std::abs(op == Op::Gelu ? x[i] : want) + (op == Op::Sigmoid ? 0x1p-126 : 0x1p-148);
        ASSERT_LE(std::abs(y[i] - want), bound) << info(op).name << " of " << x[i];
      }
    }
  });
}

TEST(Cpu, HalvesConvertExactly) {
  for (const DType dtype : {DType::F16, DType::BF16}) {
    Model model;
    const Value wide = model.input(DType::F32, {3 << 16});
    model.output(cast(wide, dtype));
    model.output(cast(model.input(dtype, {1 << 16}), DType::F32));
    const std::vector<Tensor> inputs = inputs_of(model, {});
    for (int64_t i = 0; i < 1 << 16; ++i) reinterpret_cast<uint16_t*>(inputs[1].data.get())[i] = i;
    // Every tie, and its two neighbours.
    for (int64_t i = 0; i < 1 << 16; ++i) {
      const auto tie = static_cast<float>((as_double(inputs[1].at(i)) + as_double(inputs[1].at((i + 1) & 0xffff))) / 2);
      inputs[0].set(3 * i, tie);
      inputs[0].set(3 * i + 1, std::nextafter(tie, 0.0f));
      inputs[0].set(3 * i + 2, std::nextafter(tie, 2 * tie));
    }
    const std::vector<Tensor> expected = evaluate_plainly(model.graph, inputs, {});
    for_each_instruction_set([&] {
      const std::vector<Tensor> actual = run_guarded(model.graph, inputs, {});
      for (const int i : {0, 1}) EXPECT_EQ(difference(expected[i], actual[i], 0), std::nullopt);
    });
  }
}

TEST(Cpu, ColourPlanesInterleave) {
  for (const int64_t pixels : {5, 64, 1301}) {
    Model model;
    const Shape shape = {2, pixels, 3};
    const IndexMap at = axes_of(shape);
    model.output(view(model.input(DType::F32, {2, 3, pixels}), shape, {at[0], at[2], at[1]}));
    check(model, 0);
  }
}

TEST(Cpu, CopiesAnyStrides) {
  const std::vector<int64_t> shape = {3, 37, 50}, to_strides = {37 * 50, 50, 1}, from_strides = {0, 1, 41};
  for (const DType dtype : {DType::U8, DType::I16, DType::I32, DType::I64}) {
    const Tensor from = make_tensor(dtype, {41 * 50}, {0, 255}, 1), to = Tensor::allocate(dtype, shape);
    cpu::make_backend()->copy({to.data.get(), to_strides}, {from.data.get(), from_strides}, shape, size_of(dtype),
                              nullptr);
    for (int64_t i = 0; i < to.count(); ++i) ASSERT_EQ(to.at(i), from.at(i / 50 % 37 + i % 50 * 41));
  }
}

}  // namespace
}  // namespace cupola::testing
