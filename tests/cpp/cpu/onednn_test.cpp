// oneDNN's kernels against plain evaluation, whether or not they would win.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>

#include "backends/cpu/backend.hpp"
#include "backends/cpu/onednn_library.hpp"
#include "backends/cpu/onednn_product.hpp"
#include "cpu/checks.hpp"
#include "cpu/random_graphs.hpp"
#include "cpu/reference.hpp"
#include "plan/plan.hpp"
#include "platform/cache.hpp"
#include "platform/parallel.hpp"
#include "platform/processor.hpp"
#include "platform/system.hpp"

namespace cupola::testing {
namespace {

using enum DType;

class OneDnn : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!environment_variable("ONEDNN_ROOT")) GTEST_SKIP() << "ONEDNN_ROOT is not set";
    cpu::onednn::library_info();
  }

  std::vector<Tensor> run(const Model& model, Sizes sizes) {
    return run_guarded(model.graph, inputs_of(model, sizes), sizes, [&](const Group& group, Sizes /*sizes*/) {
      try {
        auto kernel = cpu::make_onednn_kernel(group);
        used_ += kernel ? 1 : 0;
        return kernel;
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::Unsupported) throw;
        return std::shared_ptr<const Kernel>();
      }
    });
  }

  // Whether oneDNN ran any of it.
  bool check(const Model& model) {
    used_ = 0;
    for (const std::vector<int64_t>& sizes : model.runs) {
      const std::vector<Tensor> actual = run(model, sizes);
      if (used_ == 0) return false;
      compare(evaluate_plainly(model.graph, inputs_of(model, sizes), sizes), actual, sizes, tolerance_for(model.graph));
    }
    return true;
  }

 private:
  std::atomic<int> used_ = 0;
};

TEST_F(OneDnn, TheCasesThatItTakesMatchPlainEvaluation) {
  constexpr int64_t kLargest = 3'000'000;
  int taken = 0;
  for (const Case& each : all_cases()) {
    Model model;
    each.define(model);
    const auto is_product = [](const Node& node) { return node.prim == Prim::MatMul || node.prim == Prim::Conv; };
    SCOPED_TRACE(each.name);
    if (std::ranges::any_of(model.graph.nodes, is_product) && cost_of(model) < kLargest) taken += check(model) ? 1 : 0;
  }
  EXPECT_GT(taken, 5);
}

TEST_F(OneDnn, RandomConvolutionsMatchPlainEvaluation) {
  constexpr uint32_t kLayers = 200;
  int taken = 0;
  for (uint32_t i = 0; i < kLayers && !HasFailure(); ++i) {
    Model model;
    define_random_convolution(model, GTEST_FLAG_GET(random_seed) * kLayers + i);
    SCOPED_TRACE(to_string(model.graph));
    taken += check(model) ? 1 : 0;
  }
  EXPECT_GT(taken, kLayers / 4);
}

// Several bands of rows, a ragged last block of columns, and sizes that vary.
TEST_F(OneDnn, PiecesMakeUpTheWhole) {
  for (const DType type : {F32, BF16, U8, I8}) {
    SCOPED_TRACE(name_of(type));
    const bool in_bytes = is_integer(type);
    Values values = !in_bytes ? Values{} : type == U8 ? Values{0, 255} : Values{-128, 127};
    // A kernel that pads an odd depth with the next row's first number would spread this.
    if (!in_bytes) (values.first = std::vector<Scalar>(9, 0.5)).emplace_back(double{NAN});
    const auto check_product = [&](Model& model, const Shape& input, const std::vector<int64_t>& weights,
                                   const Shape& result, const std::optional<ConvAttr>& attr) {
      const std::vector operands{model.input(type, input, values),
                                 in_bytes ? model.constant(I8, weights, {-128, 127}) : model.weight(type, weights)};
      const DType sums = in_bytes ? F32 : type;
      const Value y = attr ? model.builder.add(Prim::Conv, sums, result, operands, *attr)
                           : model.builder.add(Prim::MatMul, sums, result, operands);
      // One ending that takes one pass, and one for the interpreter.
      model.output(attr ? y + model.input(sums, result) : -y * model.constant(sums, {result.back().constant()}));
      // Whether it has the other types depends on the processor.
      EXPECT_TRUE(check(model) || type == BF16 || (in_bytes && !processor_features().avx512_vnni));
    };
    Model fixed, varying, image;
    check_product(fixed, {1, 259, 12}, {1, 263, 12}, {1, 259, 263}, {});
    const Expr rows = varying.size({3, 255, 2, 0}), images = image.size({2, 1});
    check_product(varying, {1, rows, 9}, {1, 300, 9}, {1, rows, 300}, {});
    check_product(image, {images, 45, 15, 3}, {288, 3, 2, 3}, {images, 23, 15, 288},
                  ConvAttr{{2, 1}, {2, 1}, {2, 1}, {2, 0}});
  }
}

TEST_F(OneDnn, ResultsDoNotDependOnTheThreads) {
  Model model;
  model.output(matmul(model.input(F32, {1, 300, 2000}), model.weight(F32, {1, 200, 2000})));
  const Tensor together = run(model, {})[0];
  // A nested call runs on one thread.
  parallel_for(2, [&](int64_t, int) { compare({together}, run(model, {}), {}, 0); });
}

// As when an engine file is loaded.
TEST_F(OneDnn, AStoredChoiceHoldsOnlyWhereTheLibraryIs) {
  Model model;
  model.output(matmul(model.input(F32, {1, 20, 256}), model.weight(F32, {1, 256, 256})));
  const auto backend = cpu::make_backend();
  const Schedule schedule = fuse(model.graph);
  const std::string name = "onednn " + cpu::onednn::library_info().version;
  const PlanOptions options{.choices = {{hash_text(to_string(schedule.steps[0].group)), name}}};
  EXPECT_EQ(Plan(schedule, *backend, {}, options).steps()[0].tactic, name);
  set_environment_variable("CUPOLA_NO_ONEDNN", "1");
  EXPECT_EQ(Plan(schedule, *backend, {}, options).steps()[0].tactic, "packed");
  set_environment_variable("CUPOLA_NO_ONEDNN", "");
}

}  // namespace
}  // namespace cupola::testing
