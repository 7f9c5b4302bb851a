// Attention on cuDNN, which compiles a kernel for each shape. So it is offered only for large work at static sizes.
// Masks are left to our own kernels: cuDNN does not promise zeros for a row that is masked out whole.
#include <algorithm>
#include <limits>

#include "backends/cuda/cudnn_plan.hpp"
#include "backends/cuda/library_kernel.hpp"

namespace cupola::cuda {
namespace {

constexpr double kLeastOperations = 1e9;
constexpr int64_t kMostHeadSize = 256;
constexpr int64_t kAlignedElements = kLibraryAlignment / 2;
// Older versions have known faults in these kernels.
constexpr size_t kOldestVersion = 91002;
// From this version attention is one operation, though with no causal mask.
constexpr size_t kSingleOperationVersion = 91301;

// Ours are [batch, position, head, feature].
constexpr std::array kHeadsFirst = {0, 2, 1, 3};
constexpr std::array kHeadsThenFeatures = {0, 2, 3, 1};

bool has_aligned_rows(const Operand& operand) {
  for (size_t axis = 0; axis < 3; ++axis) {
    const int64_t stride = operand.strides[axis].constant();
    if (operand.shape[axis] != 1 && (stride == 0 || stride % kAlignedElements != 0)) return false;
  }
  return true;
}

void add_matmul(CudnnGraph& graph, const CudnnDescriptor& a, const CudnnDescriptor& b, const CudnnDescriptor& result) {
  CudnnDescriptor matmul(CUDNN_BACKEND_MATMUL_DESCRIPTOR);
  matmul.set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT).finalize();
  graph.add(CudnnDescriptor(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
                .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a)
                .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b)
                .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, result)
                .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, matmul));
}

CudnnDescriptor add_reduction(CudnnGraph& graph, cudnnReduceTensorOp_t op, const CudnnDescriptor& x,
                              CudnnDescriptor result) {
  CudnnDescriptor reduction(CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
  reduction.set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, op)
      .finalize();
  graph.add(CudnnDescriptor(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
                .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, reduction)
                .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x)
                .set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, result));
  return result;
}

class CudnnAttentionKernel final : public LibraryKernel {
 public:
  CudnnAttentionKernel(const Problem& problem, const AttentionCore& core)
      : LibraryKernel(problem),
        q_(stage_input(core.q, has_aligned_rows(core.q))),
        k_(stage_input(core.k, has_aligned_rows(core.k))),
        v_(stage_input(core.v, has_aligned_rows(core.v))),
        result_(stage_result(core.result)),
        attr_(core.attr),
        plan_(
            CudnnPlan::find(gpu().ordinal, make_graph(), {.may_compile = true, .most_scratch = kMostLibraryScratch})) {}

  bool has_plan() const { return plan_ != nullptr; }

 private:
  struct Ports {
    CudnnDescriptor q, k, v, result, scale;
  };

  CudnnGraph make_graph() const {
    const bool single =
        CUDNN_VERSION >= kSingleOperationVersion && cudnn().version >= kSingleOperationVersion && !attr_.causal;
    CudnnGraph graph;
    const auto port = [&](const Operand& operand, std::span<const int> order) {
      const CudnnTensor tensor =
          cudnn_tensor(evaluate(operand.shape, {}), evaluate(operand.strides, {}), cudnn_type(dtype()));
      return graph.in_memory(tensor.permuted(order));
    };
    const Ports ports{port(q_, kHeadsFirst), port(k_, single ? kHeadsFirst : kHeadsThenFeatures), port(v_, kHeadsFirst),
                      port(result_, kHeadsFirst), graph.host_float(4)};
    if (single) {
      add_single_operation(graph, ports);
    } else {
      add_spelled_out(graph, ports);
    }
    return graph;
  }

  static void add_single_operation([[maybe_unused]] CudnnGraph& graph, [[maybe_unused]] const Ports& ports) {
#if CUDNN_VERSION >= 91301
    graph.add(CudnnDescriptor(CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR)
                  .set(CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, ports.q)
                  .set(CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, ports.k)
                  .set(CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, ports.v)
                  .set(CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, ports.result)
                  .set(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, ports.scale));
#endif
  }

