# Sets CUPOLA_TENSORRT_INCLUDE_DIR and CUPOLA_TENSORRT_VERSION, as 10000 * major + 100 * minor. That is 0 where there
# are no headers of TensorRT 10 or 11. TENSORRT_ROOT, as a CMake or environment variable, is searched first.
include("${CMAKE_CURRENT_LIST_DIR}/../../../cmake/CupolaSearch.cmake")

cupola_header_folders(folders TENSORRT_ROOT CUDA_ROOT CUDA_HOME CUDA_PATH)
set(CUPOLA_TENSORRT_INCLUDE_DIR "")
set(CUPOLA_TENSORRT_VERSION 0)
foreach(folder IN LISTS folders)
  if(NOT EXISTS "${folder}/NvInferVersion.h" OR NOT EXISTS "${folder}/NvInfer.h" OR NOT EXISTS "${folder}/NvOnnxParser.h")
    continue()
  endif()
  # Later releases define the numbers under another name first.
  file(READ "${folder}/NvInferVersion.h" text)
  foreach(part MAJOR MINOR)
    string(REGEX MATCH "#define (TRT_${part}_ENTERPRISE|NV_TENSORRT_${part}) +([0-9]+)" line "${text}")
    set(${part} "${CMAKE_MATCH_2}")
  endforeach()
  if(MAJOR EQUAL 10 OR MAJOR EQUAL 11)
    set(CUPOLA_TENSORRT_INCLUDE_DIR "${folder}")
    math(EXPR CUPOLA_TENSORRT_VERSION "10000 * ${MAJOR} + 100 * ${MINOR}")
    message(STATUS "Building the TensorRT backend with the headers of ${MAJOR}.${MINOR} in ${folder}")
    return()
  endif()
  message(STATUS "Passing over TensorRT ${MAJOR}.${MINOR} in ${folder}")
endforeach()

list(JOIN folders ", " searched)
message(STATUS "The TensorRT backend is left out: NvInfer.h and NvOnnxParser.h of TensorRT 10 or 11 are not in "
               "${searched}. TENSORRT_ROOT names another place")
