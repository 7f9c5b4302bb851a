// MatMul and Conv groups as instances of kernels/gemm.cuh.
#include <algorithm>

#include "backends/cuda/codegen.hpp"
#include "backends/cuda/gemm_config.hpp"
#include "backends/cuda/product_source.hpp"
#include "backends/cuda/scalar_code.hpp"
#include "backends/cuda/tactics.hpp"
#include "fuse/program.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

// A MatMul is a convolution with one tap, whose input is a plain matrix.
struct Product : Weights {
  Operand input;
  int weight_slot;
  std::array<int64_t, 2> kernel = {1, 1};
  std::optional<ConvAttr> conv;
  bool groups_of_lines = false;
  std::optional<NormAttr> norm;
  int moments_slot = -1, statistics_slot = -1;
  int64_t input_runs = 1;
};

// How the taps of a filter's row read one run of pixels, each starting a little further on. The run passes through the
// padding between lines, and the rows of the product that start there are skipped.
struct Halo {
  ConvAttr window;  // gives the run, for a filter that is one tap wide
  int64_t rows, skipped;
  Expr product_rows;
};

std::optional<Halo> halo_of(const Group& group, const Product& product) {
  const auto* core = std::get_if<ConvCore>(&group.core);
  if (core == nullptr || core->attr.stride[1] != 1 || product.kernel[1] == 1) return std::nullopt;
  ConvAttr window = core->attr;
  const int64_t reach = (product.kernel[1] - 1) * window.dilation[1];
  // A line's padding also ends the line before it.
  const int64_t shared = std::min(window.pad_before[1], window.pad_after[1]);
  if (shared > reach) return std::nullopt;
  window.pad_after[1] -= shared;
  const Shape& output = core->output;
  return Halo{window, round_up(reach, 1024 / product.step_bytes), reach - shared,
              output[0] * output[1] * (output[2] + reach - shared)};
}

// As a grouped 1-D convolution has. They need no fifth axis in the map, which would shorten its reach.
bool has_groups_of_lines(const ConvCore& core) {
  return core.attr.groups > 1 && core.x.shape[1] == 1 && core.output[1] == 1 && core.weight.shape[1] == 1 &&
         core.attr.pad_before[0] == 0;
}

// The limits are those of an im2col tensor map of four axes, or of five.
bool fits_tap_map(const ConvCore& core, DType dtype) {
  const ConvAttr& conv = core.attr;
  if (conv.stride.size() != 2) return false;
  const bool aligned = core.weight.shape[3].constant() * size_of(dtype) % 16 == 0 &&
                       core.weight.shape[0].constant() / conv.groups % 8 == 0;
  if (conv.groups > 1 && !aligned) return false;
  const int64_t furthest = conv.groups > 1 && !has_groups_of_lines(core) ? 15 : 127;
  for (size_t axis = 0; axis < 2; ++axis) {
    const int64_t reach = (core.weight.shape[axis + 1].constant() - 1) * conv.dilation[axis];
    if (conv.stride[axis] > 8 || std::max({reach, conv.pad_before[axis], conv.pad_after[axis]}) > furthest)
      return false;
  }
  return true;
}

std::optional<Product> product_of(const Group& group) {
  const auto* norm = std::get_if<NormMatMulCore>(&group.core);
  const MatMulCore* matmul = matmul_of(group.core);
  const auto* conv = std::get_if<ConvCore>(&group.core);
  if (matmul == nullptr && conv == nullptr) return std::nullopt;
  const Operand &input = *operands_of(group.core)[0], &weight = *operands_of(group.core)[1];
  const Slot& slot = group.slots[weight.slot];
  if (!slot.constant || slot.count == 0 || weight.slot == input.slot || !fits_tensor_map(group, input))
    return std::nullopt;
  const DType dtype = group.slots[input.slot].dtype;
  const bool has_instruction =
      is_narrow(group) ? is_quantised(dtype) &&
                             slot.count.constant() <= kLongestByteSum * weight.shape[conv != nullptr ? 0 : 1].constant()
                       : is_half(dtype) || (matmul != nullptr ? matmul->allow_tf32 : conv->allow_tf32);
  if (!has_instruction || (matmul != nullptr ? input.shape[0] != 1 : !fits_tap_map(*conv, dtype))) return std::nullopt;
  Product product{{dtype, product_shape(group)[1].constant(), 1, weight.shape.back().constant()}, input, weight.slot};
  product.pair_distance = pair_distance(group.core);
  const int64_t tap_bytes = product.channels * static_cast<int64_t>(size_of(dtype));
  if (norm == nullptr && tap_bytes <= 64) product.step_bytes = tap_bytes <= 32 ? 32 : 64;
  if (conv != nullptr) {
    product.kernel = {weight.shape[1].constant(), weight.shape[2].constant()};
    product.taps = product.kernel[0] * product.kernel[1];
    product.conv = conv->attr;
    product.groups = conv->attr.groups;
    product.groups_of_lines = has_groups_of_lines(*conv);
  }
  if (norm != nullptr) {
    if (product.channels % 8 != 0) return std::nullopt;
    product.norm = norm->norm;
    product.with_column_sums = norm->norm.centred;
    product.moments_slot = norm->moments ? norm->moments->slot : -1;
    product.statistics_slot = norm->statistics ? norm->statistics->slot : -1;
    if (norm->statistics) product.input_runs = norm->statistics->shape[1].constant();
  }
  return product;
}

