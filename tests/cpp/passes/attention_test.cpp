#include <limits>

#include "fixture.hpp"

namespace cupola {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

class AttentionPasses : public PassTest {
 protected:
  Value softmax(Value logits) const {
    const Value x = cast(logits, DType::F32);
    const Value most = reduce(Op::Max, x, {3}), exp = apply(Op::Exp, {x - most});
    const Value weights = exp / reduce(Op::Add, exp, {3});
    const Value hidden = apply(Op::Equal, {most, fill_like(most, -kInfinity)});
    return cast(safe_ ? select(hidden, fill_like(weights, 0.0), weights) : weights, logits.dtype());
  }

  // Over [2, 4, length, ...], as torch.matmul(a, b.mT).
  static Value batched(Value a, Value b) {
    const auto flat = [](Value x) { return reshape(x, {8, x.size(2), x.size(3)}); };
    return reshape(matmul(flat(a), flat(b)), {2, 4, a.size(2), b.size(2)});
  }

  Value heads() { return input({2, length_, 4, 8}); }

  Value by_hand(const std::function<Value(Value scores)>& mask) {
    const Value scores = batched(permute(heads(), {0, 2, 1, 3}), permute(heads(), {0, 2, 1, 3}));
    weights_ = softmax(mask(scores / fill_like(scores, 3.0)));
    return permute(batched(weights_, permute(heads(), {0, 2, 3, 1})), {0, 2, 1, 3});
  }

  // Key j is seen from query i where j <= i + lead.
  Value triangle(int64_t lead) {
    const Shape shape{length_, length_};
    return apply(Op::LessEqual,
                 {builder_.index(shape, Expr::axis(1, length_)), builder_.index(shape, Expr::axis(0, length_) + lead)});
  }

  // The first batch sees some keys, and the second none.
  Value padding(DType dtype, double seen, double hidden) {
    return input({2, 1, 1, 6}, tensor_of(dtype, {2, 1, 1, 6}, [&](int64_t i) { return i < 4 ? seen : hidden; }));
  }

  bool starts_with_attention() const {
    return std::holds_alternative<AttentionCore>(fuse(optimised_).steps[0].group.core);
  }

  void expect_attention(bool causal, bool masked) {
    ASSERT_EQ(count(Prim::Attention), 1);
    EXPECT_EQ(count(Prim::MatMul), 0);
    EXPECT_EQ(all(Prim::Attention)[0].as<AttentionAttr>().causal, causal);
    EXPECT_EQ(all(Prim::Attention)[0].inputs.size(), masked ? 4 : 3);
    // Nothing is computed or copied on the way in.
    EXPECT_TRUE(masked || starts_with_attention());
  }

