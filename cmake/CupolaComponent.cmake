function(cupola_enable_warnings target)
  if(MSVC)
    target_compile_options(${target} PRIVATE /W3 /utf-8 /bigobj)
  else()
    target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
  endif()
  # GCC 12 warns wrongly about adding a literal to a string.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    target_compile_options(${target} PRIVATE -Wno-restrict)
  endif()
endfunction()

# Makes the static library cupola_<name> from the current folder's sources. The other arguments are what it links.
function(cupola_component name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_library(cupola_${name} STATIC ${sources})
  target_include_directories(cupola_${name} PUBLIC "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(cupola_${name} PUBLIC ${ARGN})
  cupola_enable_warnings(cupola_${name})
endfunction()

# Puts a program in bin/ and a library in lib/, as they are when installed. Each finds libcupola relative to itself,
# so both trees can be moved. They share one search path: for a separate one, CMake pads the build's with empty entries,
# which make the loader search the working directory.
function(cupola_place_binary target)
  file(RELATIVE_PATH bin_to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  set_target_properties(${target} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin"
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
    ARCHIVE_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
    BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH_USE_LINK_PATH ON
    INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/${bin_to_lib}")
endfunction()

# Makes the test program <name>_test from the current folder's sources. The other arguments are what it links.
function(cupola_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name}_test ${sources})
  target_include_directories(${name}_test PRIVATE "${PROJECT_SOURCE_DIR}/tests/cpp")
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gtest_main GTest::gmock)
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests"
                                                BUILD_RPATH_USE_ORIGIN ON)
  if(WIN32)
    # A program finds cupola.dll in its own folder.
    cupola_place_binary(${name}_test)
  endif()
  cupola_enable_warnings(${name}_test)
  add_test(NAME ${name} COMMAND ${name}_test)
endfunction()

# Adds each folder below the current one that has a CMakeLists.txt.
function(cupola_add_subdirectories)
  file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt backends/*/CMakeLists.txt)
  foreach(list IN LISTS lists)
    cmake_path(GET list PARENT_PATH folder)
    add_subdirectory("${folder}")
  endforeach()
endfunction()
