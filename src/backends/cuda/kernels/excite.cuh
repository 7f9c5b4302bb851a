// A whole squeeze-and-excite. A cluster takes one image, and each of its blocks a slice of the channels: it sums them,
// gives every block its share of the first product, and then finds and applies the slice's gates.
//
// Included after the programs Pooled, Hidden, Gate and Scaled, each an Epilogue of codegen.hpp.
#pragma once

#include "hopper.cuh"
#include "reduce.cuh"

using T = Config::T;
constexpr int kChannels = Config::kChannels, kHidden = Config::kHidden, kSlice = Config::kSlice;
constexpr int kBlocks = Config::kBlocks, kThreads = Config::kThreads;
constexpr int kVector = Scaled::kWidth, kVectors = kSlice / kVector, kPixelsAtOnce = kThreads / kVectors;
constexpr int kHiddenVector = kHidden % 8 == 0 ? 8 : kHidden % 2 == 0 ? 2 : 1;
constexpr int kLoadsInFlight = Config::kLoadsInFlight;

struct Shared {
  Pack<T, kVector> first[kHidden][kVectors];
  alignas(16) Pack<T, kHiddenVector> second[kSlice][kHidden / kHiddenVector];
  alignas(16) float columns[kPixelsAtOnce][kSlice];
  alignas(16) float of_channels[kSlice];  // the means, and later the gates
  alignas(16) float hidden[kHidden];
  float shares[kBlocks][kHidden];
};
static_assert(sizeof(Shared) <= Config::kSharedBytes);

// Count sums at once, each by a team of neighbouring lanes.
template <int Count>
struct Teams {
  static constexpr int kEach = kThreads / Count;
  static constexpr int kLanes = kEach >= 32   ? 32
                                : kEach >= 16 ? 16
                                : kEach >= 8  ? 8
                                : kEach >= 4  ? 4
                                : kEach >= 2  ? 2
                                              : 1;
  const int index = min(threadIdx.x / kLanes, Count - 1), lane = threadIdx.x % kLanes;
  const bool exists = threadIdx.x / kLanes < Count;

  template <int Terms, class Term>
  INLINE float sum(Term term) const {
    float total = 0;
#pragma unroll 8
    for (int k = lane; k < Terms; k += kLanes) total += term(k);
    return across_lanes<kLanes, 1>(total, [](float a, float b) { return a + b; });
  }
};

template <int N, class Weights>
INLINE float dot(const Weights weights, const float* inputs) {
  const auto values = load_pack<N>(inputs);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum = fmaf(weights[i], values[i], sum);
  return sum;
}

// The last block's slice may end early. Its other channels repeat the last ones, and count for nothing.
INLINE void load_weights(const Operands& p, Shared& shared, int first_channel) {
#pragma unroll 4
  for (int i = threadIdx.x; i < kHidden * kVectors; i += kThreads) {
    const int channel = min(first_channel + i % kVectors * kVector, kChannels - kVector);
    shared.first[i / kVectors][i % kVectors] = load_pack<kVector>(Config::first(p, 0, i / kVectors, channel));
  }
  constexpr int kInRow = kHidden / kHiddenVector;
#pragma unroll 4
  for (int i = threadIdx.x; i < kSlice * kInRow; i += kThreads) {
    const int channel = min(first_channel + i / kInRow, kChannels - 1);
    shared.second[i / kInRow][i % kInRow] =
        load_pack<kHiddenVector>(Config::second(p, 0, channel, i % kInRow * kHiddenVector));
  }
}

// A thread's vector of channels, at every kPixelsAtOnce-th pixel.
struct Strip {
  const Operands& p;
  Offset image;
  int first_channel;
  const int first_pixel = threadIdx.x / kVectors, inside = threadIdx.x % kVectors * kVector;
  const int channel = first_channel + inside;

