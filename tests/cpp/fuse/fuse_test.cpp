// What fusion makes of common structures. The backends' tests check the values.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "fuse/schedule.hpp"
#include "ir/builder.hpp"

namespace cupola {
namespace {

using testing::ElementsAre;
using testing::StartsWith;

class Fusion : public testing::Test {
 protected:
  Value input(Shape shape, std::vector<int> order = {}) {
    return builder_.input("x", DType::F16, std::move(shape), std::move(order));
  }
  Value weight(std::vector<int64_t> shape) { return builder_.constant(Tensor::allocate(DType::F16, std::move(shape))); }

  Value linear(Value x, int64_t columns) {
    Shape shape = x.shape();
    const Expr depth = std::exchange(shape.back(), 1);
    const Value product = matmul(reshape(x, {1, element_count(shape), depth}), weight({1, columns, depth.constant()}));
    shape.back() = columns;
    return reshape(product, shape) + weight({columns});
  }

  Value norm(Value x, const std::vector<int>& axes) {
    const Value wide = cast(x, DType::F32), centred = wide - reduce(Op::Add, wide, axes);
    return cast(centred * apply(Op::Rsqrt, {reduce(Op::Add, centred * centred, axes)}), x.dtype());
  }

  Value conv_relu(Value x, int64_t channels) {
    const Value y = conv(permute(x, {0, 2, 3, 1}), weight({channels, 3, 3, x.size(1).constant()}),
                         {{1, 1}, {1, 1}, {1, 1}, {1, 1}});
    const Value biased = permute(y, {0, 3, 1, 2}) + weight({channels, 1, 1});
    return apply(Op::Max, {biased, fill_like(biased, 0.0)});
  }

  std::vector<std::string> steps_for(Value result) {
    builder_.output("y", result);
    schedule_ = fuse(graph_);
    std::vector<std::string> steps;
    for (const Step& step : schedule_.steps) steps.push_back(describe(step.group));
    return steps;
  }

