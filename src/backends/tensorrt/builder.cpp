// From an ONNX model to a TensorRT plan.
#include "backends/tensorrt/adapter.hpp"
#include "backends/tensorrt/library.hpp"

#if CUPOLA_TENSORRT_VERSION != 0

#include <NvOnnxParser.h>

#include <exception>
#include <random>

#include "backends/cuda/driver.hpp"
#include "backends/tensorrt/nvinfer.hpp"
#include "platform/system.hpp"

namespace cupola::tensorrt {
namespace {

namespace fs = std::filesystem;
using nvinfer1::BuilderFlag;
using nvinfer1::MemoryPoolType;

// TensorRT may call it from several threads. Phases nest; only the outermost are reported.
class Monitor final : public nvinfer1::IProgressMonitor {
 public:
  explicit Monitor(const BuildOptions& options) : options_(options) {}

  void phaseStart(const char* /*name*/, const char* parent, int32_t steps) noexcept override {
    const std::scoped_lock lock(mutex_);
    if (depth_++ > 0 && parent != nullptr) return;
    done_ = 0;
    total_ = steps;
  }
  void phaseFinish(const char* /*name*/) noexcept override {
    const std::scoped_lock lock(mutex_);
    --depth_;
  }
  bool stepComplete(const char* /*name*/, int32_t step) noexcept override {
    const std::scoped_lock lock(mutex_);
    if (depth_ == 1) done_ = step + 1;
    try {
      if (!thrown_ && options_.progress) options_.progress("building with TensorRT", done_, total_);
    } catch (...) {
      thrown_ = std::current_exception();
    }
    return !thrown_;
  }

  void rethrow() const {
    if (thrown_) std::rethrow_exception(thrown_);
  }

 private:
  const BuildOptions& options_;
  std::mutex mutex_;
  int depth_ = 0, done_ = 0, total_ = 0;
  std::exception_ptr thrown_;
};

// The model as the parser reads it: in memory, or in files where it is too large for protobuf.
class Source {
 public:
  Source() = default;
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  ~Source() {
    std::error_code ignored;
    if (!folder_.empty()) fs::remove_all(folder_, ignored);
  }

  bool parse(const onnx::Model& model, nvonnxparser::IParser& parser) {
    if (onnx::weight_bytes(model) <= onnx::kMostInlineBytes) {
      bytes_ = onnx::serialise(model);
      return parser.parse(bytes_.data(), bytes_.size());
    }
    for (std::random_device random; folder_.empty();) {
      const fs::path candidate = fs::temp_directory_path() / fmt::format("cupola-{:x}{:x}", random(), random());
      if (fs::create_directory(candidate)) folder_ = candidate;
    }
    onnx::save(model, folder_ / "model.onnx");
    return parser.parseFromFile(to_utf8(folder_ / "model.onnx").c_str(), 0);
  }

