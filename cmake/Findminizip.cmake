# Distributions ship minizip without a CMake package. Defines MINIZIP::minizip.
# The static library comes first, so that binaries run on a machine that lacks minizip.
find_package(ZLIB QUIET)
find_path(minizip_INCLUDE_DIR minizip/unzip.h)
find_library(minizip_LIBRARY NAMES "${CMAKE_STATIC_LIBRARY_PREFIX}minizip${CMAKE_STATIC_LIBRARY_SUFFIX}" minizip)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(minizip REQUIRED_VARS minizip_LIBRARY minizip_INCLUDE_DIR ZLIB_FOUND)

if(minizip_FOUND AND NOT TARGET MINIZIP::minizip)
  add_library(MINIZIP::minizip INTERFACE IMPORTED GLOBAL)
  target_include_directories(MINIZIP::minizip INTERFACE "${minizip_INCLUDE_DIR}")
  target_link_libraries(MINIZIP::minizip INTERFACE "${minizip_LIBRARY}" ZLIB::ZLIB)
endif()
