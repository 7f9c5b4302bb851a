# Sets CUPOLA_CUDA_INCLUDE_DIRS. CUDA_ROOT and CUDNN_ROOT, as CMake or environment variables, are searched first.
set(roots ${CUDA_ROOT} ${CUDNN_ROOT} ${CUDAToolkit_ROOT})
foreach(variable CUDA_ROOT CUDNN_ROOT CUDA_HOME CUDA_PATH)
  file(TO_CMAKE_PATH "$ENV{${variable}}" root)
  list(APPEND roots ${root})
endforeach()

# pip has one folder for each CUDA 12 package, and one for all of CUDA 13. A build in isolation has them on sys.path.
find_package(Python QUIET COMPONENTS Interpreter)
if(Python_Interpreter_FOUND)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(filter(None, sys.path)), end='')"
                  OUTPUT_VARIABLE python_path)
  foreach(folder IN LISTS python_path)
    file(TO_CMAKE_PATH "${folder}" folder)
    file(GLOB packages "${folder}/nvidia/*")
    list(APPEND pip_roots ${packages})
  endforeach()
endif()
file(TO_CMAKE_PATH "$ENV{CONDA_PREFIX}" conda)
file(TO_CMAKE_PATH "$ENV{ProgramFiles}" programs)
file(GLOB toolkits /usr/local/cuda-* "${programs}/NVIDIA GPU Computing Toolkit/CUDA/v*" "${programs}/NVIDIA/CUDNN/v*")
list(SORT toolkits COMPARE NATURAL ORDER DESCENDING)
list(APPEND roots /usr/local/cuda /opt/cuda ${toolkits} ${conda} ${pip_roots} /usr/local /usr)

set(folders "")
foreach(root IN LISTS roots)
  file(GLOB nested "${root}/targets/*/include" "${root}/include/*-linux-gnu" "${root}/include/1[0-9].*"
       "${root}/Library/include")
  list(APPEND folders "${root}/include" ${nested})
endforeach()

# Each header comes from a different package. The last two are included by those of cuBLASLt and cuDNN.
set(CUPOLA_CUDA_INCLUDE_DIRS "")
foreach(header cudaTypedefs.h nvrtc.h cublasLt.h cudnn_graph.h crt/host_defines.h nv/target)
  string(MAKE_C_IDENTIFIER "CUPOLA_INCLUDE_${header}" found)
  # The headers are the same for every processor, so a cross build takes the host's.
  find_path(${found} ${header} PATHS ${folders} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
  mark_as_advanced(${found})
  if(NOT ${found})
    list(JOIN folders "\n  " searched)
    message(FATAL_ERROR "The CUDA backend needs ${header}, from CUDA 12.4 or newer or cuDNN 9. Set CUDA_ROOT or "
                        "CUDNN_ROOT, or run: pip install nvidia-cuda-runtime nvidia-cuda-nvrtc nvidia-cuda-crt "
                        "nvidia-cuda-cccl nvidia-cublas nvidia-cudnn-cu13\nSearched:\n  ${searched}")
  endif()
  list(APPEND CUPOLA_CUDA_INCLUDE_DIRS "${${found}}")
endforeach()
list(REMOVE_DUPLICATES CUPOLA_CUDA_INCLUDE_DIRS)
