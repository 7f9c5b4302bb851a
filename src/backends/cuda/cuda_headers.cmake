# Sets CUPOLA_CUDA_INCLUDE_DIRS. CUDA_ROOT and CUDNN_ROOT, as CMake or environment variables, are searched first.
include("${CMAKE_CURRENT_LIST_DIR}/../../../cmake/CupolaSearch.cmake")

# cuDNN comes first, since a toolkit may hold another copy.
set(CUPOLA_CUDA_INCLUDE_DIRS "")
cupola_header_folders(folders CUDNN_ROOT CUDA_ROOT CUDAToolkit_ROOT CUDA_HOME CUDA_PATH)
cupola_require_headers(CUPOLA_CUDA_INCLUDE_DIRS "${folders}"
                       "It is part of cuDNN 9. Set CUDNN_ROOT, or run: pip install nvidia-cudnn-cu13" cudnn_graph.h)

cupola_header_folders(folders CUDA_ROOT CUDAToolkit_ROOT CUDA_HOME CUDA_PATH CUDNN_ROOT)
string(CONCAT remedy "It is part of CUDA 12.4 or newer. Set CUDA_ROOT, or run: pip install nvidia-cuda-runtime "
                     "nvidia-cuda-nvrtc nvidia-cuda-crt nvidia-cuda-cccl nvidia-cublas")
foreach(folder IN LISTS folders)
  if(EXISTS "${folder}/cuda.h")
    file(STRINGS "${folder}/cuda.h" version REGEX "^#define CUDA_VERSION ")
    string(REGEX MATCH "[0-9]+" version "${version}")
    if(version LESS 12040)
      list(REMOVE_ITEM folders "${folder}")
      string(APPEND remedy "\nPassed over, as too old: ${folder}")
    endif()
  endif()
endforeach()

# Each header comes from a different package. The last two are included by those of cuBLASLt and cuDNN.
cupola_require_headers(CUPOLA_CUDA_INCLUDE_DIRS "${folders}" "${remedy}"
                       cudaTypedefs.h nvrtc.h cublasLt.h crt/host_defines.h nv/target)
