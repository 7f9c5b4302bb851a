#include "backends/cuda/gemm_config.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <map>

#include "backends/cuda/hopper.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

constexpr int kMostStages = 24;
constexpr int kWorkingRegisters = 40;  // of a consumer, beside its accumulators and early loads

int64_t up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

// The driver keeps a kibibyte for each block.
int shared_limit(const Gpu& gpu, int blocks) { return (gpu.max_shared_bytes + 1024) / blocks - 1024; }

// Each of the four schedulers has 16,384 registers for its warps.
int register_limit(int warps) { return std::min(255, static_cast<int>(16384 / 32 / up(warps, 4) / 8 * 8)); }

// In clock cycles. The rates were fitted to timings on an H100.
double estimate(const Gpu& gpu, const GemmSize& size, const GemmConfig& config) {
  const double rows = config.rows, columns = config.columns;
  const auto tiles = static_cast<double>(up(size.rows, config.rows * config.row_blocks) *
                                         up(size.columns, config.columns * config.column_blocks) * config.cluster());
  const double usable = config.cluster() > 2 ? gpu.multiprocessors / 16 * 16 : gpu.multiprocessors;
  const double waves = std::ceil(tiles / usable), steps = static_cast<double>(up(size.steps, config.split));
  const double tensor = rows * columns / 32, shared = rows / 64 * (64 + columns) + (rows + columns) / 2,
               arriving = 2 * (rows + columns);
  const double l2 = tiles * steps * (rows / config.column_blocks + columns / config.row_blocks) * kSwizzleBytes / 4500;
  const double products = std::max(waves * steps * std::max({tensor, shared, arriving, 170.0}), l2);
  const double epilogue = rows * columns * static_cast<double>(size.epilogue_bytes) / 32 / config.split;
  const double exchange = config.split > 1 ? 600 + rows * columns * 4 / 32 : 0;
  const bool overlaps = config.alternate || config.resident_blocks(gpu) > 1;
  const double tail = (epilogue + exchange) * (overlaps ? 1 : waves);
  return std::max(products, waves * epilogue) + tail + (config.resident_blocks(gpu) > 1 ? 0 : 600) +
         (config.cluster() > 1 ? 40 * config.cluster() : 0) + 2000;
}

struct Team {
  int rows, warpgroups;
  bool alternate;
};
constexpr std::array<Team, 8> kTeams = {{{64, 1, false},
                                         {128, 1, false},
                                         {128, 2, false},
                                         {192, 3, false},
                                         {256, 2, false},
                                         {64, 2, true},
                                         {128, 2, true},
                                         {256, 2, true}}};
constexpr std::array kColumns = {16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 256};

struct Cluster {
  int row_blocks, column_blocks, split;
};
constexpr std::array<Cluster, 11> kClusters = {{{1, 1, 1},
                                                {2, 1, 1},
                                                {1, 2, 1},
                                                {2, 2, 1},
                                                {1, 4, 1},
                                                {2, 4, 1},
                                                {1, 1, 2},
                                                {1, 1, 3},
                                                {1, 1, 4},
                                                {1, 1, 6},
                                                {1, 1, 8}}};

// Adds the config with as many stages as fit beside one other block, and alone.
void add_with_stages(const Gpu& gpu, const GemmSize& size, GemmConfig config, std::vector<GemmConfig>& configs) {
  const int64_t tiles = config.blocks(gpu, size.rows, size.columns);
  const bool many_waves = tiles > gpu.multiprocessors * int64_t{config.alternate ? 1 : 2};
  if (many_waves ? config.cluster() > 2 || config.split > 1 : config.alternate) return;
  int previous_stages = 0;
  for (const int blocks : {2, 1}) {
    if (blocks == 2 && config.accumulators() + kWorkingRegisters > register_limit(2 * config.threads() / 32)) continue;
    const bool persistent = tiles > int64_t{gpu.multiprocessors} * blocks;
    if (persistent && (config.split > 1 || config.cluster() > 2)) continue;
    const int64_t useful = persistent ? kMostStages : up(size.steps, config.split);
    config.persistent_blocks = persistent ? blocks : 0;
    config.stages = 0;
    const int fitting =
        (shared_limit(gpu, blocks) - config.shared_bytes()) / ((config.rows + config.columns) * kSwizzleBytes);
    config.stages = static_cast<int>(std::min<int64_t>({fitting, useful, kMostStages}));
    if (config.stages < std::min<int64_t>(useful, 3) || config.stages == previous_stages ||
        (config.alternate && !persistent))
      continue;
    previous_stages = config.stages;
    configs.push_back(config);
  }
}

