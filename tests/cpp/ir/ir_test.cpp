#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "ir/builder.hpp"
#include "ir/error.hpp"

namespace cupola {
namespace {

// An expression, and its value worked out with plain integers at each sample point.
struct Sampled {
  Expr expr;
  std::vector<int64_t> values;
};

struct Point {
  std::vector<int64_t> sizes, axes;
};

int64_t floored(int64_t a, int64_t b) {
  return static_cast<int64_t>(std::floor(static_cast<double>(a) / static_cast<double>(b)));
}

class RandomExpressions {
 public:
  explicit RandomExpressions(unsigned seed) : random_(seed) {
    for (int i = 0; i < 24; ++i) {
      Point& point = points.emplace_back(Point{{1 + pick(6), 2 + pick(4)}, {}});
      for (const Expr& extent : extents_) {
        const int64_t size = evaluate(extent, point.sizes);
        point.axes.push_back(i % 3 == 0 ? (size - 1) * pick(2) : pick(size));
      }
    }
  }

  Sampled make(int depth) {
    if (depth == 0) return leaf(pick(4) == 0 ? Expr(pick(13) - 6) : axes_of(extents_)[pick(4)]);
    const Sampled a = make(depth - 1), b = make(pick(depth)), size = leaf(sizes_[pick(std::ssize(sizes_))]);
    switch (pick(8)) {
      case 0: return join(a, b, a.expr - b.expr, std::minus());
      case 1: return join(a, size, a.expr * size.expr, std::multiplies());
      case 2: return join(a, size, floor_div(a.expr, size.expr), floored);
      case 3: return join(a, size, mod(a.expr, size.expr), [](int64_t x, int64_t y) { return x - y * floored(x, y); });
      case 4: return join(a, b, min(a.expr, b.expr), [](int64_t x, int64_t y) { return std::min(x, y); });
      case 5: return join(a, size, max(a.expr, size.expr), [](int64_t x, int64_t y) { return std::max(x, y); });
      default: {
        const Sampled scaled = join(a, size, a.expr * size.expr, std::multiplies());
        return join(scaled, b, scaled.expr + b.expr, std::plus());
      }
    }
  }

  std::vector<Expr> axes() const { return axes_of(extents_); }
  std::vector<Point> points;

 private:
  int64_t pick(int64_t count) { return static_cast<int64_t>(random_() % count); }

  Sampled leaf(const Expr& expr) const {
    Sampled sampled{expr, {}};
    for (const Point& point : points) sampled.values.push_back(evaluate(expr, point.sizes, point.axes));
    return sampled;
  }

  template <class Operation>
  static Sampled join(const Sampled& a, const Sampled& b, Expr expr, Operation operation) {
    Sampled sampled{std::move(expr), {}};
    for (size_t i = 0; i < a.values.size(); ++i) sampled.values.push_back(operation(a.values[i], b.values[i]));
    return sampled;
  }