  template <class Load, class Use>
  INLINE void for_each_pixel(Load load, Use use) const {
    if (first_pixel >= kPixelsAtOnce || channel >= kChannels) return;
    const Offset pixels = Config::pixels(p);
    for (Offset start = first_pixel; start < pixels; start += kLoadsInFlight * kPixelsAtOnce) {
      const auto row = [&](int i) { return image * pixels + min(start + i * kPixelsAtOnce, pixels - 1); };
      decltype(load(start)) loaded[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) loaded[i] = load(row(i));
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) use(row(i), loaded[i], start + i * kPixelsAtOnce < pixels);
    }
  }

  INLINE void add_up(Shared& shared) const {
    float sums[kVector] = {};
    for_each_pixel([&](Offset row) { return load_pack<kVector>(Config::x(p, row, channel)); },
                   [&](Offset, const Pack<Config::Input, kVector>& values, bool exists) {
#pragma unroll
                     for (int i = 0; i < kVector; ++i) sums[i] += exists ? float(values[i]) : 0.0f;
                   });
    if (first_pixel < kPixelsAtOnce) store_pack(&shared.columns[first_pixel][inside], sums);
  }

  INLINE void scale(const Shared& shared) const {
    const auto gates = load_pack<kVector>(&shared.of_channels[inside]);
    for_each_pixel([&](Offset row) { return Scaled::load(p, row, channel); },
                   [&](Offset row, const Scaled::Loaded& loaded, bool exists) {
                     Scaled::finish(p, row, channel, loaded, gates.at, exists);
                   });
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) excite(const Operands p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  let_next_start();
  const int rank = blockIdx.x % kBlocks, first_channel = rank * kSlice;
  const Offset image = blockIdx.x / kBlocks;
  load_weights(p, shared, first_channel);
  cluster_sync();
  wait_for_previous();

  const Teams<kSlice> by_channel;
  const Teams<kHidden> by_unit;
  const int channel = min(first_channel + by_channel.index, kChannels - 1);
  const bool leads_channel = by_channel.exists && by_channel.lane == 0;
  const bool owns_channel = leads_channel && first_channel + by_channel.index < kChannels;
  const Pooled::Loaded for_mean = Pooled::load(p, image, channel);
  const Hidden::Loaded for_unit = Hidden::load(p, image, by_unit.index);
  const Gate::Loaded for_gate = Gate::load(p, image, channel);
  const Strip strip{p, image, first_channel};
  strip.add_up(shared);
  __syncthreads();

  const float total[] = {by_channel.sum<kPixelsAtOnce>([&](int k) { return shared.columns[k][by_channel.index]; })};
  const float mean = Pooled::finish(p, image, channel, for_mean, total, owns_channel)[0];
  if (leads_channel) shared.of_channels[by_channel.index] = mean;
  __syncthreads();

  const float share = by_unit.sum<kVectors>([&](int k) {
    const bool exists = first_channel + k * kVector < kChannels;
    return exists ? dot<kVector>(shared.first[by_unit.index][k], &shared.of_channels[k * kVector]) : 0.0f;
  });
  for (int block = by_unit.lane; by_unit.exists && block < kBlocks; block += by_unit.kLanes)
    store_remote(in_block(shared_address(&shared.shares[rank][by_unit.index]), block), share);
  cluster_publish();

  const float product[] = {by_unit.sum<kBlocks>([&](int k) { return shared.shares[k][by_unit.index]; })};
  const bool leads_unit = by_unit.exists && by_unit.lane == 0;
  const float unit = Hidden::finish(p, image, by_unit.index, for_unit, product, leads_unit && rank == 0)[0];
  if (leads_unit) shared.hidden[by_unit.index] = unit;
  __syncthreads();

  const float second[] = {by_channel.sum<kHidden / kHiddenVector>([&](int k) {
    return dot<kHiddenVector>(shared.second[by_channel.index][k], &shared.hidden[k * kHiddenVector]);
  })};
  const float gate = Gate::finish(p, image, channel, for_gate, second, owns_channel)[0];
  if (leads_channel) shared.of_channels[by_channel.index] = gate;
  __syncthreads();
  strip.scale(shared);
}
