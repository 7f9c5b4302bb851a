include(FetchContent)

# Takes the installed package, or else downloads that tag of the GitHub repository and builds it as a static library.
# The other arguments go to FetchContent_Declare.
macro(cupola_dependency package repository tag)
  find_package(${package} QUIET)
  if(NOT ${package}_FOUND)
    message(STATUS "${package} is not installed; fetching ${repository} ${tag}")
    FetchContent_Declare(${package} GIT_REPOSITORY "https://github.com/${repository}.git" GIT_TAG ${tag} GIT_SHALLOW ON
                         SYSTEM ${ARGN})
    block(PROPAGATE ${package}_SOURCE_DIR)
      set(BUILD_SHARED_LIBS OFF)
      set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
      set(FMT_INSTALL OFF)
      set(INSTALL_GTEST OFF)
      set(gtest_force_shared_crt ON)
      FetchContent_MakeAvailable(${package})
      FetchContent_GetProperties(${package} SOURCE_DIR ${package}_SOURCE_DIR)
    endblock()
  endif()
endmacro()

find_package(Threads REQUIRED)
cupola_dependency(fmt fmtlib/fmt 9.1.0)
cupola_dependency(nlohmann_json nlohmann/json v3.11.3)

cupola_dependency(xxHash Cyan4973/xxHash v0.8.2)
if(NOT xxHash_FOUND)
  set(xxHash_INCLUDE_DIR "${xxHash_SOURCE_DIR}" CACHE PATH "The folder of xxhash.h" FORCE)
  find_package(xxHash REQUIRED)
endif()

foreach(part IN ITEMS CONTRIB EXAMPLES INSTALL TESTS)
  set(HWY_ENABLE_${part} OFF CACHE BOOL "Highway's option, where it is fetched")
endforeach()
cupola_dependency(hwy google/highway 1.2.0)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()

# minizip lives in zlib's tree, whose own build leaves it out.
cupola_dependency(minizip madler/zlib v1.3.1 SOURCE_SUBDIR contrib/minizip)
if(NOT minizip_FOUND)
  set(sources adler32.c crc32.c inffast.c inflate.c inftrees.c zutil.c contrib/minizip/ioapi.c contrib/minizip/unzip.c)
  list(TRANSFORM sources PREPEND "${minizip_SOURCE_DIR}/")
  add_library(minizip STATIC ${sources})
  target_include_directories(minizip SYSTEM PUBLIC "${minizip_SOURCE_DIR}" "${minizip_SOURCE_DIR}/contrib")
  add_library(MINIZIP::minizip ALIAS minizip)
endif()
