include(sources.cmake)
if(NOT CUPOLA_BUILD_TORCH)
  return()
endif()

# Cupola::torch. libtorch's own CMake package needs a CUDA compiler, and the bridge needs none, so it is found by hand.
include(find_libtorch.cmake)
foreach(name IN ITEMS torch torch_cpu c10)
  find_library(${name}_library ${name} PATHS "${CUPOLA_TORCH_ROOT}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
endforeach()

add_library(cupola_torch SHARED ${sources})
add_library(Cupola::torch ALIAS cupola_torch)
add_library(torchtrt ALIAS cupola_torch)
target_include_directories(cupola_torch PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
                                               "$<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}/include>")
target_include_directories(cupola_torch SYSTEM PUBLIC
  "$<BUILD_INTERFACE:${CUPOLA_TORCH_ROOT}/include;${CUPOLA_TORCH_ROOT}/include/torch/csrc/api/include>")
target_link_libraries(cupola_torch PUBLIC Cupola::cupola "${torch_cpu_library}" "${c10_library}"
                                   PRIVATE nlohmann_json::nlohmann_json)
# For a GPU the process needs libtorch's CUDA part, of which the bridge names nothing.
if(NOT MSVC)
  target_link_options(cupola_torch PRIVATE "LINKER:--push-state,--no-as-needed" "${torch_library}" "LINKER:--pop-state")
elseif(EXISTS "${CUPOLA_TORCH_ROOT}/lib/torch_cuda.lib")
  target_link_libraries(cupola_torch PRIVATE "${CUPOLA_TORCH_ROOT}/lib/torch_cuda.lib")
  target_link_options(cupola_torch PRIVATE "/INCLUDE:?warp_size@cuda@at@@YAHXZ")
endif()
target_compile_features(cupola_torch INTERFACE cxx_std_17)
# Reading libtorch's headers takes longer than compiling the bridge, so it is done once.
set_target_properties(cupola_torch PROPERTIES EXPORT_NAME torch UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
cupola_enable_warnings(cupola_torch)
cupola_place_binary(cupola_torch)
set_property(TARGET cupola_torch APPEND PROPERTY INSTALL_RPATH "${CUPOLA_TORCH_ROOT}/lib")

# A file beside the library names its libtorch, since opening it under another one may fail or crash.
if(EXISTS "${CUPOLA_TORCH_ROOT}/version.py")
  file(STRINGS "${CUPOLA_TORCH_ROOT}/version.py" torch_version REGEX "^__version__ = ")
elseif(EXISTS "${CUPOLA_TORCH_ROOT}/build-version")
  file(STRINGS "${CUPOLA_TORCH_ROOT}/build-version" torch_version)
else()
  file(STRINGS "${CUPOLA_TORCH_ROOT}/include/torch/headeronly/version.h" torch_version REGEX "\"[0-9]+\\.")
endif()
string(REGEX MATCH "[0-9]+\\.[^'\"]+" torch_version "${torch_version}")
set(version_file "${CMAKE_CURRENT_BINARY_DIR}/cupola_torch.version")
file(CONFIGURE OUTPUT "${version_file}" CONTENT "${torch_version}")
add_custom_command(TARGET cupola_torch POST_BUILD
                   COMMAND "${CMAKE_COMMAND}" -E copy "${version_file}" "$<TARGET_FILE_DIR:cupola_torch>")

# An object file on the link line reaches a program through static libraries too.
add_dependencies(cupola_torch cupola_torch_anchor)
target_link_libraries(cupola_torch INTERFACE "$<BUILD_INTERFACE:$<TARGET_OBJECTS:cupola_torch_anchor>>")

configure_file(CupolaTorch.cmake.in CupolaTorch.cmake @ONLY)
install(TARGETS cupola_torch cupola_torch_anchor EXPORT Cupola COMPONENT core
        LIBRARY COMPONENT core RUNTIME COMPONENT core ARCHIVE COMPONENT core
        OBJECTS DESTINATION "${CMAKE_INSTALL_LIBDIR}/cupola" COMPONENT core)
install(DIRECTORY include/ "${CMAKE_CURRENT_BINARY_DIR}/include/" TYPE INCLUDE COMPONENT core)
install(FILES "${version_file}" DESTINATION "$<IF:$<PLATFORM_ID:Windows>,${CMAKE_INSTALL_BINDIR},${CMAKE_INSTALL_LIBDIR}>"
        COMPONENT core)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/CupolaTorch.cmake" DESTINATION "${packages}/Cupola" COMPONENT core)
install(FILES torchtrtConfig.cmake DESTINATION "${packages}/torchtrt" COMPONENT core)

# A build with tests makes its wheel before the bridge.
if(SKBUILD AND NOT CUPOLA_BUILD_TESTS)
  set_property(TARGET cupola_torch APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../../torch/lib")
  set(folder "$<IF:$<PLATFORM_ID:Windows>,cupola,cupola/lib>")
  install(FILES "$<TARGET_FILE:cupola_torch>" "${version_file}" DESTINATION "${folder}" COMPONENT python)
endif()

if(CUPOLA_BUILD_TESTS)
  add_subdirectory(tests)
endif()
