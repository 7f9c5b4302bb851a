#include <cmath>

#include "fixture.hpp"
#include "passes/linear.hpp"

namespace cupola {
namespace {

using Simplify = PassTest;

TEST_F(Simplify, RemovesDeadRepeatedAndIdleNodes) {
  dtype_ = DType::F16;
  const Value x = input({4, 6});
  apply(Op::Sin, {x});
  const Value same = cast(cast(x * fill_like(x, 1.0), DType::F32), DType::F16) - fill_like(x, 0.0);
  const Value chosen = select(builder_.fill(DType::Bool, {4, 6}, int64_t{1}), same, -x);
  optimise_and_compare({apply(Op::Exp, {permute(x, {1, 0})}) + apply(Op::Exp, {permute(chosen, {1, 0})})});
  EXPECT_EQ(optimised_.size(), 4);
}

TEST_F(Simplify, KeepsACastThatRoundsAndASumThatChangesAZero) {
  const Value x = input({8}), zeros = input({2}, tensor_of(DType::F32, {2}, [](int64_t) { return -0.0; }));
  optimise_and_compare(
      {cast(cast(x, DType::BF16), DType::F32), fill_like(zeros, 1.0) / (zeros + fill_like(zeros, 0.0))});
  EXPECT_EQ(count(Prim::Cast), 2);
}

TEST_F(Simplify, LeavesIntegersThatWrap) {
  Value x = builder_.index({5}, Expr::axis(0, 5));
  for (int i = 0; i < 4; ++i) x = x * fill_like(x, int64_t{1103515245}) + fill_like(x, int64_t{12345});
  optimise_and_compare({apply(Op::Less, {x, fill_like(x, int64_t{0})})});
}

TEST_F(Simplify, AGatherOfConsecutivePositionsIsAView) {
  const Expr length = symbol(5, 16);
  const Value positions = builder_.constant(tensor_of(DType::I64, {16, 1}, [](int64_t i) { return i + 2; }), "ids");
  const Value ids = slice(positions, 0, 0, length);
  const Value wrapped =
      select(apply(Op::Less, {ids, fill_like(ids, int64_t{0})}), ids + fill_like(ids, int64_t{18}), ids);
  const Value rows = gather(weight({18, 4}), {length, 4}, {Expr::value(0, 18), Expr::axis(1, 4)}, {wrapped});
  optimise_and_compare({input({length, 4}) + rows});
  EXPECT_EQ(count(Prim::Gather), 0);
  EXPECT_EQ(count(Prim::Pointwise), 1);
}

TEST_F(Simplify, AGatherThatMayLeaveItsTableKeepsItsCheck) {
  const Expr length = symbol(5, 32);
  const Value ids = builder_.index({length}, Expr::axis(0, length));
  optimise_and_compare({gather(weight({16}), {length}, {Expr::value(0, 16)}, {ids})});
  EXPECT_EQ(count(Prim::Gather), 1);
}

TEST_F(Simplify, JoinsRangesThatContinueEachOtherAndSumsAConstant) {
  const Expr length = symbol(5, 32);
  const Value range = builder_.index({length}, Expr::axis(0, length));
  const auto after = [&](int64_t first) { return concat(std::array{builder_.fill(DType::I64, {1}, first), range}, 0); };
  optimise_and_compare({after(-1), after(7), scan(Op::Add, fill_like(range, int64_t{3}), 0)});
  EXPECT_EQ(count(Prim::Concat), 1);
  EXPECT_EQ(count(Prim::Scan), 0);
}

using FoldConstants = PassTest;

TEST_F(FoldConstants, FoldsTheSmallValueAndKeepsTheBroadcast) {
  const Value x = input({symbol(3, 100), 50, 4});
  optimise_and_compare({x * apply(Op::Exp, {broadcast_to(weight({4}), x.shape()) + weight({4})})});
  ASSERT_EQ(count(Prim::Constant), 1);
  EXPECT_EQ(all(Prim::Constant)[0].as<ConstantAttr>().tensor.count(), 4);
  EXPECT_EQ(count(Prim::Pointwise), 1);
}

TEST_F(FoldConstants, AUniformLiteralIsAFillButAUniformWeightIsNot) {
  const Value x = input({4});
  optimise_and_compare({x * apply(Op::Exp, {fill_like(x, 2.0)}) * apply(Op::Exp, {weight({4}, 1, 1)})});
  EXPECT_EQ(count(Prim::Fill), 1);
  EXPECT_EQ(count(Prim::Constant), 1);
}

TEST_F(FoldConstants, AReshapedWeightIsNotCopiedAndATransposedOneIsDense) {
  const Value x = input({1, 3, 8}), table = weight({5, 8});
  const Value y = matmul(x, reshape(table, {1, 5, 8}));
  optimise_and_compare({matmul(relu(y), permute(weight({1, 5, 7}), {0, 2, 1}))});
  const auto weight_of = [&](int id) { return optimised_[all(Prim::MatMul)[id].inputs[1]]; };
  EXPECT_EQ(weight_of(0).as<ConstantAttr>().tensor.data, table.node().as<ConstantAttr>().tensor.data);
  EXPECT_EQ(weight_of(1).prim, Prim::Constant);
}

TEST_F(FoldConstants, PaddingStaysArithmetic) {
  const Shape one{1, 1};
  optimise_and_compare({pad(input({6, 6}), one, one, 3.0)});
  EXPECT_EQ(count(Prim::Constant), 0);
}

using LargestMagnitude = PassTest;

TEST_F(LargestMagnitude, CoversEveryRunOfALargeTensor) {
  const Tensor tensor = tensor_of(DType::F32, {200'001}, [](int64_t i) { return -static_cast<double>(i); });
  const std::vector<double> runs = largest_magnitudes(tensor, 7);
  ASSERT_EQ(runs.size(), 28'572);
  for (size_t i = 0; i < runs.size(); ++i) ASSERT_EQ(runs[i], std::min<double>(7 * i + 6, 200'000));
  EXPECT_EQ(largest_magnitude(tensor), 200'000);
  tensor.set(70'000, std::nan(""));
  EXPECT_TRUE(std::isnan(largest_magnitude(tensor)));
}

class FoldScales : public PassTest {
 protected:
  Value batch_norm(Value x) {
    const int64_t channels = x.size(1).constant();
    const auto statistic = [&](double least) { return cast(weight({channels, 1, 1}, least, 2), DType::F32); };
    const Value centred = cast(x, DType::F32) - statistic(-2);
    return cast(centred / apply(Op::Sqrt, {statistic(0.5)}) * statistic(0.5) + statistic(-2), x.dtype());
  }
};

TEST_F(FoldScales, BatchNormBecomesOneBias) {
  dtype_ = DType::F16;
  optimise_and_compare({relu(batch_norm(conv2d(input({2, 8, 6, 6}), 16, 3) + weight({16, 1, 1})))});
  EXPECT_EQ(count(Prim::Pointwise), 2);
  EXPECT_EQ(count(Prim::Cast), 0);
  EXPECT_EQ(count(Prim::Constant), 2);
}

TEST_F(FoldScales, AScaleThatWouldLoseTheWeightsStaysOutOfThem) {
  dtype_ = DType::F16;
  const Value x = input({4, 16});
  const Value tiny = linear(x * fill_like(x, 1000.0), 8) * weight({8}, 1e-6, 2e-6);
  const Value huge = linear(x * fill_like(x, 0.001), 8, false) * weight({8}, 500, 600) * weight({8}, 500, 600);
  optimise_and_compare({tiny, huge});
}

TEST_F(FoldScales, AScaleOfTheRowsIsNotFolded) {
  optimise_and_compare({weight({8}) - linear(input({8, 8}), 8) * weight({8, 1})});
  EXPECT_EQ(count(Prim::Pointwise), 3);
}

TEST_F(FoldScales, FollowsSlicesAndSubtractions) {
  optimise_and_compare({weight({4}) - slice(linear(input({3, 8}), 8), 1, 4, 4),
                        weight({8}) - linear(input({3, 8}), 8) / weight({8}, 1, 2)});
  EXPECT_EQ(count(Prim::Pointwise), 3);
}

TEST_F(FoldScales, ASharedWeightIsNotCopied) {
  const Value w = weight({1, 8, 8});
  optimise_and_compare({matmul(relu(matmul(input({1, 3, 8}), w) * weight({8})), w) * weight({8})});
  EXPECT_EQ(all(Prim::MatMul)[0].inputs[1], all(Prim::MatMul)[1].inputs[1]);
}

using MatMuls = PassTest;

TEST_F(MatMuls, APointwiseConvolutionIsAMatMul) {
  optimise_and_compare({conv2d(conv2d(input({symbol(2, 8), 8, 5, 5}), 4, 1), 4, 1, 2)});
  EXPECT_EQ(count(Prim::MatMul), 1);
  EXPECT_EQ(count(Prim::Conv), 1);
}

TEST_F(MatMuls, AConvolutionKeepsItsRightToTf32) {
  optimise_and_compare({conv2d(input({2, 8, 5, 5}), 4, 1)}, kMatrixUnits);
  EXPECT_EQ(count(Prim::Conv), 1);
}

TEST_F(MatMuls, BatchesThatShareAWeightAreJoined) {
  optimise_and_compare({matmul(input({3, 4, 8}), broadcast_to(weight({5, 8}), {3, 5, 8}))});
  EXPECT_EQ(all(Prim::MatMul).at(0).shape, (Shape{1, 12, 5}));
}

TEST_F(MatMuls, ASequenceFirstLayerCopiesNothing) {
  const Value x = input({symbol(3, 8), 5, 8});
  optimise_and_compare({x + permute(linear(permute(x, {1, 0, 2}), 8), {1, 0, 2})});
  EXPECT_EQ(kernels(), 1);
}

TEST_F(MatMuls, QueriesKeysAndValuesAreOneMatMul) {
  const Expr length = symbol(5, 64);
  const Value x = input({2, length, 16});
  const auto heads = [&](int64_t count, bool bias) {
    return reshape(linear(x, count * 8, bias), {2, length, count, 8});
  };
  optimise_and_compare(
      {linear(reshape(attention(heads(4, true), heads(2, false), heads(2, true), {}, {0.1}), {2, length, 32}), 16)});
  EXPECT_EQ(count(Prim::MatMul), 2);
  EXPECT_EQ(kernels(), 3);
}

TEST_F(MatMuls, SiblingsWithActivationsStayApart) {
  const Value x = input({4, 16});
  optimise_and_compare({relu(linear(x, 8)), relu(linear(x, 24))});
  EXPECT_EQ(count(Prim::MatMul), 2);
}

class FoldNorms : public PassTest {
 protected:
  FoldNorms() { dtype_ = DType::F16; }

  Value norm(Value x, bool centred, double largest_scale = 2) {
    const int64_t length = x.size(-1).constant();
    const auto mean = [&](Value rows) {
      const Value sum = reduce(Op::Add, rows, {x.rank() - 1});
      return sum / fill_like(sum, length);
    };
    Value y = cast(x, DType::F32);
    if (centred) y = y - mean(y);
    const Value variance = mean(y * y);
    y = y * apply(Op::Rsqrt, {variance + fill_like(variance, 1e-5)});
    const Value scale = weight({length}, largest_scale / 4, largest_scale);
    return centred ? cast(y * cast(scale, DType::F32) + cast(weight({length}), DType::F32), dtype_)
                   : scale * cast(y, dtype_);
  }

  size_t fused_kernels() const { return fuse(optimised_, {.norm_cores = true}).steps.size(); }
  static constexpr Target kTarget{.normalises_in_matmul = true};
};

TEST_F(FoldNorms, ANormBeforeAMatMulCostsNoKernel) {
  const Value x = input({2, symbol(5, 100), 32});
  optimise_and_compare({linear(norm(linear(norm(x, true), 48), false), 16, false)}, kTarget);
  EXPECT_EQ(count(Prim::NormMatMul), 2);
  EXPECT_EQ(fused_kernels(), 2);
}

TEST_F(FoldNorms, AResidualReadsTheMomentsThatTheMatMulFound) {
  const Value y = norm(input({3, 7, 32}), true);
  optimise_and_compare({y + linear(apply(Op::Gelu, {linear(y, 64)}), 32)}, kTarget);
  EXPECT_EQ(count(Prim::Moments), 1);
  EXPECT_EQ(fused_kernels(), 2);
}

TEST_F(FoldNorms, MomentsThatAreReadFirstKeepTheirKernel) {
  const Value y = norm(input({3, 7, 32}), true), total = reduce(Op::Add, y, {0});
  optimise_and_compare({total, linear(y, 64)}, kTarget);
  EXPECT_EQ(fused_kernels(), 3);
}

TEST_F(FoldNorms, ATinyScaleStaysOutOfTheWeights) {
  optimise_and_compare({linear(norm(input({4, 32}), false, 1e-3), 16, false)}, kTarget);
  EXPECT_EQ(count(Prim::NormMatMul), 0);
}

TEST_F(MatMuls, ARaggedDepthIsPaddedWhereThereIsWorkEnough) {
  dtype_ = DType::F16;
  optimise_and_compare({linear(input({2, 10}), 64), linear(input({2000, 10}), 64)}, kMatrixUnits);
  EXPECT_EQ(optimised_[all(Prim::MatMul).at(0).inputs[1]].shape.back() +
                optimised_[all(Prim::MatMul).at(1).inputs[1]].shape.back(),
            10 + 16);
}

using FlattenConvs = PassTest;

TEST_F(FlattenConvs, OnlyAFilterThatSpansTimeAndSpaceStaysInThreeDimensions) {
  const Value clip = input({2, symbol(3, 100) + 2, 6, 7, 4});
  const auto filtered = [&](int64_t frames, int64_t size, const std::vector<int64_t>& stride) {
    const std::vector<int64_t> padding = {frames / 2, size / 2, size / 2};
    return conv(clip, weight({6, frames, size, size, 2}), {stride, {1, 1, 1}, padding, padding, 2}) + weight({6});
  };
  optimise_and_compare(
      {filtered(1, 3, {1, 2, 1}), filtered(3, 1, {2, 1, 1}), filtered(3, 3, {1, 1, 1}), filtered(1, 3, {2, 1, 1})});
  std::vector<int> ranks;
  for (const Node& each : all(Prim::Conv)) ranks.push_back(each.rank());
  EXPECT_EQ(ranks, (std::vector{4, 4, 5, 5}));
}

class FoldPadding : public PassTest {
 protected:
  static Value padded(Value x, int64_t before, int64_t after, double value = 0) {
    return pad(x, Shape{0, 0, before, before}, Shape{0, 0, after, after}, value);
  }
};

TEST_F(FoldPadding, ZerosRoundAnImageNeedNoKernel) {
  const Value x = permute(input({2, 9, symbol(7, 100) + 2, 8}), {0, 3, 1, 2});
  const auto channels_last = [](Value y) { return permute(y, {0, 2, 3, 1}); };
  optimise_and_compare({channels_last(conv2d(padded(x, 0, 1), 5, 3, 2)),
                        channels_last(conv2d(padded(padded(x, 2, 0), 1, 1), 5, 3, 1, 1, 2)),
                        channels_last(conv2d(padded(x, -1, 2), 5, 2))});
  EXPECT_EQ(kernels(), 3);
  EXPECT_EQ(all(Prim::Conv)[1].as<ConvAttr>().pad_before, (std::vector<int64_t>{4, 4}));
}

TEST_F(FoldPadding, OtherBordersStay) {
  const Value x = input({2, 8, 9, 7});
  const Value more_channels = pad(x, Shape{0, 1, 1, 1}, Shape{0, 0, 1, 1}, 0.0);
  const Value every_other = slice(padded(x, 3, 3), 3, 0, 6, 2);
  optimise_and_compare({conv2d(padded(x, 1, 1, 0.5), 5, 3), conv2d(more_channels, 5, 3), conv2d(every_other, 5, 3),
                        conv2d(padded(x, 1, 1) + fill_like(padded(x, 1, 1), 1.0), 5, 3)});
  for (const Node& each : all(Prim::Conv)) EXPECT_EQ(each.as<ConvAttr>().pad_before, (std::vector<int64_t>{0, 0}));
}

TEST_F(FoldPadding, ATargetMayKeepItsPaddingEven) {
  const Value x = input({2, 8, 9, 7});
  optimise_and_compare({conv2d(padded(x, 1, 1), 5, 3), conv2d(padded(x, 0, 1), 5, 3)}, {.prefers_even_padding = true});
  EXPECT_EQ(all(Prim::Conv)[0].as<ConvAttr>().pad_after, (std::vector<int64_t>{1, 1}));
  EXPECT_EQ(all(Prim::Conv)[1].as<ConvAttr>().pad_after, (std::vector<int64_t>{0, 0}));
}

class RejoinSlices : public PassTest {
 protected:
  // Every other pixel from each of these corners, side by side.
  Value merged(const std::vector<std::pair<int, int>>& corners) {
    const Value x = input({2, 6, 2 * width_, 5});
    std::vector<Value> parts;
    for (const auto& [y, left] : corners) parts.push_back(slice(slice(x, 1, y, 3, 2), 2, left, width_, 2));
    return concat(parts, 3);
  }

  Expr width_ = symbol(4, 100);
};

TEST_F(RejoinSlices, PixelsMoveIntoChannelsInOneKernel) {
  optimise_and_compare({merged({{0, 0}, {1, 0}, {0, 1}, {1, 1}}), merged({{1, 1}, {1, 0}, {0, 1}, {0, 0}})});
  EXPECT_EQ(kernels(), 2);
}

TEST_F(RejoinSlices, PartsInNoEvenOrderAreConcatenated) {
  optimise_and_compare({merged({{0, 0}, {1, 0}, {1, 1}, {0, 1}})});
  EXPECT_EQ(count(Prim::Concat), 1);
}

using FoldUpsampling = PassTest;

TEST_F(FoldUpsampling, OnlyAnImageThatWasDoubledBothWaysIsConvolvedSmall) {
  const Value x = input({2, 8, 21, symbol(3, 100) + 30});
  const auto enlarged = [&](int64_t down, int64_t across) {
    const Shape shape = {2, 8, x.size(2) * down, x.size(3) * across};
    const IndexMap at = axes_of(shape);
    return view(x, shape, {at[0], at[1], floor_div(at[2], down), floor_div(at[3], across)});
  };
  optimise_and_compare({relu(conv2d(enlarged(2, 2), 5, 3, 1, 1) + weight({5, 1, 1})),
                        conv2d(enlarged(2, 3), 5, 3, 1, 1), conv2d(enlarged(2, 2), 5, 3)},
                       kMatrixUnits);
  ASSERT_EQ(count(Prim::Conv), 3);
  EXPECT_EQ(all(Prim::Conv)[0].shape[3], 20);
  EXPECT_EQ(all(Prim::Conv)[1].shape[3], 5);
}

using NarrowRows = PassTest;

TEST_F(NarrowRows, OnlyTheTokenThatIsReadPassesThroughTheLastLayers) {
  const Expr length = symbol(5, 100) + 1;
  const Value x = linear(input({3, length, 8}), 16), mixed = x + linear(relu(linear(x, 32)), 16);
  const Value normalised = mixed - reduce(Op::Add, mixed, {2});
  optimise_and_compare({slice(normalised, 1, length - 1, 1)});
  for (const Node& product : all(Prim::MatMul)) EXPECT_EQ(product.shape[1], 3);
}

TEST_F(NarrowRows, RowsThatAnotherReaderNeedsStay) {
  const Value x = linear(input({3, 6, 8}), 16), y = linear(relu(x), 4);
  optimise_and_compare({slice(y, 1, 0, 2, 3), slice(x, 1, 1, 1)});
  ASSERT_EQ(count(Prim::MatMul), 2);
  EXPECT_EQ(all(Prim::MatMul)[0].shape[1], 18);
  EXPECT_EQ(all(Prim::MatMul)[1].shape[1], 6);
}

using JoinProducts = PassTest;

TEST_F(JoinProducts, AShortcutSharesItsBlocksLastProduct) {
  const Value x = input({2, 8, 9, symbol(4, 100) + 4});
  const Value main = conv2d(relu(conv2d(x, 4, 3, 2, 1)), 16, 1) + weight({16, 1, 1});
  optimise_and_compare({relu(main + (conv2d(x, 16, 1, 2) + weight({16, 1, 1})))});
  ASSERT_EQ(count(Prim::MatMul), 1);
  EXPECT_EQ(optimised_[all(Prim::MatMul)[0].inputs[1]].shape.back(), 12);
  EXPECT_EQ(count(Prim::Conv), 1);
}

TEST_F(JoinProducts, DeepProductsStayApart) {
  optimise_and_compare({linear(input({4, 32}), 16) + linear(input({4, 32}), 16)});
  EXPECT_EQ(count(Prim::MatMul), 2);
}

TEST_F(PassTest, ANanPixelReachesOnlyTheWindowsThatHoldIt) {
  dtype_ = DType::F16;
  const Tensor image = random(dtype_, {1, 3, 24, 24});
  image.set(12 * 24 + 12, std::nan(""));
  optimise_and_compare({conv2d(input({1, 3, 24, 24}, image), 8, 7, 2, 3)}, kMatrixUnits);
}

struct Stem {
  int64_t channels, kernel, stride, padding, dilation;
  Prim becomes;
  int64_t depth;
};

class AlignDepth : public PassTest, public testing::WithParamInterface<Stem> {};

TEST_P(AlignDepth, GivesADeepAlignedOperationAfterOneCopy) {
  const Stem stem = GetParam();
  dtype_ = DType::F16;
  const Value x = input({2, stem.channels, 17, symbol(4, 10000) + 16});
  const Value y = conv2d(x, 8, stem.kernel, stem.stride, stem.padding, stem.dilation);
  optimise_and_compare({permute(relu(y), {0, 2, 3, 1})}, kMatrixUnits);
  ASSERT_EQ(count(stem.becomes), 1);
  EXPECT_EQ(optimised_[all(stem.becomes)[0].inputs[1]].shape.back(), stem.depth);
  EXPECT_EQ(kernels(), 2);
}

INSTANTIATE_TEST_SUITE_P(Stems, AlignDepth,
                         testing::Values(Stem{3, 7, 2, 3, 1, Prim::Conv, 168}, Stem{3, 3, 2, 1, 1, Prim::Conv, 48},
                                         Stem{3, 3, 1, 1, 1, Prim::Conv, 48}, Stem{4, 5, 2, 0, 1, Prim::Conv, 120},
                                         Stem{1, 11, 4, 2, 1, Prim::Conv, 176}, Stem{3, 4, 4, 0, 1, Prim::MatMul, 48},
                                         Stem{3, 7, 7, 0, 1, Prim::MatMul, 152}, Stem{3, 2, 3, 1, 1, Prim::MatMul, 16},
                                         Stem{3, 3, 2, 2, 2, Prim::Conv, 8}, Stem{20, 3, 1, 1, 1, Prim::Conv, 24},
                                         Stem{5, 1, 1, 0, 1, Prim::MatMul, 8}));

}  // namespace
}  // namespace cupola
