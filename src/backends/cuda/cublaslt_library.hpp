// cuBLASLt, opened when a tactic first needs it.
#pragma once

#include <cublasLt.h>

#include <string_view>

#include "backends/cuda/libraries.hpp"

namespace cupola::cuda {

#define CUPOLA_CUBLASLT_FUNCTIONS(X)      \
  X(cublasLtGetVersion)                   \
  X(cublasLtGetStatusString)              \
  X(cublasLtCreate)                       \
  X(cublasLtMatmulDescCreate)             \
  X(cublasLtMatmulDescDestroy)            \
  X(cublasLtMatmulDescSetAttribute)       \
  X(cublasLtMatrixLayoutCreate)           \
  X(cublasLtMatrixLayoutDestroy)          \
  X(cublasLtMatrixLayoutSetAttribute)     \
  X(cublasLtMatmulPreferenceCreate)       \
  X(cublasLtMatmulPreferenceDestroy)      \
  X(cublasLtMatmulPreferenceSetAttribute) \
  X(cublasLtMatmulAlgoGetHeuristic)       \
  X(cublasLtMatmul)

struct CublasLt {
  CUPOLA_CUBLASLT_FUNCTIONS(CUPOLA_DECLARE_FUNCTION)
  LibraryInfo info;
};

const Opened<CublasLt>& opened_cublaslt();
// Throws Unavailable where it cannot be opened.
inline const CublasLt& cublaslt() { return opened_cublaslt().get(); }

// Throws Unsupported where the library declines, and Device where it fails.
void check(cublasStatus_t status, std::string_view what);
#define CUPOLA_CUBLASLT(name, ...) ::cupola::cuda::check(::cupola::cuda::cublaslt().name(__VA_ARGS__), #name)

// One for each device, which threads may share. It is kept until the process ends.
cublasLtHandle_t cublaslt_handle(int ordinal);

}  // namespace cupola::cuda
