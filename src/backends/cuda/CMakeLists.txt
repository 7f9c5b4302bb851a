# The backend opens NVIDIA's libraries at run time, so the build needs their headers and nothing else.
include(cuda_headers.cmake)
cupola_component(cuda cupola_fuse cupola_ir cupola_platform)
cupola_use_headers(cupola_cuda "${CUPOLA_CUDA_INCLUDE_DIRS}")

file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cuh)
set(embedded "${CMAKE_CURRENT_BINARY_DIR}/kernel_files.cpp")
add_custom_command(
  OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DFILES=${kernels}" "-DOUTPUT=${embedded}" -P "${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake"
  DEPENDS ${kernels} embed.cmake
  COMMENT "Embedding the CUDA kernels"
  VERBATIM)
target_sources(cupola_cuda PRIVATE "${embedded}")
