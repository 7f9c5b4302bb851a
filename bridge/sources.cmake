# The bridge's sources, which are installed whether or not it is built: Python, or an application's own build, compiles
# them for the libtorch that it has.
include(GenerateExportHeader)

add_library(cupola_torch_anchor OBJECT anchor.cpp)
target_include_directories(cupola_torch_anchor PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/include")
set_target_properties(cupola_torch_anchor PROPERTIES EXPORT_NAME torch_anchor DEFINE_SYMBOL cupola_torch_EXPORTS)
generate_export_header(cupola_torch_anchor BASE_NAME cupola_torch EXPORT_MACRO_NAME CUPOLA_TORCH_API
                       EXPORT_FILE_NAME include/cupola/torch_export.h)

file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" src/*.cpp)
list(TRANSFORM sources REPLACE ".+" "#include \"\\0\"\n" OUTPUT_VARIABLE lines)
list(JOIN lines "" lines)
file(CONFIGURE OUTPUT bridge.cpp CONTENT "// The whole bridge, so that libtorch's headers are read once.\n${lines}")

function(cupola_install_bridge_sources folder component)
  set(json "$<REMOVE_DUPLICATES:$<TARGET_PROPERTY:nlohmann_json::nlohmann_json,INTERFACE_INCLUDE_DIRECTORIES>>")
  install(FILES anchor.cpp "${CMAKE_CURRENT_BINARY_DIR}/bridge.cpp" DESTINATION "${folder}" COMPONENT ${component})
  install(DIRECTORY src include "${CMAKE_CURRENT_BINARY_DIR}/include" "${PROJECT_SOURCE_DIR}/include"
                    "${PROJECT_BINARY_DIR}/include" DESTINATION "${folder}" COMPONENT ${component})
  install(DIRECTORY "$<JOIN:${json},/nlohmann;>/nlohmann" DESTINATION "${folder}/third_party" COMPONENT ${component})
endfunction()

set(packages "${CMAKE_INSTALL_LIBDIR}/cmake")
cupola_install_bridge_sources("${CMAKE_INSTALL_DATADIR}/cupola/bridge" core)
file(RELATIVE_PATH package_to_sources "${CMAKE_INSTALL_FULL_LIBDIR}/cmake/Cupola"
                                      "${CMAKE_INSTALL_FULL_DATADIR}/cupola/bridge")
configure_file(CupolaTorchSources.cmake.in CupolaTorchSources.cmake @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/CupolaTorchSources.cmake" DESTINATION "${packages}/Cupola" COMPONENT core)
if(SKBUILD)
  cupola_install_bridge_sources(cupola/bridge python)
  if(WIN32)
    install(FILES "$<TARGET_LINKER_FILE:cupola>" DESTINATION cupola COMPONENT python)
  endif()
endif()
