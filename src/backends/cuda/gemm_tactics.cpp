// MatMul and Conv groups as instances of kernels/gemm.cuh.
#include <algorithm>
#include <bit>

#include "backends/cuda/codegen.hpp"
#include "backends/cuda/gemm_config.hpp"
#include "backends/cuda/hopper.hpp"
#include "backends/cuda/scalar_code.hpp"
#include "backends/cuda/tactics.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

// A MatMul is a convolution with one tap, whose input is a plain matrix.
struct Product {
  Operand input;
  int weight_slot;
  DType dtype;
  int64_t columns, channels;
  std::array<int64_t, 2> kernel = {1, 1};
  std::optional<ConvAttr> conv;
  Expr output_height = 1, output_width = 1;
  std::optional<NormAttr> norm;
  int moments_slot = -1, statistics_slot = -1;

  int64_t step_elements() const { return kSwizzleBytes / static_cast<int64_t>(size_of(dtype)); }
  int64_t steps_per_tap() const { return (channels + step_elements() - 1) / step_elements(); }
  int64_t steps() const { return kernel[0] * kernel[1] * steps_per_tap(); }
  int64_t packed_columns() const { return (columns + 31) / 32 * 32; }
  // The last tile of the last step may reach past the end, by up to the widest tile.
  int64_t packed_bytes() const { return (steps() * packed_columns() + 256) * kSwizzleBytes; }
  bool is_centred() const { return norm && norm->centred; }
};

// The limits are those of a four-axis im2col tensor map.
bool fits_tap_map(const ConvCore& core) {
  const ConvAttr& conv = core.attr;
  if (conv.groups != 1 || conv.stride.size() != 2) return false;
  for (size_t axis = 0; axis < 2; ++axis) {
    const int64_t reach = (core.weight.shape[axis + 1].constant() - 1) * conv.dilation[axis];
    if (conv.stride[axis] > 8 || std::max({reach, conv.pad_before[axis], conv.pad_after[axis]}) > 127) return false;
  }
  return true;
}

std::optional<Product> product_of(const Group& group) {
  const auto* norm = std::get_if<NormMatMulCore>(&group.core);
  const auto* matmul = norm != nullptr ? &norm->product : std::get_if<MatMulCore>(&group.core);
  const auto* conv = std::get_if<ConvCore>(&group.core);
  if (matmul == nullptr && conv == nullptr) return std::nullopt;
  const Operand &input = *operands_of(group.core)[0], &weight = *operands_of(group.core)[1];
  const Slot& slot = group.slots[weight.slot];
  if (!is_half(slot.dtype) && !(matmul != nullptr ? matmul->allow_tf32 : conv->allow_tf32)) return std::nullopt;
  if (!slot.constant || slot.count == 0 || weight.slot == input.slot || !fits_tensor_map(group, input))
    return std::nullopt;
  if (matmul != nullptr ? input.shape[0] != 1 : !fits_tap_map(*conv)) return std::nullopt;
  Product product{input, weight.slot, slot.dtype, group.program.loops[1].constant(), weight.shape.back().constant()};
  if (conv != nullptr) {
    product.kernel = {weight.shape[1].constant(), weight.shape[2].constant()};
    product.conv = conv->attr;
    product.output_height = conv->output[1];
    product.output_width = conv->output[2];
  }
  if (norm != nullptr) {
    if (product.channels % 8 != 0) return std::nullopt;
    product.norm = norm->norm;
    product.moments_slot = norm->moments ? norm->moments->slot : -1;
    product.statistics_slot = norm->statistics ? norm->statistics->slot : -1;
  }
  return product;
}

// Tensor cores ignore the low bits of a TF32 operand, so rounding is done here.
void round_to_tf32(std::byte* values, size_t bytes) {
  for (size_t at = 0; at < bytes; at += 4) {
    uint32_t bits = 0;
    std::memcpy(&bits, values + at, 4);
    if ((bits & 0x7f800000U) != 0x7f800000U) bits = (bits + 0x1000U) & ~0x1fffU;
    std::memcpy(values + at, &bits, 4);
  }
}

