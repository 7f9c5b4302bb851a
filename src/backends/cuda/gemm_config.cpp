#include "backends/cuda/gemm_config.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "ir/error.hpp"
#include "ir/rounding.hpp"

namespace cupola::cuda {
namespace {

constexpr int kMostStages = 24;
constexpr int kWorkingRegisters = 40;  // of a consumer, beside its accumulators and early loads
// With fewer to spare, what the epilogue reads for 16 columns at once would spill.
constexpr int kRegistersForWide = 48;

// The driver keeps a kibibyte for each block.
int shared_limit(const Gpu& gpu, int blocks) { return (gpu.max_shared_bytes + 1024) / blocks - 1024; }

// Each of the four schedulers has 16,384 registers for its warps.
int register_limit(int warps) { return std::min(255, static_cast<int>(16384 / 32 / divide_up(warps, 4) / 8 * 8)); }

int64_t tiles_of(const GemmSize& size, const GemmConfig& config) {
  return size.groups * config.tiles(size.rows, size.columns);
}

// The slowest of several rates that overlap, but not perfectly.
double bottleneck(std::initializer_list<double> cycles) {
  double sum = 0;
  for (const double part : cycles) sum += std::pow(part, 6);
  return std::pow(sum, 1.0 / 6);
}

// Clock cycles beyond a fixed start, in a chain of such kernels. The constants are fitted to timings on an H100. Over
// 466 products of 18 models, the best of the model's first five was on average 1% behind the best that was timed.
double estimate(const Gpu& gpu, const GemmSize& size, const GemmConfig& config) {
  const double rows = config.rows, columns = config.columns;
  const auto tiles = static_cast<double>(tiles_of(size, config));
  // A cluster stays within one group of multiprocessors, and the groups differ in size, so large clusters leave some
  // out.
  const int cluster = config.cluster(), in_large_clusters = gpu.multiprocessors * 10 / 11;
  const bool is_alone = config.resident_blocks(gpu) == 1;
  int usable = cluster > 2 ? std::max(gpu.multiprocessors / 16, 1) * (16 / cluster * cluster) : gpu.multiprocessors;
  if (cluster > 2 && is_alone) usable = std::min(usable, std::max(in_large_clusters / cluster, 1) * cluster);
  const double waves = std::ceil(tiles / usable), steps = static_cast<double>(divide_up(size.steps, config.split));
  const bool has_room = 2 * tiles <= gpu.multiprocessors;
  const bool shares = !has_room && !is_alone && config.persistent_blocks == 0;
  const bool starts_early = has_room || shares;

  const double preloaded = starts_early ? std::min(config.stages / steps, 1.0) / waves : 0;
  const double depth = config.taps * config.step_bytes / 128.0, loaded_rows = rows + config.halo_rows;
  const double tensor = depth * rows * columns / 35, shared = depth * rows * (64 + columns) / 80,
               arriving = 1.5 * (loaded_rows + depth * columns * (1 - preloaded));
  const double refill = steps * waves > config.stages ? 540.0 / config.stages : 0;
  // Unless they are spread, two blocks of a kernel land on one multiprocessor while others have none.
  double crowding = shares && waves == 1 ? (config.spread ? 1.1 : 1.8) : 1;
  if (cluster > 2 && !is_alone && tiles > in_large_clusters) crowding *= 1.4;
  const double l2 = depth * tiles * steps *
                    (loaded_rows / config.taps / std::pow(config.column_blocks, 0.95) + columns / config.row_blocks) /
                    40;
  const double products =
      bottleneck({waves * steps * crowding * bottleneck({tensor, shared, arriving, refill, 134}), l2});

  const double epilogue =
      rows * columns / config.split * static_cast<double>(size.epilogue_bytes) / (config.width() >= 8 ? 24 : 19);
  const double exchange = config.split > 1 ? 860 + rows * columns / 4.2 : 0;
  // The fit cannot tell alternating warpgroups apart, yet one of them is usually the best of a large product.
  return products + waves * epilogue * (config.alternate ? 0.8 : 1) + exchange + (starts_early ? 0 : 615) +
         88 * (cluster - 1);
}

struct Team {
  int rows, warpgroups;
  bool alternate;
  int most_accumulators = 128;  // of a thread
};
constexpr std::array<Team, 8> kTeams = {{{64, 1, false},
                                         {128, 1, false},
                                         {128, 2, false},
                                         {192, 3, false, 96},
                                         {256, 2, false},
                                         {64, 2, true},
                                         {128, 2, true, 192},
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
  const int64_t tiles = tiles_of(size, config);
  const bool many_waves = tiles > gpu.multiprocessors * int64_t{config.alternate ? 1 : 2};
  if (many_waves ? config.cluster() > 2 || config.split > 1 : config.alternate) return;
  int previous_stages = 0;
  for (const int blocks : {2, 1}) {
    if (blocks == 2 && config.accumulators() + kWorkingRegisters > register_limit(2 * config.threads() / 32)) continue;
    const bool persistent = tiles > int64_t{gpu.multiprocessors} * blocks;
    if (persistent && (config.split > 1 || config.cluster() > 2)) continue;
    const int64_t useful = persistent ? kMostStages : divide_up(size.steps, config.split);
    config.persistent_blocks = persistent ? blocks : 0;
    config.stages = 0;
    const int fitting = (shared_limit(gpu, blocks) - config.shared_bytes()) / config.stage_bytes();
    config.stages = static_cast<int>(std::min<int64_t>({fitting, useful, kMostStages}));
    if (config.stages < std::min<int64_t>(useful, 3) || config.stages == previous_stages ||
        (config.alternate && !persistent))
      continue;
    if (config.wide && config.spare_registers(gpu) < kRegistersForWide) continue;
    previous_stages = config.stages;
    configs.push_back(config);
    if (blocks == 2 && tiles <= gpu.multiprocessors && 2 * tiles > gpu.multiprocessors) {
      configs.push_back(config);
      configs.back().spread = true;
    }
  }
}

std::vector<GemmConfig> legal_configs(const Gpu& gpu, const GemmSize& size) {
  std::vector<GemmConfig> configs;
  for (const Team& team : kTeams) {
    for (const int columns : kColumns) {
      for (const Cluster& cluster : kClusters) {
        GemmConfig config{
            team.rows,    columns, team.warpgroups, team.alternate, cluster.row_blocks, cluster.column_blocks,
            cluster.split};
        const int64_t row_tiles = divide_up(size.rows, team.rows), column_tiles = divide_up(size.columns, columns);
        if (config.accumulators() > team.most_accumulators || cluster.split > size.steps) continue;
        if (cluster.split > 1 && (size.gathers_moments || size.statistics_run > Statistics::kShortestRun)) continue;
        if ((size.groups > 1 || size.taps > 1) && cluster.column_blocks > 1) continue;
        if (size.statistics_run > 0 && columns % size.statistics_run != 0) continue;
        if (column_tiles % cluster.column_blocks != 0 || (row_tiles % cluster.row_blocks != 0 && row_tiles < 16))
          continue;
        if (column_tiles * columns > divide_up(size.columns, 16) * 20 ||
            (team.rows > 64 && row_tiles * team.rows > divide_up(size.rows, 64) * 80))
          continue;
        config.step_bytes = static_cast<int>(size.step_bytes);
        config.taps = size.taps;
        config.halo_rows = size.halo_rows;
        add_with_stages(gpu, size, config, configs);
        config.wide = size.stores_bytes && columns % 64 == 0 && cluster.split == 1 && size.groups == 1;
        if (config.wide) add_with_stages(gpu, size, config, configs);
      }
    }
  }
  return configs;
}

}  // namespace

std::string GemmConfig::name() const {
  return fmt::format("hopper-{}x{}-{}{}-c{}x{}x{}-s{}-p{}{}{}{}", rows, columns, alternate ? 'a' : 'w', warpgroups,
                     row_blocks, column_blocks, split, stages, persistent_blocks, spread ? "-spread" : "",
                     wide ? "-wide" : "", taps > 1 ? "-halo" : "");
}

int GemmConfig::shared_bytes() const {
  const int unit_bytes = 32 * width() * 4, units = rows * columns * 4 / unit_bytes;
  return stages * stage_bytes() + kBarrierBytes + static_cast<int>(divide_up(units, split)) * (split - 1) * unit_bytes;
}

int GemmConfig::claimed_registers() const {
  if (warpgroups == 1 || accumulators() <= 64) return 0;
  const int at_launch = register_limit(4 * (warpgroups + 1));
  return (at_launch * (warpgroups + 1) - producer_registers()) / warpgroups / 8 * 8;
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

int64_t GemmConfig::tiles(int64_t problem_rows, int64_t problem_columns) const {
  return cluster() * divide_up(problem_rows, int64_t{rows} * row_blocks) *
         divide_up(problem_columns, int64_t{columns} * column_blocks);
}

Grid GemmConfig::grid(const Gpu& gpu, int64_t problem_rows, int64_t problem_columns) const {
  const auto filling = [&](int on_each) { return int64_t{gpu.multiprocessors * on_each / cluster()} * cluster(); };
  int64_t blocks = tiles(problem_rows, problem_columns);
  if (persistent_blocks > 0) blocks = std::min(blocks, filling(persistent_blocks));
  if (spread) blocks = std::max(blocks, filling(1));
  return {{static_cast<unsigned>(blocks), 1, 1},
          static_cast<unsigned>(threads()),
          static_cast<unsigned>(spread ? shared_limit(gpu, 2) : shared_bytes()),
          static_cast<unsigned>(cluster())};
}

std::vector<GemmConfig> promising_configs(const Gpu& gpu, std::span<const GemmSize> forms, size_t count) {
  std::multimap<double, GemmConfig> ranked;
  for (const GemmSize& size : forms) {
    for (const GemmConfig& config : legal_configs(gpu, size)) ranked.emplace(estimate(gpu, size, config), config);
  }
  // The model is rough, so each further config of one tile and kind goes to the back by a few percent.
  std::multimap<double, GemmConfig> varied;
  std::map<std::array<int, 4>, int> of_tile;
  std::map<std::array<int, 5>, int> of_kind;
  for (const auto& [cycles, config] : ranked) {
    const int same_tile = of_tile[{config.rows, config.columns, config.alternate, config.split}]++;
    const int same_kind =
        of_kind[{config.alternate, config.spread, config.split > 1, config.resident_blocks(gpu), config.taps}]++;
    varied.emplace(cycles * (1 + 0.04 * same_tile + 0.02 * same_kind), config);
  }
  std::vector<GemmConfig> best;
  for (auto entry = varied.begin(); entry != varied.end() && best.size() < count; ++entry)
    best.push_back(entry->second);
  return best;
}

}  // namespace cupola::cuda
