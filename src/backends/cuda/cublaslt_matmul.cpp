// MatMul on cuBLASLt. The library is column-major, so it computes the transposed product: its A is our b.
#include <algorithm>
#include <bit>

#include "backends/cuda/cublaslt_library.hpp"
#include "backends/cuda/driver.hpp"
#include "backends/cuda/library_kernel.hpp"
#include "backends/cuda/memo.hpp"
#include "backends/cuda/template_kernel.hpp"

namespace cupola::cuda {
namespace {

constexpr int kAlgorithms = 3;
constexpr size_t kRememberedSizes = 256;

template <class Object>
using Descriptor = std::unique_ptr<Object, cublasStatus_t (*)(Object*)>;
using Layout = Descriptor<cublasLtMatrixLayoutOpaque_t>;

// How an operand of [batch, outer, depth] lies in memory.
struct Storage {
  bool depth_first;  // neighbours along the depth are neighbours in memory
  Expr leading;      // the stride along the other axis
};

// None where rows overlap or repeat.
std::optional<Storage> storage_of(const Operand& operand) {
  for (const bool depth_first : {true, false}) {
    const size_t fast = depth_first ? 2 : 1;
    const size_t slow = depth_first ? 1 : 2;
    if (operand.shape[fast] != 1 && operand.strides[fast] != 1) continue;
    if (operand.shape[slow] == 1) return Storage{depth_first, operand.shape[fast]};
    if (operand.strides[slow] == operand.shape[fast] ||
        provably_less_equal(operand.shape[fast], operand.strides[slow])) {
      return Storage{depth_first, operand.strides[slow]};
    }
  }
  return std::nullopt;
}

cudaDataType_t data_type(DType dtype) {
  switch (dtype) {
    case DType::I8: return CUDA_R_8I;
    case DType::I32: return CUDA_R_32I;
    case DType::F8E4M3: return CUDA_R_8F_E4M3;
    case DType::F16: return CUDA_R_16F;
    case DType::BF16: return CUDA_R_16BF;
    default: return CUDA_R_32F;
  }
}

class CublasLtKernel final : public LibraryKernel {
 public:
  // Without a `fused` epilogue, a generated kernel finishes the product.
  CublasLtKernel(const Problem& problem, const MatMulCore& core, const std::optional<SimpleEpilogue>& fused, int rank)
      : LibraryKernel(problem),
        handle_(cublaslt_handle(problem.gpu.ordinal)),
        context_(primary_context(problem.gpu.ordinal)),
        batch_(core.a.shape[0]),
        a_(stage(core.a)),
        b_(stage(core.b)),
        epilogue_(fused ? *fused : stage_product(problem)),
        tf32_(core.allow_tf32 && dtype() == DType::F32),
        rank_(rank) {}

  bool has_own_algorithm(Sizes sizes) const { return has_depth(sizes) ? choose(sizes)->rank == rank_ : rank_ == 0; }

 private:
  struct Description {
    Descriptor<cublasLtMatmulDescOpaque_t> operation;
    Layout a, b, c, d;  // the library's names
  };
  struct Choice {
    cublasLtMatmulHeuristicResult_t result;
    int rank;
  };

  Operand stage(Operand operand) {
    if (operand.strides[0] == 0) operand.shape[0] = 1;  // a matrix that the batch shares is copied once
    return stage_input(operand, storage_of(operand).has_value());
  }

  bool has_depth(Sizes sizes) const { return evaluate(a_.shape[2], sizes) > 0; }

  Layout make_layout(DType dtype, const Expr& rows, const Expr& columns, const Expr& leading, const Expr& batch_stride,
                     Sizes sizes) const {
    cublasLtMatrixLayout_t made = nullptr;
    CUPOLA_CUBLASLT(cublasLtMatrixLayoutCreate, &made, data_type(dtype), evaluate(rows, sizes),
                    evaluate(columns, sizes), evaluate(leading, sizes));
    Layout layout(made, cublaslt().cublasLtMatrixLayoutDestroy);
    const auto batch = static_cast<int32_t>(evaluate(batch_, sizes));
    if (batch > 1) {
      const int64_t stride = evaluate(batch_stride, sizes);
      CUPOLA_CUBLASLT(cublasLtMatrixLayoutSetAttribute, made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof batch);
      CUPOLA_CUBLASLT(cublasLtMatrixLayoutSetAttribute, made, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride,
                      sizeof stride);
    }
    return layout;
  }