// Of the weights as rounded, so that subtracting a row's mean afterwards cancels exactly what it added.
void write_column_sums(const Product& product, const std::byte* weights, std::byte* to) {
  static const auto values_of = [](DType dtype) {
    std::vector<float> values(size_t{1} << 16);
    for (size_t bits = 0; bits < values.size(); ++bits) {
      const auto half = static_cast<uint16_t>(bits);
      values[bits] = static_cast<float>(as_double(load_scalar(dtype, &half)));
    }
    return values;
  };
  static const std::array tables = {values_of(DType::F16), values_of(DType::BF16)};
  const std::vector<float>& values = tables[product.dtype == DType::F16 ? 0 : 1];
  std::vector<uint16_t> column_bits(product.channels);
  for (int64_t column = 0; column < product.columns; ++column) {
    std::memcpy(column_bits.data(), weights + column * product.channels * 2, column_bits.size() * 2);
    double sum = 0;
    for (const uint16_t bits : column_bits) sum += values[bits];
    store_scalar(DType::F32, sum, to + column * 4);
  }
}

Packing pack_weights(const Product& product, int width) {
  const auto bytes =
      static_cast<size_t>(product.packed_bytes() + (product.is_centred() ? product.packed_columns() * 4 : 0));
  const int64_t taps = product.kernel[0] * product.kernel[1],
                tap_bytes = product.channels * static_cast<int64_t>(size_of(product.dtype));
  const auto pack = [=](const std::byte* from, std::byte* to) {
    std::memset(to, 0, bytes);
    for (int64_t place = 0; place < product.packed_columns(); ++place) {
      // Of every eight accumulator columns, thread q of a quad holds 2q and 2q + 1.
      const int64_t inside = place % (int64_t{4} * width),
                    column = place - inside + inside % 8 / 2 * width + inside / 8 * 2 + inside % 2;
      for (int64_t tap = 0; tap < taps && column < product.columns; ++tap) {
        for (int64_t at = 0; at < tap_bytes; at += 16) {
          const int64_t step = tap * product.steps_per_tap() + at / kSwizzleBytes, piece = at / 16 % 8 ^ place % 8;
          std::memcpy(to + (step * product.packed_columns() + place) * kSwizzleBytes + piece * 16,
                      from + (column * taps + tap) * tap_bytes + at, std::min<int64_t>(16, tap_bytes - at));
        }
      }
    }
    if (product.dtype == DType::F32) round_to_tf32(to, bytes);
    if (product.is_centred()) write_column_sums(product, from, to + product.packed_bytes());
  };
  return {fmt::format("hopper {}x{}x{} by {} in {}", product.columns, taps, product.channels, width, bytes), bytes,
          pack};
}

std::string gemm_source(const Gpu& gpu, const Group& group, const Product& product, const GemmConfig& config) {
  std::string text = operands_source(group) + epilogue_source(group, config.width()) +
                     mma_source("mma", product.dtype, config.columns);
  const auto constant = [&](std::string_view name, int64_t value) {
    text += fmt::format("constexpr int {} = {};\n", name, value);
  };
  const auto size = [&](std::string_view name, const Expr& value) {
    text += fmt::format("INLINE int {}(const Operands& p) {{ return {}; }}\n", name, size_source(value));
  };
  constant("kTileRows", config.rows);
  constant("kTileColumns", config.columns);
  constant("kWarpgroups", config.warpgroups);
  constant("kAlternate", config.alternate ? 1 : 0);
  constant("kRowBlocks", config.row_blocks);
  constant("kColumnBlocks", config.column_blocks);
  constant("kSplit", config.split);
  constant("kStages", config.stages);
  constant("kPersistent", config.persistent_blocks);
  constant("kSpread", config.spread ? 1 : 0);
  constant("kThreads", config.threads());
  constant("kResidentBlocks", config.resident_blocks(gpu));
  constant("kClaimedRegisters", config.claimed_registers());
  constant("kProducerRegisters", GemmConfig::kProducerRegisters);
  constant("kSpareRegisters", config.spare_registers(gpu));
  constant("kBarrierBytes", GemmConfig::kBarrierBytes);

  const Expr& rows = group.program.loops[0];
  constexpr int64_t kWeightsThatStayInL2 = int64_t{12} << 20;
  constant("kBand", product.steps() * product.columns * kSwizzleBytes > kWeightsThatStayInL2 ? 8 : 1);
  constant("kWholeRows", exact_div(rows, int64_t{config.rows} * config.row_blocks) ? 1 : 0);
  constant("kColumns", product.columns);
  constant("kPackedColumns", product.packed_columns());
  constant("kSteps", product.steps());
  constant("kStepElements", product.step_elements());
  size("rows", rows);

  const ConvAttr conv = product.conv.value_or(ConvAttr{{1, 1}, {1, 1}, {0, 0}, {0, 0}});
  constant("kIsConv", product.conv ? 1 : 0);
  constant("kStepsPerTap", product.steps_per_tap());
  constant("kKernelWidth", product.kernel[1]);
  for (const auto& [axis, letter] : {std::pair(0, 'Y'), std::pair(1, 'X')}) {
    constant(fmt::format("kStride{}", letter), conv.stride[axis]);
    constant(fmt::format("kDilation{}", letter), conv.dilation[axis]);
    constant(fmt::format("kPad{}", letter), conv.pad_before[axis]);
  }
  size("output_height", product.output_height);
  size("output_width", product.output_width);
  text +=
      fmt::format("INLINE const char* weights(const Operands& p) {{ return reinterpret_cast<const char*>(p.b{}); }}\n",
                  product.weight_slot);

  constant("kNormalises", product.norm ? 1 : 0);
  constant("kCentred", product.is_centred() ? 1 : 0);
  constant("kChannels", product.channels);
  const auto pairs = [&](std::string_view name, std::string_view flag, int slot) {
    constant(flag, slot >= 0 ? 1 : 0);
    text += fmt::format("INLINE float2* {}(const Operands& p) {{ return reinterpret_cast<float2*>(p.b{}); }}\n", name,
                        std::max(slot, 0));
  };
  pairs("moments_of", "kWritesMoments", product.moments_slot);
  pairs("input_statistics", "kReadsStatistics", product.statistics_slot);
  pairs("result_statistics", "kWritesStatistics", group.statistics ? group.statistics->slot : -1);
  constant("kRun", Statistics::kRun);
  text += fmt::format(R"(using Element = {};
INLINE float epsilon() {{ return {}; }}
INLINE const float* column_sums(const Operands& p) {{ return reinterpret_cast<const float*>(weights(p) + {}); }}
)",
                      type_name(product.dtype), literal(DType::F32, product.norm ? product.norm->epsilon : 0.0),
                      product.packed_bytes());
  return text + "#include \"gemm.cuh\"\n";
}