std::vector<GemmConfig> legal_configs(const Gpu& gpu, const GemmSize& size) {
  std::vector<GemmConfig> configs;
  for (const Team& team : kTeams) {
    for (const int columns : kColumns) {
      for (const Cluster& cluster : kClusters) {
        const GemmConfig config{
            team.rows,    columns, team.warpgroups, team.alternate, cluster.row_blocks, cluster.column_blocks,
            cluster.split};
        const int64_t row_tiles = up(size.rows, team.rows), column_tiles = up(size.columns, columns);
        if (config.accumulators() > (team.warpgroups == 3 ? 96 : 128) || cluster.split > size.steps) continue;
        if ((size.gathers_moments && cluster.split > 1) || (size.writes_statistics && columns % Statistics::kRun != 0))
          continue;
        if (column_tiles % cluster.column_blocks != 0 || (row_tiles % cluster.row_blocks != 0 && row_tiles < 16))
          continue;
        if (column_tiles * columns > up(size.columns, 16) * 20 ||
            (team.rows > 64 && row_tiles * team.rows > up(size.rows, 64) * 80))
          continue;
        add_with_stages(gpu, size, config, configs);
      }
    }
  }
  return configs;
}

}  // namespace

std::string GemmConfig::name() const {
  return fmt::format("hopper-{}x{}-{}{}-c{}x{}x{}-s{}-p{}", rows, columns, alternate ? 'a' : 'w', warpgroups,
                     row_blocks, column_blocks, split, stages, persistent_blocks);
}

int GemmConfig::shared_bytes() const {
  const int unit_bytes = 32 * width() * 4, units = rows * columns * 4 / unit_bytes;
  return stages * (rows + columns) * kSwizzleBytes + kBarrierBytes +
         static_cast<int>(up(units, split)) * (split - 1) * unit_bytes;
}

int GemmConfig::claimed_registers() const {
  if (warpgroups == 1 || accumulators() <= 64) return 0;
  const int at_launch = register_limit(4 * (warpgroups + 1));
  return (at_launch * (warpgroups + 1) - kProducerRegisters) / warpgroups / 8 * 8;
}

int GemmConfig::resident_blocks(const Gpu& gpu) const {
  const bool two_fit = shared_bytes() <= shared_limit(gpu, 2) &&
                       accumulators() + kWorkingRegisters <= register_limit(2 * threads() / 32);
  return two_fit ? 2 : 1;
}

int GemmConfig::spare_registers(const Gpu& gpu) const {
  const int limit =
      claimed_registers() > 0 ? claimed_registers() : register_limit(resident_blocks(gpu) * threads() / 32);
  return limit - accumulators() - kWorkingRegisters;
}

int64_t GemmConfig::blocks(const Gpu& gpu, int64_t problem_rows, int64_t problem_columns) const {
  const int64_t clusters = up(problem_rows, rows * row_blocks) * up(problem_columns, columns * column_blocks);
  return cluster() * (persistent_blocks > 0
                          ? std::min<int64_t>(clusters, gpu.multiprocessors * persistent_blocks / cluster())
                          : clusters);
}

std::vector<GemmConfig> promising_configs(const Gpu& gpu, const GemmSize& size) {
  std::multimap<double, GemmConfig> ranked;
  for (const GemmConfig& config : legal_configs(gpu, size)) ranked.emplace(estimate(gpu, size, config), config);
  const char* sweep = std::getenv("CUPOLA_SWEEP");
  const size_t count = sweep ? std::atoi(sweep) : 8;
  std::vector<GemmConfig> best;
  // The model is rough, so no one kind of cluster may crowd out the rest.
  std::map<std::array<int, 4>, size_t> of_kind;
  for (const auto& [cycles, config] : ranked) {
    if (best.size() == count) break;
    if (++of_kind[{config.alternate, config.row_blocks, config.column_blocks, config.split > 1}] <= (count + 3) / 4)
      best.push_back(config);
  }
  return best;
}

}  // namespace cupola::cuda