  Expr length_ = 6;
  bool safe_ = false;
  Value weights_;
};

TEST_F(AttentionPasses, RecognisesItWrittenByHand) {
  dtype_ = DType::F16;
  optimise_and_compare({by_hand([](Value scores) { return scores; })});
  expect_attention(false, false);
}

TEST_F(AttentionPasses, ScoresMayBeWiderThanTheirOperands) {
  dtype_ = DType::F16;
  const auto widened = [&] { return cast(permute(heads(), {0, 2, 1, 3}), DType::F32); };
  // In F32 the lowest F16 swallows no score, so a row that is all hidden still has its own weights.
  const Value scores = batched(widened(), widened()) + cast(padding(dtype_, 0, -65504), DType::F32);
  optimise_and_compare({batched(cast(softmax(scores), dtype_), permute(heads(), {0, 2, 3, 1}))});
  expect_attention(false, true);
}

TEST_F(AttentionPasses, OnlyCosinesTakeATemperatureForEachHead) {
  const auto unit = [&] {
    const Value x = permute(heads(), {0, 2, 1, 3}), norm = apply(Op::Sqrt, {reduce(Op::Add, x * x, {3})});
    return x / apply(Op::Max, {norm, fill_like(norm, 1e-12)});
  };
  const auto attend = [&](Value logits) { return batched(softmax(logits), permute(heads(), {0, 2, 3, 1})); };
  const auto for_each_head = [&] { return weight({4, 1, 1}, 1, 10); };
  optimise_and_compare({attend(batched(unit(), unit()) * for_each_head() + weight({4, 6, 6})),
                        attend((batched(unit(), unit()) + weight({4, 6, 6})) * for_each_head()),
                        attend(batched(unit(), unit()) * weight({6})),
                        by_hand([&](Value scores) { return scores * for_each_head(); })});
  EXPECT_EQ(count(Prim::Attention), 1);
}

TEST_F(AttentionPasses, AttendsOnlyFromTheQueriesThatAreRead) {
  length_ = symbol(5, 100) + 4;
  const auto through_a_layer = [&](Value mask, bool causal) {
    return linear(reshape(attention(heads(), heads(), heads(), mask, {.causal = causal}), {2, length_, 32}), 8);
  };
  const Value bias = input({2, 4, length_, length_});
  optimise_and_compare({slice(through_a_layer(bias, false), 1, 0, 1),
                        slice(through_a_layer({}, true), 1, length_ - 1, 1),
                        slice(through_a_layer({}, true), 1, 0, 2)});
  ASSERT_EQ(count(Prim::Attention), 3);
  EXPECT_EQ(all(Prim::Attention)[0].shape[1], 1);
  EXPECT_EQ(all(Prim::Attention)[1].shape[1], 1);
}

TEST_F(AttentionPasses, ACausalMaskKeepsTheQueriesBeforeThoseThatAreRead) {
  const auto some = [&](bool causal) {
    return slice(attention(heads(), heads(), heads(), {}, {.causal = causal}), 1, 2, 2);
  };
  optimise_and_compare({some(true), some(false)});
  EXPECT_EQ(all(Prim::Attention)[0].shape[1], 6);
  EXPECT_EQ(all(Prim::Attention)[1].shape[1], 2);
}

TEST_F(AttentionPasses, RaggedHeadsArePaddedForMatrixUnits) {
  dtype_ = DType::F16;
  const Expr length = symbol(9, 10000);
  const auto of_size = [&](int64_t size) { return input({2, length, 3, size}); };
  optimise_and_compare({attention(of_size(12), of_size(12), of_size(5), {}, {.causal = true})}, kMatrixUnits);
  const Node padded = all(Prim::Attention).at(0);
  EXPECT_EQ(optimised_[padded.inputs[1]].shape[3], 16);
  EXPECT_EQ(padded.shape[3], 8);
}

TEST_F(AttentionPasses, LeavesItWhereTheWeightsAreWanted) {
  const Value result = by_hand([](Value scores) { return scores; });
  optimise_and_compare({result, weights_});
  EXPECT_EQ(count(Prim::Attention), 0);
}

TEST_F(AttentionPasses, LeavesAMaskThatOnlyLowersScores) {
  optimise_and_compare({by_hand([&](Value scores) { return select(triangle(0), scores, fill_like(scores, -2.0)); })});
  EXPECT_EQ(count(Prim::Attention), 0);
}

TEST_F(AttentionPasses, ATriangleOfPositionsIsCausal) {
  length_ = symbol(6, 4096);
  optimise_and_compare({by_hand(
      [&](Value scores) { return select(apply(Op::Not, {triangle(0)}), fill_like(scores, -kInfinity), scores); })});
  expect_attention(true, false);
}

TEST_F(AttentionPasses, ASliceOfATriangularTableIsCausal) {
  length_ = symbol(6, 10);
  const Tensor table = tensor_of(DType::F32, {10, 10}, [](int64_t i) { return i % 10 <= i / 10 ? 0 : -1e9; });
  const Value mask = slice(slice(builder_.constant(table, "bias"), 0, 0, length_), 1, 0, length_);
  optimise_and_compare({by_hand([&](Value scores) { return scores + mask; })});
  expect_attention(true, false);
}

TEST_F(AttentionPasses, AShiftedTriangleIsNotCausal) {
  optimise_and_compare({attention(heads(), heads(), heads(), triangle(1), {})});
  expect_attention(false, true);
}

TEST_F(AttentionPasses, AMaskThatHidesNothingIsDropped) {
  length_ = symbol(6, 100);
  const Value open = triangle(100);
  const Value mask = select(open, builder_.fill(dtype_, {}, 0.0), builder_.fill(dtype_, {}, -kInfinity));
  optimise_and_compare({attention(heads(), heads(), heads(), mask, {})});
  expect_attention(false, false);
}

TEST_F(AttentionPasses, ACausalMaskWithPaddingLeavesThePadding) {
  optimise_and_compare(
      {attention(heads(), heads(), heads(), apply(Op::And, {triangle(0), padding(DType::Bool, 1, 0)}), {})});
  expect_attention(true, true);
  EXPECT_TRUE(starts_with_attention());
}

TEST_F(AttentionPasses, RowsThatAreAllHiddenKeepTheirResults) {
  std::vector<Value> results;
  for (const double hidden : {-kInfinity, -1e9, double{std::numeric_limits<float>::lowest()}}) {
    results.push_back(
        by_hand([&](Value scores) { return select(padding(DType::Bool, 1, 0), scores, fill_like(scores, hidden)); }));
    if (hidden != -1e9) results.push_back(by_hand([&](Value scores) { return padding(dtype_, 0, hidden) + scores; }));
  }
  optimise_and_compare(results);
  EXPECT_EQ(count(Prim::Attention), results.size());
}

TEST_F(AttentionPasses, AScoreThatOthersCanFallBelowHidesNothing) {
  const Value seen = triangle(0), low = builder_.fill(dtype_, {}, -1e4), zero = builder_.fill(dtype_, {}, 0.0);
  optimise_and_compare({by_hand([&](Value scores) { return select(seen, scores, low); }),
                        by_hand([&](Value scores) { return scores + select(seen, zero, low); })});
  ASSERT_EQ(count(Prim::Attention), 1);
  EXPECT_FALSE(all(Prim::Attention)[0].as<AttentionAttr>().causal);
}

TEST_F(AttentionPasses, ABiasAndAMaskAreOneMask) {
  optimise_and_compare({by_hand([&](Value scores) {
    return padding(dtype_, 0, -kInfinity) + (scores + weight({4, 6, 6}));
  })});
  expect_attention(false, true);
}

TEST_F(AttentionPasses, ASafeSoftmaxGivesZerosForHiddenRows) {
  safe_ = true;
  optimise_and_compare({by_hand([&](Value scores) { return scores + padding(dtype_, 0, -kInfinity); })});
  expect_attention(false, true);
  EXPECT_TRUE(starts_with_attention());
}

TEST_F(AttentionPasses, RepeatedHeadsAreGroupedAndAScaledQueryIsReadInPlace) {
  const auto repeated = [&] { return reshape(broadcast_to(input({2, 6, 2, 1, 8}), {2, 6, 2, 2, 8}), {2, 6, 4, 8}); };
  const Value q = heads();
  optimise_and_compare({attention(q * fill_like(q, 0.5), repeated(), repeated(), {}, {})});
  expect_attention(false, false);
  EXPECT_EQ(optimised_[all(Prim::Attention)[0].inputs[1]].shape[2], 2);
}

TEST_F(AttentionPasses, TiledHeadsAreNotGrouped) {
  const auto tiled = [&] { return reshape(broadcast_to(input({2, 6, 1, 2, 8}), {2, 6, 2, 2, 8}), {2, 6, 4, 8}); };
  optimise_and_compare({attention(heads(), tiled(), tiled(), {}, {})});
  EXPECT_EQ(optimised_[all(Prim::Attention)[0].inputs[1]].shape[2], 4);
}

}  // namespace
}  // namespace cupola