 private:
  std::string bytes_;
  fs::path folder_;
};

// The DLA of TensorRT 10 takes its types from a flag. Everything else has the model's own.
#if NV_TENSORRT_MAJOR == 10
nvinfer1::NetworkDefinitionCreationFlags network_flags(const BuildOptions& options) {
  return options.dla_core ? 0 : 1U << static_cast<uint32_t>(nvinfer1::NetworkDefinitionCreationFlag::kSTRONGLY_TYPED);
}
#else
nvinfer1::NetworkDefinitionCreationFlags network_flags(const BuildOptions& /*options*/) { return 0; }
#endif

// A size that TensorRT refuses is only logged, and so is read back.
void limit_pool(nvinfer1::IBuilderConfig& config, MemoryPoolType pool, size_t bytes, std::string_view setting) {
  if (bytes == 0) return;
  config.setMemoryPoolLimit(pool, bytes);
  require(pool == MemoryPoolType::kWORKSPACE || config.getMemoryPoolLimit(pool) == bytes,
          fmt::format("take {} for {}", bytes, setting), ErrorKind::InvalidArgument);
}

void configure(nvinfer1::IBuilderConfig& config, const nvinfer1::IBuilder& builder, const BuildOptions& options) {
  if (!options.tf32) config.clearFlag(BuilderFlag::kTF32);
  if (options.sparse_weights) config.setFlag(BuilderFlag::kSPARSE_WEIGHTS);
  if (options.hardware_compatible) {
    config.setHardwareCompatibilityLevel(nvinfer1::HardwareCompatibilityLevel::kAMPERE_PLUS);
  }
  if (options.max_aux_streams) config.setMaxAuxStreams(*options.max_aux_streams);
  config.setBuilderOptimizationLevel(options.optimization_level);
  config.setAvgTimingIterations(options.timings);
  limit_pool(config, MemoryPoolType::kWORKSPACE, options.workspace_bytes, "workspace_size");
  if (!options.dla_core) return;

  require_dla_core(*options.dla_core, builder.getNbDLACores());
  config.setDefaultDeviceType(nvinfer1::DeviceType::kDLA);
  config.setDLACore(*options.dla_core);
#if NV_TENSORRT_MAJOR == 10
  config.setFlag(BuilderFlag{0});  // kFP16, whose name is deprecated from 10.12
#endif
  if (options.allow_gpu_fallback) config.setFlag(BuilderFlag::kGPU_FALLBACK);
  limit_pool(config, MemoryPoolType::kDLA_MANAGED_SRAM, options.dla_sram_bytes, "dla_sram_size");
  limit_pool(config, MemoryPoolType::kDLA_LOCAL_DRAM, options.dla_local_dram_bytes, "dla_local_dram_size");
  limit_pool(config, MemoryPoolType::kDLA_GLOBAL_DRAM, options.dla_global_dram_bytes, "dla_global_dram_size");
}

void add_ranges(nvinfer1::IBuilderConfig& config, nvinfer1::IBuilder& builder, const BuildOptions& options) {
  if (options.ranges.empty()) return;
  nvinfer1::IOptimizationProfile* profile = builder.createOptimizationProfile();  // the builder owns it
  require(profile != nullptr, "make an optimisation profile");
  for (const auto& [name, range] : options.ranges) {
    using enum nvinfer1::OptProfileSelector;
    require(profile->setDimensions(name.c_str(), kMIN, to_dims(range.min)) &&
                profile->setDimensions(name.c_str(), kOPT, to_dims(range.opt)) &&
                profile->setDimensions(name.c_str(), kMAX, to_dims(range.max)),
            fmt::format("take the range of input '{}'", name), ErrorKind::InvalidArgument);
  }
  require(config.addOptimizationProfile(profile) >= 0, "take the ranges of the inputs", ErrorKind::InvalidArgument);
}

std::string errors_of(const nvonnxparser::IParser& parser) {
  std::string text;
  for (int i = 0; i < parser.getNbErrors(); ++i) {
    if (const nvonnxparser::IParserError* error = parser.getError(i)) text.append("\n  ").append(error->desc());
  }
  return text;
}

}  // namespace

// Each object is declared after those that must outlive it. The parser owns the network's weights.
std::string build_plan(const onnx::Model& model, const BuildOptions& options, int gpu) {
  const auto make_builder = CUPOLA_TENSORRT_FUNCTION(library(), createInferBuilder_INTERNAL);
  const auto make_parser = CUPOLA_TENSORRT_FUNCTION(companion("nvonnxparser"), createNvOnnxParser_INTERNAL);
  const cuda::SetupScope scope(cuda::primary_context(gpu));
  register_standard_plugins();
  nvinfer1::ILogger* logger = &Logger::instance();
  Logger::instance().take_errors();

  Monitor monitor(options);
  Source source;
  const auto builder = owned(static_cast<nvinfer1::IBuilder*>(make_builder(logger, NV_TENSORRT_VERSION)), "start");
  const auto network = owned(builder->createNetworkV2(network_flags(options)), "make a network");
  const auto parser =
      owned(static_cast<nvonnxparser::IParser*>(make_parser(network.get(), logger, NV_ONNX_PARSER_VERSION)),
            "start its ONNX parser");
  const auto config = owned(builder->createBuilderConfig(), "make a configuration");
  configure(*config, *builder, options);
  add_ranges(*config, *builder, options);
  config->setProgressMonitor(&monitor);
  if (!source.parse(model, *parser))
    fail(ErrorKind::Unsupported, "TensorRT could not read the model{}", errors_of(*parser));

  constexpr nvinfer1::TensorFormats kRowMajor = 1U << static_cast<uint32_t>(nvinfer1::TensorFormat::kLINEAR);
  for (int i = 0; i < network->getNbInputs(); ++i) network->getInput(i)->setAllowedFormats(kRowMajor);
  for (int i = 0; i < network->getNbOutputs(); ++i) network->getOutput(i)->setAllowedFormats(kRowMajor);
  const std::unique_ptr<nvinfer1::IHostMemory> plan(builder->buildSerializedNetwork(*network, *config));
  monitor.rethrow();
  require(plan != nullptr, "build the engine", ErrorKind::Unsupported);
  return {static_cast<const char*>(plan->data()), plan->size()};
}

}  // namespace cupola::tensorrt

#else

std::string cupola::tensorrt::build_plan(const onnx::Model& /*model*/, const BuildOptions& /*options*/, int /*gpu*/) {
  library();  // throws
  return {};
}

#endif
