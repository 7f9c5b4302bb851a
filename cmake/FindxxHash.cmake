# Distributions ship xxHash without a CMake package. Defines xxHash::xxhash.
# It is compiled in from its header, so that binaries run on a machine that lacks it.
find_path(xxHash_INCLUDE_DIR xxhash.h)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(xxHash REQUIRED_VARS xxHash_INCLUDE_DIR)

if(xxHash_FOUND AND NOT TARGET xxHash::xxhash)
  add_library(xxHash::xxhash INTERFACE IMPORTED GLOBAL)
  target_include_directories(xxHash::xxhash INTERFACE "${xxHash_INCLUDE_DIR}")
  target_compile_definitions(xxHash::xxhash INTERFACE XXH_INLINE_ALL)
endif()
