// Every trip of a recurrent layer. A cluster takes eight rows, and each of its blocks some of the units, whose weights
// it keeps in registers. Warps divide the units and the depth; then each thread finishes one unit of one row, and the
// blocks send each other the new state.
//
// Included after Cell, an Epilogue of codegen.hpp whose sums are the gates' and then the states, and which returns the
// next states; first_states(); and advance(), which moves the operands on by a trip. The first state is multiplied.
#pragma once

#include "hopper.cuh"
#include "mma.cuh"

using T = Config::T;
constexpr int kWidth = Config::kWidth, kGates = Config::kGates, kStates = Config::kStates;
constexpr int kBlocks = Config::kBlocks, kTiles = Config::kTiles, kDepthWarps = Config::kDepthWarps;
constexpr int kRuns = Config::kRuns;  // of 64 bytes of depth, for each warp
constexpr int kRows = 8, kUnits = 16 * kTiles, kThreads = 32 * kTiles * kDepthWarps;
constexpr int kVector = 16 / sizeof(T), kRun = 4 * kVector;
// Rows lie an odd number of runs apart, so that two of them fall in different banks.
constexpr int kPitch = Config::kPitchInRuns * kRun;

struct Shared {
  alignas(16) T state[2][kRows][kPitch];
  float sums[2][kDepthWarps][kGates][kRows][kUnits + 4];
  u64 landed[2];
};
static_assert(sizeof(Shared) <= Config::kSharedBytes);

using Words = Vector<u32, 4>;

// A float as two TF32 values, whose three greatest products are as exact as a float's.
template <int N>
struct Halves {
  u32 high[N], low[N];
  INLINE explicit Halves(const u32* values) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      asm volatile("cvt.rna.tf32.f32 %0, %1;" : "=r"(high[i]) : "f"(__uint_as_float(values[i])));
      low[i] = __float_as_uint(__uint_as_float(values[i]) - __uint_as_float(high[i]));
    }
  }
};

INLINE void add_product(float* sums, const u32* weights, const u32* state) {
  if constexpr (sizeof(T) == 2) {
    multiply_add<T>(sums, weights, state);
  } else {
    const Halves<4> a(weights);
    // An infinity takes no part in the corrections, where it would give NaN.
    const auto finite = [&](int i) { return fabsf(__uint_as_float(state[i])) < 0x1p127f ? state[i] : 0; };
    const u32 tame[] = {finite(0), finite(1)};
    const Halves<2> b(tame);
    const u32 whole[] = {tame[0] != 0 ? b.high[0] : state[0], tame[1] != 0 ? b.high[1] : state[1]};
    // The unit truncates as it adds, so each product starts from zero.
    float part[4] = {};
    multiply_add<T>(part, a.low, b.high);
    multiply_add<T>(part, a.high, b.low);
    multiply_add<T>(part, a.high, whole);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  }
}

