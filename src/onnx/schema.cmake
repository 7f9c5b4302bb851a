# Generates C from ONNX's schema, and links it and protobuf-c statically, so that no process can see either.
# The generator is a program of the host. Without it the export is left out, and says so when it is called.
find_program(CUPOLA_PROTOC_C protoc-c)
if(NOT CUPOLA_PROTOC_C)
  message(STATUS "protoc-c is not installed, so the ONNX export and the TensorRT backend are left out")
  return()
endif()

find_package(protobuf_c QUIET)
if(CMAKE_CROSSCOMPILING AND NOT protobuf_c_FOUND AND NOT FETCHCONTENT_SOURCE_DIR_PROTOBUF_C)
  message(STATUS "The target has no protobuf-c, so the ONNX export and the TensorRT backend are left out. "
                 "FETCHCONTENT_SOURCE_DIR_PROTOBUF_C names its sources")
  return()
endif()

find_path(CUPOLA_ONNX_SCHEMA_DIR onnx/onnx.proto PATHS /usr/include /usr/local/include NO_CMAKE_FIND_ROOT_PATH)
set(schema "${CUPOLA_ONNX_SCHEMA_DIR}/onnx")
if(NOT CUPOLA_ONNX_SCHEMA_DIR)
  cupola_dependency(ONNX_SCHEMA onnx/onnx v1.16.2 SOURCE_SUBDIR onnx GIT_SUBMODULES onnx)
  set(schema "${ONNX_SCHEMA_SOURCE_DIR}/onnx")
endif()

set(generated "${CMAKE_CURRENT_BINARY_DIR}/schema")
file(MAKE_DIRECTORY "${generated}")
add_custom_command(
  OUTPUT "${generated}/onnx.pb-c.c" "${generated}/onnx.pb-c.h"
  COMMAND "${CUPOLA_PROTOC_C}" "--proto_path=${schema}" "--c_out=${generated}" "${schema}/onnx.proto"
  DEPENDS "${schema}/onnx.proto"
  COMMENT "Generating C from ONNX's schema"
  VERBATIM)
add_library(cupola_onnx_schema STATIC "${generated}/onnx.pb-c.c")
target_include_directories(cupola_onnx_schema SYSTEM PUBLIC "${generated}")

# Its own build would make the generator too, so its one source file is compiled here.
cupola_dependency(protobuf_c protobuf-c/protobuf-c v1.5.0 SOURCE_SUBDIR protobuf-c)
if(protobuf_c_FOUND)
  target_link_libraries(cupola_onnx_schema PUBLIC protobuf_c::protobuf_c)
else()
  target_sources(cupola_onnx_schema PRIVATE "${protobuf_c_SOURCE_DIR}/protobuf-c/protobuf-c.c")
  target_include_directories(cupola_onnx_schema SYSTEM PUBLIC "${protobuf_c_SOURCE_DIR}")
endif()

target_link_libraries(cupola_onnx PRIVATE cupola_onnx_schema)
set_source_files_properties(file.cpp PROPERTIES COMPILE_DEFINITIONS
                            "CUPOLA_HAS_PROTOBUF;CUPOLA_VERSION=\"${PROJECT_VERSION}\"")