  Layout input_layout(const Operand& operand, const Storage& storage, Sizes sizes) const {
    return make_layout(dtype(), operand.shape[storage.depth_first ? 2 : 1], operand.shape[storage.depth_first ? 1 : 2],
                       storage.leading, operand.strides[0], sizes);
  }

  Layout output_layout(const Operand& matrix, Sizes sizes) const {
    const Expr& leading = matrix.shape[0] == 1 ? matrix.shape[1] : matrix.strides[0];
    return make_layout(dtype_of(matrix), b_.shape[1], a_.shape[1], leading, leading * a_.shape[1], sizes);
  }

  Description describe_call(Sizes sizes, const void* bias) const {
    cublasLtMatmulDesc_t made = nullptr;
    const bool integers = is_integer(dtype());
    const cublasComputeType_t floats = tf32_ ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    CUPOLA_CUBLASLT(cublasLtMatmulDescCreate, &made, integers ? CUBLAS_COMPUTE_32I : floats,
                    integers ? CUDA_R_32I : CUDA_R_32F);
    Descriptor<cublasLtMatmulDescOpaque_t> operation(made, cublaslt().cublasLtMatmulDescDestroy);
    const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
      CUPOLA_CUBLASLT(cublasLtMatmulDescSetAttribute, made, attribute, &value, sizeof value);
    };
    const Storage a = storage_of(a_).value();
    const Storage b = storage_of(b_).value();
    set(CUBLASLT_MATMUL_DESC_TRANSA, int32_t{b.depth_first ? CUBLAS_OP_T : CUBLAS_OP_N});
    set(CUBLASLT_MATMUL_DESC_TRANSB, int32_t{a.depth_first ? CUBLAS_OP_N : CUBLAS_OP_T});
    if (epilogue_.bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_.relu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    } else if (epilogue_.relu) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_RELU);
    }
    return {std::move(operation), input_layout(b_, b, sizes), input_layout(a_, a, sizes),
            output_layout(epilogue_.residual.value_or(epilogue_.output), sizes),
            output_layout(epilogue_.output, sizes)};
  }

  Choice ask_heuristic(Sizes sizes) const {
    const SetupScope scope(context_);
    cublasLtMatmulPreference_t made = nullptr;
    CUPOLA_CUBLASLT(cublasLtMatmulPreferenceCreate, &made);
    const Descriptor<cublasLtMatmulPreferenceOpaque_t> preference(made, cublaslt().cublasLtMatmulPreferenceDestroy);
    const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      CUPOLA_CUBLASLT(cublasLtMatmulPreferenceSetAttribute, made, attribute, &value, sizeof value);
    };
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kMostLibraryScratch});
    // The other ways to split the depth add the parts in the output's precision.
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto attribute :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      set(attribute, uint32_t{kLibraryAlignment});
    }
    // The heuristic reads nothing of the bias but its address's alignment.
    const Description call = describe_call(sizes, to_pointer(kLibraryAlignment));
    std::array<cublasLtMatmulHeuristicResult_t, kAlgorithms> results{};
    int count = 0;
    CUPOLA_CUBLASLT(cublasLtMatmulAlgoGetHeuristic, handle_, call.operation.get(), call.a.get(), call.b.get(),
                    call.c.get(), call.d.get(), made, rank_ + 1, results.data(), &count);
    while (count > 0 && results[count - 1].state != CUBLAS_STATUS_SUCCESS) --count;
    if (count == 0) {
      fail(ErrorKind::Unsupported, "cuBLASLt has no algorithm for {} x {} x {} x {} in {}", evaluate(batch_, sizes),
           evaluate(a_.shape[1], sizes), evaluate(b_.shape[1], sizes), evaluate(a_.shape[2], sizes), name_of(dtype()));
    }
    return {results[count - 1], count - 1};
  }

  // At another size than the one tuned for, the same place in the heuristic's order is taken, or the last that there
  // is.
  std::shared_ptr<const Choice> choose(Sizes sizes) const {
    return choices_.get(evaluate(dimensions_, sizes), [&] { return ask_heuristic(sizes); });
  }

  // Everything that the descriptors depend on.
  Shape list_dimensions() const {
    Shape all = {batch_};
    for (const Operand& operand : {a_, b_, epilogue_.output, epilogue_.residual.value_or(Operand{})}) {
      all.insert(all.end(), operand.shape.begin(), operand.shape.end());
      all.insert(all.end(), operand.strides.begin(), operand.strides.end());
    }
    return all;
  }

  size_t scratch_bytes(Sizes sizes) const override {
    return has_depth(sizes) ? choose(sizes)->result.workspaceSize : 0;
  }

  void run(const Call& call, CUstream stream) const override {
    void* output = address(epilogue_.output, call);
    if (!has_depth(call.sizes)) {  // only ever with a product of our own, which is dense
      const size_t bytes =
          evaluate(element_count(epilogue_.output.shape), call.sizes) * size_of(dtype_of(epilogue_.output));
      CUPOLA_CU(cuMemsetD8Async, to_address(output), 0, bytes, stream);
      return;
    }
    const std::shared_ptr<const Choice> choice = choose(call.sizes);
    const Description described = describe_call(call.sizes, epilogue_.bias ? address(*epilogue_.bias, call) : nullptr);
    const float alpha = is_integer(dtype()) ? std::bit_cast<float>(1) : 1;  // read as the sums' type
    const float beta = epilogue_.residual ? 1 : 0;
    const size_t scratch = choice->result.workspaceSize;
    CUPOLA_CUBLASLT(cublasLtMatmul, handle_, described.operation.get(), &alpha, address(b_, call), described.a.get(),
                    address(a_, call), described.b.get(), &beta,
                    epilogue_.residual ? address(*epilogue_.residual, call) : output, described.c.get(), output,
                    described.d.get(), &choice->result.algo, scratch > 0 ? call.workspace : nullptr, scratch, stream);
  }

  cublasLtHandle_t handle_;
  CUcontext context_;
  Expr batch_;
  Operand a_, b_;
  SimpleEpilogue epilogue_;
  bool tf32_;
  int rank_;
  Shape dimensions_ = list_dimensions();
  mutable Memo<std::vector<int64_t>, Choice> choices_{kRememberedSizes};
};

}  // namespace

