# A project of its own:  cmake -S examples/extensions -B build-example -DCMAKE_PREFIX_PATH=<where Cupola is installed>
cmake_minimum_required(VERSION 3.20)
project(CupolaExtensions LANGUAGES CXX)

option(EXAMPLE_WITH_CUDA "Build the plugin's CUDA kernel too, with nvcc" OFF)

if(NOT TARGET Cupola::cupola)
  find_package(Cupola REQUIRED)
endif()

add_library(example_extensions MODULE extensions.cpp)
target_link_libraries(example_extensions PRIVATE Cupola::cupola)
target_compile_features(example_extensions PRIVATE cxx_std_17)

if(EXAMPLE_WITH_CUDA)
  enable_language(CUDA)
  target_sources(example_extensions PRIVATE moving_median.cu)
  target_compile_definitions(example_extensions PRIVATE EXAMPLE_WITH_CUDA)
endif()
