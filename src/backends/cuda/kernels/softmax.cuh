// What the attention kernels share: which scores count, and a softmax that takes its row in pieces.
// Config gives scale(), queries(), keys(), kCausal, kMasked and, where masked, Mask and mask().
#pragma once

#include "math.cuh"

constexpr float kLog2E = 1.4426950408889634f;

// How many keys, from the first, a query may see.
INLINE Offset visible_keys(const Operands& p, Offset query) {
  return Config::kCausal ? min(Config::keys(p), query + 1) : Config::keys(p);
}

// Positions past the end read the last element; their scores are dropped later.
template <class C = Config>
INLINE typename C::Mask load_mask(const Operands& p, Offset batch, Offset head, Offset query, Offset key) {
  if constexpr (C::kMasked) {
    return *C::mask(p, batch, head, min(query, C::queries(p) - 1), min(key, C::keys(p) - 1));
  } else {
    return true;
  }
}

// Where nothing is added to the scores, a positive scale keeps their order, and so can wait for the exponential.
constexpr bool kScaleLate = Config::kScaleIsPositive && kSame<Config::Mask, bool>;

template <class Mask>
INLINE float masked_score(float product, Mask mask) {
  if constexpr (!kSame<Mask, bool>) {
    return fmaf(product, Config::scale(), float(mask));
  } else {
    return !mask ? -infinity() : kScaleLate ? product : product * Config::scale();
  }
}

// The weight of a score in a row whose greatest is `peak`. Subtracting comes first: a mask of the lowest float would
// overflow if it were scaled, and a row of those must come out uniform, not empty.
INLINE float softmax_weight(float score, float peak) {
  const float base = peak == -infinity() ? 0.0f : peak;
  return quick_exp2((score - base) * (kScaleLate ? Config::scale() * kLog2E : kLog2E));
}

// A row with no key to attend to gives zeros.
INLINE float softmax_normalizer(float sum) { return sum == 0.0f ? 0.0f : quick_reciprocal(sum); }

// An 8-bit result is the attention times a factor, saturated.
template <class T, bool Saturates = sizeof(T) == 1>
struct ResultOf {
  using Stored = T;
  static INLINE float factor(const Operands&) { return 1.0f; }
};
template <class T>
struct ResultOf<T, true> {
  using Stored = Saturating<T>;
  template <class C = Config>
  static INLINE float factor(const Operands& p) {
    return *C::factor(p, 0);
  }
};
using Result = ResultOf<Config::Result>;

INLINE Result::Stored* result_at(const Operands& p, Offset batch, Offset query, Offset head, Offset column) {
  return reinterpret_cast<Result::Stored*>(Config::result(p, batch, query, head, column));
}

// One row, spread over `Lanes` neighbouring lanes. They agree on the peak, and each holds a part of the sum.
template <int Lanes>
struct RunningSoftmax {
  float peak = -infinity(), sum = 0.0f;

  // Takes in this lane's greatest new score. Returns the factor by which earlier weights shrink.
  INLINE float raise_peak(float greatest) {
#pragma unroll
    for (int step = 1; step < Lanes; step *= 2) greatest = fmaxf(greatest, __shfl_xor_sync(~0u, greatest, step));
    greatest = fmaxf(greatest, peak);
    const float shrink = softmax_weight(peak, greatest);
    peak = greatest;
    sum *= shrink;
    return shrink;
  }
  INLINE float weigh(float score) {
    const float weight = softmax_weight(score, peak);
    sum += weight;
    return weight;
  }
  INLINE float total() const {
    float all = sum;
#pragma unroll
    for (int step = 1; step < Lanes; step *= 2) all += __shfl_xor_sync(~0u, all, step);
    return all;
  }
};

// A warp's 16 queries by `Keys` keys, laid out as mma and wgmma leave their results: element i of a lane is in row
// lane / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
template <int Keys>
struct ScoreTile {
  static constexpr int kCount = Keys / 2;
  Offset first_query, first_key;
  Config::Mask masks[kCount];

