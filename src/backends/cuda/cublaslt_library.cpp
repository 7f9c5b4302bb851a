#include "backends/cuda/cublaslt_library.hpp"

#include "backends/cuda/driver.hpp"
#include "backends/cuda/memo.hpp"
#include "platform/system.hpp"

namespace cupola::cuda {
namespace {

CublasLt open_cublaslt() {
  const SharedLibrary library = open_library(cublaslt_spec(), search_folders());
  CublasLt api;
  CUPOLA_CUBLASLT_FUNCTIONS(CUPOLA_FIND_FUNCTION)
  api.info = {dotted_version(api.cublasLtGetVersion()), to_utf8(library.path())};
  return api;
}

}  // namespace

const Opened<CublasLt>& opened_cublaslt() {
  static const auto& opened = *new Opened<CublasLt>(open_cublaslt);
  return opened;
}

void check(cublasStatus_t status, std::string_view what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const bool declined = status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH;
  fail(declined ? ErrorKind::Unsupported : ErrorKind::Device, "{} failed: {}", what,
       cublaslt().cublasLtGetStatusString(status));
}

cublasLtHandle_t cublaslt_handle(int ordinal) {
  static auto& handles = *new Memo<int, cublasLtHandle_t>;
  return *handles.get(ordinal, [&] {
    const SetupScope scope(primary_context(ordinal));
    cublasLtHandle_t handle = nullptr;
    CUPOLA_CUBLASLT(cublasLtCreate, &handle);
    return handle;
  });
}

}  // namespace cupola::cuda