std::string gemm_source(const Gpu& gpu, const Group& group, const Product& product, const GemmConfig& config,
                        const std::optional<Halo>& halo) {
  ProductSource source(group, product, product.weight_slot, config.width(), std::get_if<ConvCore>(&group.core));
  source.constant("kTileRows", config.rows);
  source.constant("kTileColumns", config.columns);
  source.constant("kWarpgroups", config.warpgroups);
  source.constant("kAlternate", config.alternate ? 1 : 0);
  source.constant("kRowBlocks", config.row_blocks);
  source.constant("kColumnBlocks", config.column_blocks);
  source.constant("kSplit", config.split);
  source.constant("kStages", config.stages);
  source.constant("kPersistent", config.persistent_blocks);
  source.constant("kSpread", config.spread ? 1 : 0);
  source.constant("kThreads", config.threads());
  source.constant("kResidentBlocks", config.resident_blocks(gpu));
  source.constant("kClaimedRegisters", config.claimed_registers());
  source.constant("kProducerRegisters", config.producer_registers());
  source.constant("kSpareRegisters", config.spare_registers(gpu));
  source.constant("kBarrierBytes", GemmConfig::kBarrierBytes);

  const Expr& rows = group.program.loops[0];
  constexpr int64_t kWeightsThatStayInL2 = int64_t{12} << 20;
  source.constant("kBand", product.steps() * product.columns * product.step_bytes > kWeightsThatStayInL2 ? 8 : 1);
  const bool has_whole_tiles = exact_div(rows, int64_t{config.rows} * config.row_blocks).has_value();
  source.size("tiled_rows", halo ? halo->product_rows : rows);
  source.constant("kWholeRows", has_whole_tiles && !halo);
  source.constant("kSkipped", halo ? halo->skipped : 0);
  source.constant("kHaloRows", config.halo_rows);
  source.constant("kTaps", config.taps);
  source.constant("kSteps", product.steps() / config.taps);
  source.constant("kStepBytes", product.step_bytes);
  source.constant("kStepElements", product.step_elements());
  source.constant("kStepsPerTap", product.steps_per_tap());
  source.constant("kConvGroups", product.groups);
  source.constant("kGroupsOfLines", product.groups_of_lines);
  source.constant("kTiledColumns", product.tiled_columns());
  source.constant("kIsConv", product.conv ? 1 : 0);

  source.constant("kNormalises", product.norm ? 1 : 0);
  source.constant("kCentred", product.with_column_sums ? 1 : 0);
  source.constant("kChannels", product.channels);
  const auto pairs = [&](std::string_view name, std::string_view flag, int slot) {
    source.constant(flag, slot >= 0 ? 1 : 0);
    source.text += fmt::format("INLINE float2* {}(const Operands& p) {{ return reinterpret_cast<float2*>(p.b{}); }}\n",
                               name, std::max(slot, 0));
  };
  pairs("moments_of", "kWritesMoments", product.moments_slot);
  pairs("input_statistics", "kReadsStatistics", product.statistics_slot);
  pairs("result_statistics", "kWritesStatistics", group.statistics ? group.statistics->slot : -1);
  source.constant("kInputRuns", product.input_runs);
  source.constant("kResultRun", group.statistics ? group.statistics->run : int64_t{4} * config.width());
  source.text += fmt::format(R"(using Element = {};
using Sum = {};
INLINE float epsilon() {{ return {}; }}
INLINE const float* column_sums(const Operands& p) {{ return reinterpret_cast<const float*>(weights(p) + {}); }}
)",
                             type_name(product.dtype), is_integer(product.dtype) ? "int" : "float",
                             literal(DType::F32, product.norm ? product.norm->epsilon : 0.0), product.packed_bytes());
  return source.text + mma_source("mma", product.dtype, config.columns) + "#include \"gemm.cuh\"\n";
}

