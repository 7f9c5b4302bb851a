// The parts of a layer or RMS norm that gemm.cuh does beside its products. The four threads of a quad share a row.
#pragma once

#include "hopper.cuh"
#include "reduce.cuh"

INLINE float quad_sum(float part) {
  return across_lanes<4, 1>(part, [](float a, float b) { return a + b; });
}

// One thread's quarter of a run of columns. Sums are taken about its first value.
struct RunQuarter {
  static constexpr int kLength = kResultRun / 4;
  float origin, sum, squares;

  template <int Width>
  INLINE void add(const Vector<float, Width>& values, bool first) {
    if (first) origin = values[0], sum = squares = 0;
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      sum += values[i] - origin;
      squares += (values[i] - origin) * (values[i] - origin);
    }
  }

  // The mean and standard deviation of the whole run.
  INLINE float2 finish() const {
    const float shift = sum * (1.0f / kLength), mean = quad_sum(origin + shift) * 0.25f, apart = origin - mean + shift;
    float deviation = op_max(quad_sum(squares - sum * shift + kLength * apart * apart) * (1.0f / kResultRun), 0.0f);
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(deviation));
    return {mean, deviation};
  }
};

// One thread's share of the statistics of a row's runs, read two at a time where they pair up.
struct RowRuns {
  static constexpr int kRuns = kInputRuns, kAtOnce = kRuns % 2 == 0 ? 2 : 1;
  static constexpr int kLoads = (kRuns + 4 * kAtOnce - 1) / (4 * kAtOnce);
  float pairs[kLoads][2 * kAtOnce], first_mean;

  static INLINE int run(int load) { return (load * 4 + threadIdx.x % 4) * kAtOnce; }
  static INLINE bool exists(int load) { return (load + 1) * 4 * kAtOnce <= kRuns || run(load) < kRuns; }

  INLINE void read(const float2* runs) {
    first_mean = runs[0].x;
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const auto values = load_pack<2 * kAtOnce>(&runs[exists(load) ? run(load) : 0].x);
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) pairs[load][i] = values[i];
    }
  }
};

// One thread's share of a row's moments. Sums are taken about a value from the row, so that a large mean cannot swamp
// the variance.
struct RowMoments {
  float origin = 0, sum = 0, squares = 0;

  INLINE void add(float value) {
    const float distance = kCentred ? value - origin : value;
    if (kCentred) sum += distance;
    squares += distance * distance;
  }

  // From the row's swizzled 128 bytes in one stage.
  INLINE void gather(u32 start, int step) {
    const int lane = threadIdx.x % 32;
    if (kCentred && step == 0) origin = load_shared<Element>(start + lane / 4 * 16);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int piece = lane % 4 * 2 + half;
      if (kChannels % 64 != 0 && step * 64 + piece * 8 >= kChannels) continue;
      const auto values = load_shared<Pack<Element, 8>>(start + (piece ^ lane / 4) * 16);
#pragma unroll
      for (int i = 0; i < 8; ++i) add(values[i]);
    }
  }

  INLINE void add_runs(const RowRuns& runs) {
    if (kCentred) origin = runs.first_mean;
#pragma unroll
    for (int load = 0; load < RowRuns::kLoads; ++load) {
#pragma unroll
      for (int i = 0; i < 2 * RowRuns::kAtOnce; i += 2) {
        add(RowRuns::exists(load) ? runs.pairs[load][i] : origin);
        squares += RowRuns::exists(load) ? runs.pairs[load][i + 1] * runs.pairs[load][i + 1] : 0;
      }
    }
  }

  // The mean, and the factor that gives unit variance. The factor is negated for a row of equal values, whose product
  // must be 0: with a tiny epsilon the factor would magnify the rounding that is all such a product holds.
  INLINE float2 finish() const {
    constexpr float kWeight = 1.0f / (kReadsStatistics ? kInputRuns : kChannels);
    const float shift = kCentred ? quad_sum(sum) * kWeight : 0, variance = quad_sum(squares) * kWeight - shift * shift;
    const float factor = rsqrtf(op_max(variance, 0.0f) + epsilon());
    return {origin + shift, variance == 0 ? -factor : factor};
  }
};
