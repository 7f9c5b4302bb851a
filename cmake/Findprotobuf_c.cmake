# Distributions ship protobuf-c without a CMake package. Defines protobuf_c::protobuf_c.
# Only the static library serves, so that binaries run on a machine that lacks it.
find_path(protobuf_c_INCLUDE_DIR protobuf-c/protobuf-c.h)
find_library(protobuf_c_LIBRARY "${CMAKE_STATIC_LIBRARY_PREFIX}protobuf-c${CMAKE_STATIC_LIBRARY_SUFFIX}")

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(protobuf_c REQUIRED_VARS protobuf_c_LIBRARY protobuf_c_INCLUDE_DIR)

if(protobuf_c_FOUND AND NOT TARGET protobuf_c::protobuf_c)
  add_library(protobuf_c::protobuf_c INTERFACE IMPORTED GLOBAL)
  target_include_directories(protobuf_c::protobuf_c INTERFACE "${protobuf_c_INCLUDE_DIR}")
  target_link_libraries(protobuf_c::protobuf_c INTERFACE "${protobuf_c_LIBRARY}")
endif()