class GemmKernel final : public CudaKernel {
 public:
  GemmKernel(const Gpu& gpu, const Group& group, const Product& product, const GemmConfig& config)
      : gpu_(gpu),
        group_(group),
        product_(product),
        config_(config),
        halo_(config.taps > 1 ? halo_of(group, product) : std::nullopt),
        function_(compile(gpu, gemm_source(gpu, group, product, config, halo_), "gemm",
                          static_cast<int>(config.grid(gpu, 1, 1).shared_bytes))) {}

  std::optional<Packing> packing(int slot) const override {
    return slot == product_.weight_slot ? std::optional(pack_weights(product_, config_.width())) : std::nullopt;
  }

  bool may_overwrite(int written_slot, int read_slot) const override {
    return updates_in_place(group_, written_slot, read_slot);
  }

  void enqueue(Launcher& launcher, const Call& call) const override {
    const int64_t rows = checked_rows(halo_ ? halo_->product_rows : group_.program.loops[0], call.sizes);
    const MappedOperand input = map_operand(group_, product_.input, call);
    const int share = config_.rows / config_.column_blocks + config_.halo_rows;
    const std::array box = {static_cast<cuuint32_t>(product_.step_elements()), static_cast<cuuint32_t>(share)};
    Arguments arguments;
    if (halo_) {
      arguments.add(tap_map(input, halo_->window, {product_.kernel[0], 1}, box, product_.groups_of_lines));
    } else if (product_.conv) {
      arguments.add(tap_map(input, *product_.conv, product_.kernel, box, product_.groups_of_lines));
    } else {
      arguments.add(box_map(input, box));
    }
    add_operands(arguments, group_, launcher, call);
    arguments.add(call.upcoming.data());
    arguments.add(static_cast<uint32_t>(call.upcoming.size() / 16 * 16));
    launcher.launch(*function_, config_.grid(gpu_, rows, product_.tiled_columns()), arguments);
  }

 private:
  Gpu gpu_;
  Group group_;
  Product product_;
  GemmConfig config_;
  std::optional<Halo> halo_;
  std::shared_ptr<const Function> function_;
};

int64_t epilogue_bytes(const Group& group) {
  int64_t bytes = 0;
  for (const Instruction& instruction : group.program.code) {
    const bool for_each_element =
        depends_on(instruction.index, Atom::Kind::Axis, 0) && depends_on(instruction.index, Atom::Kind::Axis, 1);
    if (instruction.slot >= 0 && for_each_element)
      bytes += static_cast<int64_t>(size_of(group.slots[instruction.slot].dtype));
  }
  return bytes;
}

}  // namespace

void add_hopper_gemm_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  const std::optional<Product> product = problem.gpu.arch == 90 ? product_of(problem.group) : std::nullopt;
  if (!product) return;
  const Group& group = problem.group;
  const int results = product->pair_distance > 0 ? 2 : 1;  // of the product, for each position of the program
  const auto stores_bytes = [&](const Instruction& here) {
    return !here.writes() || size_of(group.slots[here.slot].dtype) <= results;
  };
  const auto at_hints = [&](const Expr& rows) { return std::max<int64_t>(evaluate(rows, problem.hints), 1); };
  const GemmSize size{at_hints(group.program.loops[0]),
                      product->groups,
                      product->columns / product->groups,
                      product->steps(),
                      product->step_bytes,
                      epilogue_bytes(group) / results,
                      product->norm && product->statistics_slot < 0,
                      std::ranges::all_of(group.program.code, stores_bytes),
                      group.statistics ? group.statistics->run : 0};
  std::vector forms = {size};
  if (const std::optional<Halo> halo = halo_of(group, *product)) {
    GemmSize& form = forms.emplace_back(size);
    form.rows = at_hints(halo->product_rows);
    form.taps = static_cast<int>(product->kernel[1]);
    form.halo_rows = static_cast<int>(halo->rows);
    form.steps /= form.taps;
  }
  constexpr size_t kAlwaysTimed = 3, kWithLongShots = 24;
  size_t rank = 0;
  for (const GemmConfig& config : promising_configs(problem.gpu, forms, kWithLongShots)) {
    const auto build = [gpu = problem.gpu, &group, product, config] {
      Product tiled = *product;
      if (tiled.groups > 1) tiled.group_unit = config.columns;
      return std::make_shared<GemmKernel>(gpu, group, tiled, config);
    };
    tactics.push_back({.name = config.name(), .build = build, .long_shot = rank++ >= kAlwaysTimed});
  }
}

}  // namespace cupola::cuda