class GemmKernel final : public CudaKernel {
 public:
  GemmKernel(const Gpu& gpu, const Group& group, const Product& product, const GemmConfig& config)
      : gpu_(gpu),
        group_(group),
        product_(product),
        config_(config),
        function_(compile(gpu, gemm_source(gpu, group, product, config), "gemm",
                          static_cast<int>(config.grid(gpu, 1, 1).shared_bytes))) {}

  std::optional<Packing> packing(int slot) const override {
    return slot == product_.weight_slot ? std::optional(pack_weights(product_, config_.width())) : std::nullopt;
  }

  void enqueue(Launcher& launcher, const Call& call) const override {
    const int64_t rows = evaluate(group_.program.loops[0], call.sizes);
    if (rows > INT32_MAX / 2) fail(ErrorKind::Unsupported, "a product of {} rows is too large for one call", rows);
    const MappedOperand input = map_operand(group_, product_.input, call);
    const int share = config_.rows / config_.column_blocks;
    const std::array box = {static_cast<cuuint32_t>(product_.step_elements()), static_cast<cuuint32_t>(share)};
    Arguments arguments;
    arguments.add(product_.conv ? tap_map(input, *product_.conv, product_.kernel, share) : box_map(input, box));
    add_operands(arguments, group_, launcher, call);
    arguments.add(call.upcoming.data());
    arguments.add(static_cast<uint32_t>(call.upcoming.size() / 16 * 16));
    launcher.launch(*function_, config_.grid(gpu_, rows, product_.columns), arguments);
  }

 private:
  Gpu gpu_;
  Group group_;
  Product product_;
  GemmConfig config_;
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
  const GemmSize size{std::max<int64_t>(evaluate(group.program.loops[0], problem.hints), 1),
                      product->columns,
                      product->steps(),
                      epilogue_bytes(group),
                      product->norm && product->statistics_slot < 0,
                      group.statistics.has_value()};
  constexpr size_t kAlwaysTimed = 8, kWithLongShots = 24;
  size_t rank = 0;
  for (const GemmConfig& config : promising_configs(problem.gpu, size, kWithLongShots)) {
    const auto build = [gpu = problem.gpu, &group, product, config] {
      return std::make_shared<GemmKernel>(gpu, group, *product, config);
    };
    tactics.push_back({.name = config.name(), .build = build, .long_shot = rank++ >= kAlwaysTimed});
  }
}

}  // namespace cupola::cuda