// Neighbouring lanes pool their units into 16 bytes, and share the sending of those to every block.
INLINE void send_state(float value, bool wanted, u32 to, u32 barrier) {
  const int lane = threadIdx.x % 32, first = lane / kVector * kVector;
  if constexpr (sizeof(T) == 2) value = __uint_as_float(pack_pair<T>(value, __shfl_down_sync(~0u, value, 1)));
  const auto word = [&](int i) { return __shfl_sync(~0u, value, first + i * kVector / 4); };
  const float4 words = {word(0), word(1), word(2), word(3)};
#pragma unroll
  for (int next = 0; next < kBlocks; next += kVector) {
    const int block = next + lane % kVector;
    if (wanted && block < kBlocks) send(in_block(to, block), words, in_block(barrier, block));
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) recurrent(const Operands given) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  let_next_start();
  Operands p = given;
  const int lane = threadIdx.x % 32, warp = warp_index(), rank = blockIdx.x % kBlocks;
  const int tile = warp % kTiles, depth_warp = warp / kTiles;

  Words weights[kRuns][2][kGates];
  const Words* packed = reinterpret_cast<const Words*>(Config::weights(p)) + rank * kThreads * kRuns * 2 * kGates;
#pragma unroll
  for (int i = 0; i < kRuns * 2 * kGates; ++i)
    weights[i / kGates / 2][i / kGates % 2][i % kGates] = packed[i * kThreads + threadIdx.x];

  const Offset first_row = Offset(blockIdx.x / kBlocks) * kRows, trips = Config::trips(p);
  const int rows = min(Config::rows(p) - first_row, Offset(kRows));
  const int own_row = threadIdx.x / kUnits, own_unit = threadIdx.x % kUnits, unit = rank * kUnits + own_unit;
  const bool warp_has_cells = warp * 32 / kUnits < rows, has_cell = own_row < rows && unit < kWidth;
  const Offset row = first_row + min(own_row, rows - 1), column = min(unit, kWidth - 1);
  // A barrier is told what to expect before anything can be sent to it.
  const int state_bytes = rows * kBlocks * kUnits * sizeof(T);
  expect_once(shared_address(shared.landed), state_bytes);
  expect_once(shared_address(shared.landed + 1), state_bytes);

  wait_for_previous();
  for (int i = threadIdx.x; i < 2 * kRows * kPitch; i += kThreads) {
    const int r = i / kPitch, k = i % kPitch;
    shared.state[r / kRows][r % kRows][k] = r < rows && k < kWidth ? *Config::state(p, 0, first_row + r, k) : T(0.0f);
  }
  float values[Cell::kWidth] = {};
  first_states(p, row * kWidth + column, values + kGates);
  Cell::Loaded loaded = Cell::load(p, row, column * Cell::kWidth);
  cluster_publish();

#pragma unroll 1
  for (Offset trip = 0; trip < trips; ++trip) {
    const int now = trip % 2, next = now ^ 1;
    const bool is_last = trip + 1 == trips;
    Operands coming = p;
    if (!is_last) advance(coming);
    const Cell::Loaded ahead = Cell::load(coming, row, column * Cell::kWidth);
    const u32 landed = shared_address(shared.landed + now), next_landed = shared_address(shared.landed + next);
    if (trip > 0) {
      barrier_wait(landed, (trip - 1) / 2 % 2);
      if (threadIdx.x == 0) barrier_expect(landed, state_bytes);
    }

    float sums[kGates][4] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int depth = (depth_warp * kRuns + run) * kRun + lane % 4 * kVector;
      const Words state = *reinterpret_cast<const Words*>(&shared.state[now][lane / 4][depth]);
#pragma unroll
      for (int i = 0; i < 2 * kGates; ++i)
        add_product(sums[i % kGates], weights[run][i / kGates][i % kGates].at, state.at + i / kGates * 2);
    }
#pragma unroll
    for (int i = 0; i < 4 * kGates; ++i) {
      shared.sums[now][depth_warp][i / 4][lane % 4 * 2 + i % 2][tile * 16 + lane / 4 + i % 4 / 2 * 8] =
          sums[i / 4][i % 4];
    }
    __syncthreads();

    if (warp_has_cells) {
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        values[gate] = shared.sums[now][0][gate][own_row][own_unit];
#pragma unroll
        for (int part = 1; part < kDepthWarps; ++part) values[gate] += shared.sums[now][part][gate][own_row][own_unit];
      }
      const auto states = Cell::finish(p, row, column * Cell::kWidth, loaded, values, has_cell);
#pragma unroll
      for (int i = 0; i < kStates; ++i) values[kGates + i] = states[i];
      const u32 to = shared_address(&shared.state[next][own_row][unit / kVector * kVector]);
      send_state(has_cell ? states[0] : 0.0f, own_row < rows && !is_last, to, next_landed);
    }
    p = coming;
    loaded = ahead;
  }
}
