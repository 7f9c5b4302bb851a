#include <algorithm>

#include "backends/cuda/codegen.hpp"
#include "backends/cuda/tactics.hpp"
#include "backends/cuda/template_kernel.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

// With more rows the arithmetic, not the memory, is the limit, and tensor cores win.
constexpr int64_t kMostRows = 8;

// The settings of kernels/matrix_vector.cuh.
struct Tiling {
  int rows, columns, vector, unroll, team_warps;

  bool operator==(const Tiling&) const = default;
  int teams() const { return std::max(1, 4 / team_warps); }
};

Tactic matrix_vector_tactic(const Problem& problem, const Tiling& tiling) {
  const auto build = [gpu = problem.gpu, &group = problem.group, tiling] {
    const MatMulCore& core = *matmul_of(group.core);
    const auto* norm = std::get_if<NormMatMulCore>(&group.core);
    TemplateConfig config;
    config.type("T", group.slots[core.a.slot].dtype)
        .type("Weight", group.slots[core.b.slot].dtype)
        .constant("kFourBits", core.scales.has_value())
        .constant("kWeightRows", core.b.shape[1].constant())
        .constant("kDepth", core.a.shape[2].constant())
        .constant("kRows", tiling.rows)
        .constant("kColumns", tiling.columns)
        .constant("kVector", tiling.vector)
        .constant("kUnroll", tiling.unroll)
        .constant("kTeams", tiling.teams())
        .constant("kTeamWarps", tiling.team_warps)
        .constant("kNormalises", norm != nullptr)
        .real("epsilon", norm != nullptr ? static_cast<float>(norm->norm.epsilon) : 0.0F)
        .size("rows", core.a.shape[1])
        .operand("a", core.a)
        .operand("b", core.b);
    if (core.scales) config.operand("scales", *core.scales);
    const TemplateKernel::Geometry geometry{
        ceil_div(core.a.shape[1], tiling.rows) * ceil_div(core.b.shape[1], tiling.teams() * tiling.columns),
        32 * tiling.teams() * tiling.team_warps};
    const std::string source =
        config.source(group, "matrix_vector.cuh", epilogue_source(group, core.pair_distance > 0 ? 2 : 1));
    return std::make_shared<TemplateKernel>(gpu, group, source, "matrix_vector", geometry);
  };
  return {fmt::format("matrix-vector {}x{} warps{} unroll{}", tiling.rows, tiling.columns, tiling.team_warps,
                      tiling.unroll),
          build};
}

void add_tilings(const Problem& problem, std::vector<Tactic>& tactics) {
  const MatMulCore* core = matmul_of(problem.group.core);
  if (core->a.shape[0] != 1) return;
  const Slot& weights = problem.group.slots[core->b.slot];
  const Expr &columns = core->b.shape[1], &depth = core->a.shape[2];
  const auto is_fixed = [](const Expr& size) {
    return size.is_constant() && size.offset() > 0 && size.offset() < 1 << 30;
  };
  const int64_t rows = std::max<int64_t>(1, evaluate(core->a.shape[1], problem.hints));
  const bool has_type = is_half(weights.dtype) || weights.dtype == DType::F32 || is_narrow(problem.group);
  if (!weights.constant || !has_type || !is_fixed(columns) || !is_fixed(depth) || rows > kMostRows) {
    return;
  }

  int vector = static_cast<int>(16 / size_of(weights.dtype));
  const auto input_bytes = static_cast<int>(size_of(problem.group.slots[core->a.slot].dtype));
  const auto splits = [&] {
    return splits_into_vectors(core->a, std::min(vector, 16 / input_bytes)) && splits_into_vectors(core->b, vector);
  };
  if (core->scales && !splits()) return;
  while (!splits()) vector /= 2;
  if (core->scales) vector = kWeightGroup;
  const int64_t warp_slices = ceil_div(depth, 32 * vector).constant();

  std::vector<Tiling> tilings;
  const auto offer = [&](int team_columns, int64_t most_warps) {
    // No wider than still leaves a team for each multiprocessor.
    while (team_columns > 1 && columns.constant() < team_columns * problem.gpu.multiprocessors) team_columns /= 2;
    if (core->pair_distance > 0) team_columns = std::max(team_columns, 2);
    const auto warps = static_cast<int>(std::min(most_warps, warp_slices));
    // Two steps of weights and one of inputs are in registers at once.
    const int64_t slices = ceil_div(warp_slices, warps).constant(),
                  input_loads = rows * std::max(1, vector * input_bytes / 16);
    const int64_t most_unroll = std::max<int64_t>(28 / (2 * team_columns + input_loads), 1);
    const auto unroll = static_cast<int>(ceil_div(slices, ceil_div(slices, most_unroll)).constant());
    const Tiling tiling{static_cast<int>(rows), team_columns, vector, unroll, warps};
    if (std::ranges::count(tilings, tiling) > 0) return;
    tilings.push_back(tiling);
    tactics.push_back(matrix_vector_tactic(problem, tiling));
  };
  // More columns to a thread share the reading of the inputs.
  const int few = rows > 2 ? 2 : 1;
  offer(2 * few, 4);
  offer(few, 1);
  offer(4, 8);
  offer(2 * few, 1);
}

}  // namespace

void add_matrix_vector_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  if (std::holds_alternative<MatMulCore>(problem.group.core)) add_tilings(problem, tactics);
}

void add_rms_matrix_vector_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  const auto* core = std::get_if<NormMatMulCore>(&problem.group.core);
  if (core != nullptr && !core->norm.centred && !core->moments) add_tilings(problem, tactics);
}

}  // namespace cupola::cuda
