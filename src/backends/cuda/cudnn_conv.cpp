// Convolution on cuDNN's precompiled engines. Those that it compiles take too long to build, at every load.
#include <numeric>

#include "backends/cuda/cudnn_plan.hpp"
#include "backends/cuda/library_kernel.hpp"
#include "backends/cuda/memo.hpp"

namespace cupola::cuda {
namespace {

constexpr int kEngines = 3;
constexpr size_t kRememberedSizes = 64;

// A dense tensor whose channels are last in memory. cuDNN lists them second.
CudnnTensor channels_last(const std::vector<int64_t>& shape, cudnnDataType_t type) {
  std::vector<int> order(shape.size());
  std::iota(order.begin() + 1, order.end(), 0);
  order[1] = static_cast<int>(shape.size()) - 1;
  return dense_cudnn_tensor(shape, type).permuted(order);
}

class CudnnConvKernel final : public LibraryKernel {
 public:
  // Without a `fused` epilogue, a generated kernel finishes the product.
  CudnnConvKernel(const Problem& problem, const ConvCore& core, const std::optional<SimpleEpilogue>& fused, int hand)
      : LibraryKernel(problem),
        core_(core),
        x_(stage_input(core.x, core.x.is_dense())),
        weight_(stage_input(core.weight, core.weight.is_dense())),
        epilogue_(fused ? *fused : stage_product(problem)),
        filter_{.may_use_tensor_cores = dtype() != DType::F32 || core.allow_tf32,
                .must_keep_nan = epilogue_.relu,
                .most_scratch = kMostLibraryScratch,
                .hand = hand,
                .hands = kEngines} {}

  // Null where this tactic's share of the engines has none for these sizes.
  std::shared_ptr<const CudnnPlan> own_plan(Sizes sizes) const { return cached_plan(sizes, filter_, own_plans_); }

 private:
  using Plans = Memo<std::vector<int64_t>, std::shared_ptr<const CudnnPlan>>;

  CudnnGraph make_graph(Sizes sizes) const {
    const ConvAttr& attr = core_.attr;
    CudnnDescriptor window(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    window.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
        .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
        .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, static_cast<int64_t>(attr.stride.size()))
        .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, attr.pad_before)
        .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, attr.pad_after)
        .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, attr.dilation)
        .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, attr.stride)
        .finalize();

    CudnnGraph graph;
    const cudnnDataType_t type = cudnn_type(dtype());
    const std::vector<int64_t> shape = evaluate(core_.output, sizes);
    const auto partial = [&] { return graph.between(channels_last(shape, CUDNN_DATA_FLOAT)); };
    // cuDNN works out the number of groups from the channels of these two.
    const CudnnDescriptor x = graph.in_memory(channels_last(evaluate(x_.shape, sizes), type));
    const CudnnDescriptor weight = graph.in_memory(channels_last(evaluate(weight_.shape, sizes), type));
    const CudnnDescriptor output = graph.in_memory(channels_last(shape, type));
    const CudnnDescriptor product = epilogue_.is_plain() ? output : partial();
    graph.add(CudnnDescriptor(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, x)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, weight)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, product)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, window)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, 1.0F)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, 0.0F));
    if (epilogue_.is_plain()) return graph;

    // The precompiled engines know one pattern: residual, bias, activation. A residual scaled by zero is not read.
    std::vector<int64_t> bias_shape(shape.size(), 1);
    bias_shape.back() = shape.back();
    const CudnnDescriptor residual = graph.in_memory(channels_last(shape, type));
    const CudnnDescriptor bias = graph.in_memory(channels_last(bias_shape, type));
    CudnnDescriptor sum =
        graph.pointwise({.mode = CUDNN_POINTWISE_ADD, .second_scale = epilogue_.residual ? 1.0F : 0.0F},
                        {product, residual}, partial());
    sum = graph.pointwise({CUDNN_POINTWISE_ADD}, {sum, bias}, epilogue_.relu ? partial() : output);
    if (epilogue_.relu) graph.pointwise({CUDNN_POINTWISE_RELU_FWD}, {sum}, output);
    return graph;
  }

  std::shared_ptr<const CudnnPlan> cached_plan(Sizes sizes, const EngineFilter& filter, Plans& plans) const {
    Shape key = x_.shape;
    key.insert(key.end(), weight_.shape.begin(), weight_.shape.end());
    return *plans.get(evaluate(key, sizes), [&] { return CudnnPlan::find(gpu().ordinal, make_graph(sizes), filter); });
  }

  // A size that was not tuned for must still run, so there any engine will do.
  std::shared_ptr<const CudnnPlan> plan_for(Sizes sizes) const {
    if (auto plan = own_plan(sizes)) return plan;
    if (auto plan = cached_plan(sizes, {.may_use_tensor_cores = filter_.may_use_tensor_cores}, other_plans_))
      return plan;
    const std::vector<int64_t> extents = evaluate(x_.shape, sizes);
    const Shape shape(extents.begin(), extents.end());
    fail(ErrorKind::Unsupported, "cuDNN has no engine for a convolution of {} in {}", to_string(std::span(shape)),
         name_of(dtype()));
  }

  size_t scratch_bytes(Sizes sizes) const override { return plan_for(sizes)->scratch_bytes(); }

  void run(const Call& call, CUstream stream) const override {
    std::vector<void*> addresses = {address(x_, call), address(weight_, call), address(epilogue_.output, call)};
    if (epilogue_.bias) {
      addresses.push_back(address(epilogue_.residual ? *epilogue_.residual : epilogue_.output, call));
      addresses.push_back(address(*epilogue_.bias, call));
    }
    plan_for(call.sizes)->run(addresses, call.workspace, stream);
  }

  ConvCore core_;
  Operand x_, weight_;
  SimpleEpilogue epilogue_;
  EngineFilter filter_;
  mutable Plans own_plans_{kRememberedSizes};
  mutable Plans other_plans_{kRememberedSizes};
};

// With dynamic sizes only a plain convolution is sure to have an engine at every size.
std::optional<SimpleEpilogue> fusable_epilogue(const Group& group, const ConvCore& core) {
  const std::optional<SimpleEpilogue> simple = match_simple_epilogue(group);
  if (!simple || !simple->output.is_dense()) return std::nullopt;
  if (simple->is_plain()) return simple;
  const bool fits = simple->bias && (!simple->residual || simple->residual->is_dense()) && is_static(core.x);
  return fits ? simple : std::nullopt;
}

}  // namespace

void add_cudnn_conv_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  const auto* core = std::get_if<ConvCore>(&problem.group.core);
  if (core == nullptr || problem.gpu.ordinal < 0 || !library_dtype(problem.group)) return;
  if (is_empty(problem.group, problem.hints) || evaluate(element_count(core->x.shape), problem.hints) <= 0) return;
  const auto add = [&](const std::optional<SimpleEpilogue>& fused) {
    for (int hand = 0; hand < kEngines; ++hand) {
      const auto build = [problem, core, fused, hand]() -> std::shared_ptr<const Kernel> {
        cudnn();  // before anything is compiled for it
        const auto kernel = std::make_shared<CudnnConvKernel>(problem, *core, fused, hand);
        return kernel->own_plan(problem.hints) ? kernel : nullptr;
      };
      tactics.push_back({fmt::format("cudnn_conv_{}_{}", fused ? "fused" : "product", hand), build});
    }
  };
  const std::optional<SimpleEpilogue> fused = fusable_epilogue(problem.group, *core);
  if (fused) add(fused);
  if (!fused || !fused->is_plain()) add(std::nullopt);
}

}  // namespace cupola::cuda
