// The AVX2 integer kernel, which the other tests do not reach on a processor that has VNNI.
#include <gtest/gtest.h>

#include <array>
#include <random>
#include <vector>

#include "backends/cpu/dot_kernels.hpp"

namespace cupola::cpu {
namespace {

using BytePair = std::array<uint8_t, 2>;

// Each row has two taps of `depth` words. The inputs are small but for one pair, and the weights are extreme.
void check_tile(int64_t rows, int64_t columns, int64_t depth, BytePair pair, bool flips, std::mt19937& random) {
  constexpr int64_t kTaps = 2;
  const int64_t width = round_up(columns, kAvx2Kernels.lanes);
  std::vector<float> inputs(rows * kTaps * depth), panel(kTaps * depth * width), result(rows * width), starts(width);
  auto* x = reinterpret_cast<uint8_t*>(inputs.data());
  auto* weights = reinterpret_cast<int8_t*>(panel.data());
  std::generate_n(x, 4 * inputs.size(), [&] { return static_cast<uint8_t>(random() % 129); });
  std::ranges::copy(pair, x + random() % (2 * inputs.size()) * 2);
  std::generate_n(weights, 4 * panel.size(), [&] { return static_cast<int8_t>(random() % 2 == 0 ? -128 : 127); });
  std::vector<const float*> runs(rows * kTaps);
  for (int64_t i = 0; i < rows * kTaps; ++i) runs[i] = &inputs[i * depth];

  ProductTile tile{runs.data(), kTaps, 0, kTaps, depth, panel.data(), rows, columns, result.data(), width};
  tile.extra = starts.data();
  (flips ? kAvx2Kernels.multiply_flipped : kAvx2Kernels.multiply)(tile);
  const int64_t bytes = 4 * kTaps * depth;
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      int32_t sum = 0;
      for (int64_t k = 0; k < bytes; ++k)
        sum += (x[r * bytes + k] ^ (flips ? 128 : 0)) * weights[(k / 4 * width + c) * 4 + k % 4];
      ASSERT_EQ(result[r * width + c], static_cast<float>(sum)) << "row " << r << ", column " << c;
    }
  }
}

TEST(Avx2Products, NoPairOfBytesSaturates) {
  if (kAvx2Kernels.lanes == 0 || microkernels().lanes < kAvx2Kernels.lanes) GTEST_SKIP() << "needs AVX2";
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  for (const BytePair pair : {BytePair{128, 128}, {129, 128}, {255, 1}, {2, 255}, {255, 255}}) {
    for (int64_t rows = 1; rows <= kTileRows; ++rows) {
      for (const int64_t depth : {1, 7, 8, 9, 24, 29}) {
        SCOPED_TRACE(testing::PrintToString(std::tuple(pair, rows, depth)));
        for (const int64_t columns : {5, 16}) {
          for (const bool flips : {false, true}) check_tile(rows, columns, depth, pair, flips, random);
        }
      }
    }
  }
}

}  // namespace
}  // namespace cupola::cpu