  Graph graph_;
  Builder builder_{graph_};
  Schedule schedule_;
};

TEST_F(Fusion, ANormIsOneKernelThatStoresOnlyItsResult) {
  EXPECT_THAT(steps_for(norm(input({8, 16, 64}) + input({64}), {2})), ElementsAre(StartsWith("reduce 128 over 64")));
  EXPECT_EQ(schedule_.steps[0].group.slots.size(), 3);
}

TEST_F(Fusion, AResizeKeepsItsLayoutAndChecksOnlyADoubtfulTable) {
  const Value x = input({2, 32, 5, 5}, {0, 2, 3, 1});
  const auto resized = [&](int64_t last, const std::string& name) {
    const Tensor table = Tensor::allocate(DType::I64, {9});
    for (int64_t i = 0; i < 9; ++i) table.set(i, i * last / 8);
    const Value positions = builder_.constant(table, name);
    const Shape shape = {2, 32, 9, 9};
    return gather(x, shape, {Expr::axis(0, 2), Expr::axis(1, 32), Expr::value(0, 5), Expr::value(1, 5)},
                  {reshape(positions, {9, 1}), positions});
  };
  const Value joined = concat(std::array{resized(4, ""), resized(5, ""), resized(4, "buffer")}, 1);
  ASSERT_EQ(steps_for(conv_relu(joined, 8)).size(), 4);
  for (int step = 0; step < 3; ++step) {
    const std::vector<Instruction>& code = schedule_.steps[step].group.program.code;
    EXPECT_EQ(std::ranges::count(code, Instruction::Code::Check, &Instruction::code), step > 0);
  }
}

TEST_F(Fusion, AGroupNormOnChannelsLastIsOneKernel) {
  const Value x = input({2, 32, 5, 5}, {0, 2, 3, 1});
  const Value y = reshape(norm(reshape(x, {2, 4, 200}), {2}), x.shape()) * weight({32, 1, 1});
  EXPECT_THAT(steps_for(y), ElementsAre(StartsWith("reduce 2x4 over")));
}

TEST_F(Fusion, ATransformerLayerIsSevenKernelsAtAnySize) {
  const Expr batch = builder_.symbol({"batch"}), length = builder_.symbol({"length", 1, 512});
  const Value x = input({batch, length, 64}), qkv = linear(x, 192);
  const auto heads = [&](int part) { return reshape(slice(qkv, 2, 64 * part, 64), {batch, length, 4, 16}); };
  const Value attended = norm(x + linear(reshape(attention(heads(0), heads(1), heads(2), {}, {}), x.shape()), 64), {2});
  EXPECT_THAT(steps_for(norm(attended + linear(apply(Op::Gelu, {linear(attended, 256)}), 64), {2})),
              ElementsAre(StartsWith("matmul"), StartsWith("attention"), StartsWith("matmul"), StartsWith("reduce"),
                          testing::EndsWith("+ add, gelu"), StartsWith("matmul"), StartsWith("reduce")));
}

TEST_F(Fusion, ConvolutionsKeepChannelsLastAndTakeTheirResiduals) {
  const Expr side = builder_.symbol({"side", 8, 64});
  const Value x = conv_relu(input({2, 16, side, side}), 16);
  EXPECT_THAT(steps_for(conv_relu(conv_relu(x, 16) + x, 8)),
              ElementsAre(StartsWith("pointwise"), StartsWith("conv"), testing::EndsWith("+ add, max, add"),
                          StartsWith("conv")));
}

TEST_F(Fusion, AConcatenationIsWrittenInPlace) {
  const Value x = input({2, 16, 8, 8}, {0, 2, 3, 1});
  const std::vector parts = {conv_relu(x, 16), conv_relu(x, 32)};
  EXPECT_THAT(steps_for(conv_relu(concat(parts, 1), 8)),
              ElementsAre(StartsWith("conv"), StartsWith("conv"), StartsWith("conv")));
}

TEST_F(Fusion, AValueReadAtOtherPositionsIsStoredFirst) {
  const Value x = apply(Op::Exp, {input({8, 8})});
  EXPECT_EQ(steps_for(x + permute(x, {1, 0})).size(), 2);
}

TEST_F(Fusion, RowsAndColumnsAreReducedApart) {
  const Value x = apply(Op::Exp, {input({8, 8})});
  EXPECT_EQ(steps_for(reduce(Op::Add, x - reduce(Op::Max, x, {1}), {0})).size(), 2);
}

TEST_F(Fusion, MomentsAreWrittenEvenWhereTheirProductIsNotRead) {
  const Value x = input({1, 4, 16});
  const Value moments = builder_.add(Prim::Moments, DType::F32, {1, 4, 2}, std::vector{x}, NormAttr{});
  const Value product =
      builder_.add(Prim::NormMatMul, DType::F16, {1, 4, 8}, std::vector{x, weight({1, 8, 16})}, NormAttr{});
  const Value joined = concat(std::vector{product, cast(moments, DType::F16)}, 2);
  builder_.output("y", -slice(joined, 2, 8, 2));
  const Schedule schedule = fuse(graph_, {.norm_cores = true});
  ASSERT_FALSE(schedule.steps.empty());
  EXPECT_TRUE(std::get<NormMatMulCore>(schedule.steps[0].group.core).moments);
}

TEST_F(Fusion, AConcatenationIsInlinedOnlyWhereNoPartCanBeEmpty) {
  const auto joined = [&](const Symbol& rows) {
    return -concat(std::vector{input({builder_.symbol(rows), 8}), input({2, 8})}, 0);
  };
  EXPECT_EQ(steps_for(joined({"some", 1, 9})).size(), 1);
  EXPECT_EQ(steps_for(joined({"any", 0, 9})).size(), 1 + 3);
}

TEST_F(Fusion, RepeatedLayersMakeEqualGroups) {
  steps_for(linear(linear(linear(linear(input({4, 32}), 32), 32), 32), 32));
  EXPECT_EQ(to_string(schedule_.steps[1].group), to_string(schedule_.steps[2].group));
}

}  // namespace
}  // namespace cupola