  std::mt19937 random_;
  Expr s0_ = Expr::symbol(0, 1), s1_ = Expr::symbol(1, 2, 5);
  Shape extents_ = {4, 6, s0_, s1_ + 1};
  Shape sizes_ = {2, 3, 4, 6, 12, 24, s0_, s1_ + 1, s0_ * 4, s0_*(s1_ + 1), floor_div(s0_ + 1, 2)};
};

TEST(Expr, SimplifyingKeepsValuesAndBounds) {
  for (unsigned seed = 0; seed < 4000; ++seed) {
    RandomExpressions random(seed);
    const Sampled sampled = random.make(4), other = random.make(2);
    const Expr again = substitute_axes(sampled.expr, random.axes());
    const bool ordered = provably_less_equal(sampled.expr, other.expr);
    for (size_t i = 0; i < random.points.size(); ++i) {
      const auto& [sizes, axes] = random.points[i];
      ASSERT_EQ(evaluate(sampled.expr, sizes, axes), sampled.values[i]) << seed << ": " << to_string(sampled.expr);
      ASSERT_EQ(evaluate(again, sizes, axes), sampled.values[i]) << seed << ": " << to_string(again);
      ASSERT_GE(sampled.values[i], sampled.expr.range().min) << seed;
      ASSERT_LE(sampled.values[i], sampled.expr.range().max) << seed;
      ASSERT_TRUE(!ordered || sampled.values[i] <= other.values[i]) << seed;
    }
  }
}

TEST(Expr, FlatteningUndoesUnflattening) {
  const Expr batch = Expr::symbol(0), side = floor_div(Expr::symbol(1, 1) + 1, 2) + 1;
  for (const Shape& shape : {Shape{2, 3, 4, 5}, Shape{batch, side, side, 64}, Shape{batch, 1, 12, side}}) {
    const Expr flat = Expr::axis(0, element_count(shape));
    EXPECT_EQ(to_string(dot(unflatten(flat, shape), dense_strides(shape))), "i0");
    EXPECT_EQ(unflatten(dot(axes_of(shape), dense_strides(shape)), shape), axes_of(shape));
  }
}

TEST(Builder, InverseViewsCancel) {
  Graph graph;
  Builder builder(graph);
  const Expr batch = builder.symbol({"batch"}), length = builder.symbol({"length"});
  const Value x = builder.input("x", DType::F32, {batch, length, 768});
  const Value heads = permute(reshape(x, {batch, length, 12, 64}), {0, 2, 1, 3});
  const Value rows = reshape(permute(heads, {0, 2, 1, 3}), {1, batch * length, 768});
  EXPECT_EQ(reshape(rows, x.shape()).id, x.id);
}

TEST(Verifier, NamesTheFault) {
  Graph graph;
  Builder builder(graph);
  const Value x = builder.input("x", DType::F32, {1, 2, 3}), n = builder.input("n", DType::I64, {1, 2, 3});
  const auto fails_with = [](const char* text) { return testing::ThrowsMessage<Error>(testing::HasSubstr(text)); };
  EXPECT_THAT([&] { return x + n; }, fails_with("types differ"));
  EXPECT_THAT([&] { return apply(Op::Exp, {n}); }, fails_with("exp does not take this type"));
  EXPECT_THAT([&] { return matmul(x, permute(x, {0, 2, 1})); }, fails_with("[B, N, K]"));
  EXPECT_THAT([&] { return reshape(x, {7}); }, fails_with("cannot reshape [1, 2, 3] to [7]"));
  builder.output("y", x + x);
  EXPECT_THAT(to_string(graph), testing::HasSubstr("float32[1, 2, 3] = pointwise %0 %0 {add}"));
  graph.nodes.back().inputs[0] = graph.size() - 1;
  EXPECT_THAT([&] { verify(graph); }, fails_with("before its operand"));
}

TEST(DType, NarrowFloatsRoundToNearestEven) {
  for (const DType dtype : {DType::F16, DType::BF16, DType::F8E4M3}) {
    for (uint32_t bits = 0; bits < 1U << (8 * size_of(dtype)); ++bits) {
      const Scalar value = load_scalar(dtype, &bits);
      uint32_t again = 0;
      store_scalar(dtype, value, &again);
      ASSERT_TRUE(again == bits || std::isnan(as_double(value))) << name_of(dtype) << " " << bits;
    }
  }
  EXPECT_EQ(as_double(round_to(DType::F16, 2049.0)), 2048);
  EXPECT_EQ(as_double(round_to(DType::F16, 2051.0)), 2052);
  EXPECT_EQ(as_double(round_to(DType::F16, 65519.0)), 65504);
  EXPECT_TRUE(std::isinf(as_double(round_to(DType::F16, 65520.0))));
  EXPECT_EQ(as_double(round_to(DType::F16, 0x1.8p-25)), 0x1p-24);
  EXPECT_EQ(as_double(round_to(DType::F8E4M3, 460.0)), 448);
  EXPECT_EQ(as_int(round_to(DType::I8, int64_t{200})), -56);
}

}  // namespace
}  // namespace cupola
