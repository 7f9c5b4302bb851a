# Sets CUPOLA_ONEDNN_INCLUDE_DIR to the headers of oneDNN 3, or to nothing. ONEDNN_ROOT, as a CMake or environment
# variable, is searched first.
include(CupolaSearch)

set(CUPOLA_ONEDNN_INCLUDE_DIR "")
if(WIN32)
  return()
endif()

cupola_header_folders(folders ONEDNN_ROOT)
# Intel's wheels install at the root of an environment, three folders above its packages.
find_package(Python QUIET COMPONENTS Interpreter)
if(Python_Interpreter_FOUND)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import os, sys; print(';'.join(os.path.normpath(p + '/../../../include') for p in sys.path if p), end='')"
    OUTPUT_VARIABLE beside_packages)
  list(APPEND folders ${beside_packages})
endif()

foreach(folder IN LISTS folders)
  if(EXISTS "${folder}/oneapi/dnnl/dnnl_version.h")
    file(STRINGS "${folder}/oneapi/dnnl/dnnl_version.h" is_third REGEX "#define DNNL_VERSION_MAJOR +3$")
    if(is_third)
      set(CUPOLA_ONEDNN_INCLUDE_DIR "${folder}")
      message(STATUS "Building oneDNN's tactics with the headers in ${folder}")
      return()
    endif()
  endif()
endforeach()
message(STATUS "oneDNN's tactics are left out: no headers of oneDNN 3 were found. ONEDNN_ROOT names their place")