void add_cublaslt_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  const auto* core = std::get_if<MatMulCore>(&problem.group.core);
  if (core == nullptr || problem.gpu.ordinal < 0 || !library_dtype(problem.group)) return;
  const bool aligned =
      splits_into_vectors(core->a, 16) && splits_into_vectors(core->b, 16) && exact_div(core->b.shape[1], 4);
  if (is_narrow(problem.group) && !aligned) return;
  const auto add = [&](const std::optional<SimpleEpilogue>& fused, int count) {
    for (int rank = 0; rank < count; ++rank) {
      const auto build = [problem, core, fused, rank]() -> std::shared_ptr<const Kernel> {
        const auto kernel = std::make_shared<CublasLtKernel>(problem, *core, fused, rank);
        return is_empty(problem.group, problem.hints) || kernel->has_own_algorithm(problem.hints) ? kernel : nullptr;
      };
      tactics.push_back({fmt::format("cublaslt_{}_{}", fused ? "fused" : "product", rank), build});
    }
  };
  const bool always_has_depth = core->a.shape[2].range().min > 0;
  const std::optional<SimpleEpilogue> fused = always_has_depth ? match_simple_epilogue(problem.group) : std::nullopt;
  if (fused) add(fused, kAlgorithms);
  if (!fused || !fused->is_plain()) add(std::nullopt, fused ? 1 : kAlgorithms);
}

}  // namespace cupola::cuda