  // cuDNN recognises this exact chain of operations, the unused log of the row sums included.
  void add_spelled_out(CudnnGraph& graph, const Ports& ports) const {
    const auto between = [&](int64_t keys, cudnnDataType_t type) {
      return graph.between(
          dense_cudnn_tensor({q_.shape[0].constant(), q_.shape[2].constant(), q_.shape[1].constant(), keys}, type));
    };
    const auto matrix = [&](cudnnDataType_t type = CUDNN_DATA_FLOAT) { return between(k_.shape[1].constant(), type); };
    const auto column = [&] { return between(1, CUDNN_DATA_FLOAT); };

    CudnnDescriptor scores = matrix();
    add_matmul(graph, ports.q, ports.k, scores);
    scores = graph.pointwise({CUDNN_POINTWISE_MUL}, {scores, ports.scale}, matrix());
    if (attr_.causal) {
      const auto position = [&](int64_t axis) {
        return graph.pointwise({.mode = CUDNN_POINTWISE_GEN_INDEX, .axis = axis}, {scores}, matrix(CUDNN_DATA_INT32));
      };
      const CudnnDescriptor seen = graph.pointwise({CUDNN_POINTWISE_CMP_GE, CUDNN_DATA_BOOLEAN},
                                                   {position(2), position(3)}, matrix(CUDNN_DATA_BOOLEAN));
      scores = graph.pointwise({CUDNN_POINTWISE_BINARY_SELECT}, {scores, graph.host_float(4), seen}, matrix());
    }
    const CudnnDescriptor highest = add_reduction(graph, CUDNN_REDUCE_TENSOR_MAX, scores, column());
    const CudnnDescriptor shifted = graph.pointwise({CUDNN_POINTWISE_SUB}, {scores, highest}, matrix());
    const CudnnDescriptor powers = graph.pointwise({CUDNN_POINTWISE_EXP}, {shifted}, matrix());
    const CudnnDescriptor total = add_reduction(graph, CUDNN_REDUCE_TENSOR_ADD, powers, column());
    const CudnnDescriptor log_total = graph.pointwise({CUDNN_POINTWISE_LOG}, {total}, column());
    graph.pointwise({CUDNN_POINTWISE_ADD}, {highest, log_total}, column());
    const CudnnDescriptor weights =
        graph.pointwise({CUDNN_POINTWISE_DIV}, {powers, total}, matrix(cudnn_type(dtype())));
    add_matmul(graph, weights, ports.v, ports.result);
  }

  size_t scratch_bytes(Sizes /*sizes*/) const override { return plan_->scratch_bytes(); }

  void run(const Call& call, CUstream stream) const override {
    alignas(kLibraryAlignment) auto scale = static_cast<float>(attr_.scale);
    alignas(kLibraryAlignment) float unseen = -std::numeric_limits<float>::infinity();
    std::vector<void*> addresses = {address(q_, call), address(k_, call), address(v_, call), address(result_, call),
                                    &scale};
    if (attr_.causal) addresses.push_back(&unseen);
    plan_->run(addresses, call.workspace, stream);
  }

  Operand q_, k_, v_, result_;
  AttentionAttr attr_;
  std::shared_ptr<const CudnnPlan> plan_;
};

bool applies(const Problem& problem, const AttentionCore& core) {
  const std::optional<DType> dtype = library_dtype(problem.group);
  if (problem.gpu.ordinal < 0 || problem.gpu.arch < 80 || !dtype || !is_half(*dtype) || core.mask) return false;
  if (!std::ranges::all_of(operands_of(problem.group.core),
                           [](const Operand* operand) { return is_static(*operand); })) {
    return false;
  }
  for (const int64_t size : {core.q.shape[3].constant(), core.v.shape[3].constant()}) {
    if (size == 0 || size > kMostHeadSize || size % kAlignedElements != 0) return false;
  }
  const int64_t keys = core.k.shape[1].constant();
  const int64_t per_key = 2 * (element_count(core.q.shape) + element_count(core.result.shape)).constant();
  // Fused kernels may find a row's highest score before they scale, which holds only for a positive scale.
  return core.attr.scale > 0 && keys > 1 &&
         static_cast<double>(per_key) * static_cast<double>(keys) >= kLeastOperations;
}

}  // namespace

void add_cudnn_attention_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  const auto* core = std::get_if<AttentionCore>(&problem.group.core);
  if (core == nullptr || !applies(problem, *core)) return;
  tactics.push_back({"cudnn_attention", [problem, core]() -> std::shared_ptr<const Kernel> {
                       if (cudnn().version < kOldestVersion) return nullptr;
                       const auto kernel = std::make_shared<CudnnAttentionKernel>(problem, *core);
                       return kernel->has_plan() ? kernel : nullptr;
                     }});
}

}  // namespace cupola::cuda
