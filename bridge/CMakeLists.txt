# Cupola::torch. libtorch's own CMake package needs a CUDA compiler, and the bridge needs none, so it is found by hand.
include(GenerateExportHeader)

if(NOT CUPOLA_TORCH_ROOT)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c
                          "import importlib.util; print(importlib.util.find_spec('torch').submodule_search_locations[0])"
                  OUTPUT_VARIABLE CUPOLA_TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${CUPOLA_TORCH_ROOT}/include/torch/script.h")
  message(FATAL_ERROR "The bridge needs libtorch: set CUPOLA_TORCH_ROOT to its folder, or install torch for this Python")
endif()
foreach(name IN ITEMS torch_cpu c10)
  find_library(${name}_library ${name} PATHS "${CUPOLA_TORCH_ROOT}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
endforeach()

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
add_library(cupola_torch SHARED ${sources})
add_library(Cupola::torch ALIAS cupola_torch)
add_library(torchtrt ALIAS cupola_torch)
generate_export_header(cupola_torch EXPORT_MACRO_NAME CUPOLA_TORCH_API EXPORT_FILE_NAME include/cupola/torch_export.h)
target_include_directories(cupola_torch PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
                                               "$<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}/include>")
target_include_directories(cupola_torch SYSTEM PUBLIC
  "$<BUILD_INTERFACE:${CUPOLA_TORCH_ROOT}/include;${CUPOLA_TORCH_ROOT}/include/torch/csrc/api/include>")
target_link_libraries(cupola_torch PUBLIC Cupola::cupola "${torch_cpu_library}" "${c10_library}"
                                   PRIVATE nlohmann_json::nlohmann_json)
target_compile_features(cupola_torch INTERFACE cxx_std_17)
# Reading libtorch's headers takes longer than compiling the bridge, so it is done once.
set_target_properties(cupola_torch PROPERTIES EXPORT_NAME torch UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
cupola_enable_warnings(cupola_torch)
cupola_place_binary(cupola_torch)
set_property(TARGET cupola_torch APPEND PROPERTY INSTALL_RPATH "${CUPOLA_TORCH_ROOT}/lib")

# An object file on the link line reaches a program through static libraries too.
add_library(cupola_torch_anchor OBJECT anchor.cpp)
target_include_directories(cupola_torch_anchor PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/include")
set_target_properties(cupola_torch_anchor PROPERTIES EXPORT_NAME torch_anchor)
add_dependencies(cupola_torch cupola_torch_anchor)
target_link_libraries(cupola_torch INTERFACE "$<BUILD_INTERFACE:$<TARGET_OBJECTS:cupola_torch_anchor>>")

set(packages "${CMAKE_INSTALL_LIBDIR}/cmake")
configure_file(CupolaTorch.cmake.in CupolaTorch.cmake @ONLY)
install(TARGETS cupola_torch cupola_torch_anchor EXPORT Cupola COMPONENT core
        LIBRARY COMPONENT core RUNTIME COMPONENT core ARCHIVE COMPONENT core
        OBJECTS DESTINATION "${CMAKE_INSTALL_LIBDIR}/cupola" COMPONENT core)
install(DIRECTORY include/ "${CMAKE_CURRENT_BINARY_DIR}/include/" TYPE INCLUDE COMPONENT core)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/CupolaTorch.cmake" DESTINATION "${packages}/Cupola" COMPONENT core)
install(FILES torchtrtConfig.cmake DESTINATION "${packages}/torchtrt" COMPONENT core)

if(CUPOLA_BUILD_TESTS)
  add_subdirectory(tests)
endif()
