cupola_component(cpu cupola_fuse cupola_platform hwy::hwy)

if(NOT MSVC)
  # A product fuses with a sum only where the source says so. The inner loops need unrolling to stay in registers,
  # so they are optimised in every configuration.
  target_compile_options(cupola_cpu PRIVATE -ffp-contract=off)
  set_source_files_properties(byte_routines.cpp vector_routines.cpp microkernels.cpp layer_kernels.cpp slides.cpp
                              depthwise.cpp pooling.cpp product.cpp product_kernel.cpp winograd.cpp
                              PROPERTIES COMPILE_OPTIONS -O2)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set_source_files_properties(dot_avx512.cpp PROPERTIES COMPILE_OPTIONS "-O2;-mavx512f;-mavx512bw;-mavx512vnni")
    set_source_files_properties(dot_avx.cpp PROPERTIES COMPILE_OPTIONS "-O2;-mavx2;-mavxvnni")
    set_source_files_properties(dot_avx2.cpp PROPERTIES COMPILE_OPTIONS "-O2;-mavx2")
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    set_source_files_properties(dot_neon.cpp PROPERTIES COMPILE_OPTIONS "-O2;-march=armv8.2-a+dotprod")
  endif()
endif()
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # On Windows, GCC spills wide vectors with aligned moves to a stack that it has not aligned.
  target_compile_options(cupola_cpu PRIVATE -Wa,-muse-unaligned-vector-move)
endif()

# oneDNN is opened at run time, so the build needs only its headers, and does without them too.
include(onednn_headers.cmake)
if(CUPOLA_ONEDNN_INCLUDE_DIR)
  # The folder may hold other headers, which must not hide the system's.
  set_source_files_properties(onednn_library.cpp PROPERTIES
                              COMPILE_OPTIONS "-DCUPOLA_HAS_ONEDNN;-idirafter${CUPOLA_ONEDNN_INCLUDE_DIR}")
  cmake_path(GET CUPOLA_ONEDNN_INCLUDE_DIR PARENT_PATH root)
  set_target_properties(cupola_cpu PROPERTIES ONEDNN_ROOT "${root}")
endif()