  INLINE Offset query(int i) const { return first_query + int(threadIdx.x % 32 / 4) + i / 2 % 2 * 8; }
  INLINE Offset key(int i) const { return first_key + int(threadIdx.x % 4 * 2) + i / 4 * 8 + i % 2; }

  INLINE void load_masks(const Operands& p, Offset batch, Offset head) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) masks[i] = load_mask(p, batch, head, query(i), key(i));
  }

  // Turns products into weights, in pairs that are the A operand of the next product, and rescales `sums` to match.
  template <int SumCount>
  INLINE void weigh(const Operands& p, float (&scores)[kCount], RunningSoftmax<4> (&rows)[2], float (&sums)[SumCount],
                    u32 (&weights)[kCount / 2]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = masked_score(scores[i], masks[i]);
    if (first_key + Keys > visible_keys(p, first_query)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (key(i) - key(0) >= visible_keys(p, query(i)) - key(0)) scores[i] = -infinity();
      }
    }
    float greatest[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < kCount; ++i) greatest[i / 2 % 2] = fmaxf(greatest[i / 2 % 2], scores[i]);
    const float shrink[2] = {rows[0].raise_peak(greatest[0]), rows[1].raise_peak(greatest[1])};
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float low = rows[i / 2 % 2].weigh(scores[i]), high = rows[i / 2 % 2].weigh(scores[i + 1]);
      weights[i / 2] = pack_pair<Config::T>(low, high);
    }
    if constexpr (!Config::kSingleStep) {
#pragma unroll
      for (int i = 0; i < SumCount; ++i) sums[i] *= shrink[i / 2 % 2];
    }
  }
};

// Blocks of one head are neighbours, so that they share its keys in L2. Later queries come first, since under a causal
// mask they have the most to do.
struct QueryBlock {
  Offset batch, head, key_head, first_query;

  INLINE QueryBlock(const Operands& p, u32 block, int rows) {
    const u32 tiles = (Config::queries(p) + rows - 1) / rows, heads = Config::heads(p);
    first_query = Offset(tiles - 1 - block % tiles) * rows;
    head = block / tiles % heads;
    batch = block / tiles / heads;
    key_head = u32(head) / (heads / u32(Config::key_heads(p)));
  }
};

// How many keys, from the first, a block of `rows` queries needs. Where Config::kMaskRun is not 0, that leaves out
// those at the end which the mask hides from them all; it reads the mask in runs of that length. Every thread must call
// it.
template <int Threads, class C = Config>
INLINE Offset needed_keys(const Operands& p, const QueryBlock& block, int rows) {
  const Offset visible = visible_keys(p, block.first_query + rows - 1);
  if constexpr (C::kMaskRun == 0) {
    return visible;
  } else {
    __shared__ alignas(16) i64 ends[Threads / 32];
    const Offset runs = C::keys(p) / C::kMaskRun, count = runs * min(Offset(rows), C::queries(p) - block.first_query);
    i64 end = 0;
#pragma unroll 4
    for (Offset item = threadIdx.x; item < count; item += Threads) {
      const Offset first = item % runs * C::kMaskRun;
      const auto attends =
          load_pack<C::kMaskRun>(C::mask(p, block.batch, block.head, block.first_query + item / runs, first));
      int length = 0;
#pragma unroll
      for (int i = 0; i < C::kMaskRun; ++i) length = attends[i] ? i + 1 : length;
      if (length > 0) end = max(end, i64(first + length));
    }
#pragma unroll
    for (int step = 16; step > 0; step /= 2) end = max(end, __shfl_xor_sync(~0u, end, step));
    if (threadIdx.x % 32 == 0) ends[threadIdx.x / 32] = end;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < Threads / 32; ++warp) end = max(end, ends[warp]);
    return min(visible, Offset(end));
  }
}
