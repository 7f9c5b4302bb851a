# Finds the headers of NVIDIA's libraries, wherever they were installed. It works in script mode too.
include_guard()
cmake_policy(VERSION 3.25)

# Sets `result` to the folders that may hold headers. The other arguments name variables of CMake or of the
# environment, whose roots come first.
function(cupola_header_folders result)
  set(roots "")
  foreach(variable IN LISTS ARGN)
    list(APPEND roots ${${variable}})
  endforeach()
  foreach(variable IN LISTS ARGN)
    file(TO_CMAKE_PATH "$ENV{${variable}}" root)
    list(APPEND roots ${root})
  endforeach()

  # A cross build looks in its system root, and then on the host: the headers are the same for every processor.
  file(TO_CMAKE_PATH "$ENV{ProgramFiles}" programs)
  file(TO_CMAKE_PATH "$ENV{CONDA_PREFIX}" conda)
  if(CMAKE_SYSROOT)
    _cupola_add_toolkits(roots "${CMAKE_SYSROOT}")
    list(APPEND roots "${CMAKE_SYSROOT}/usr")
  endif()
  _cupola_add_toolkits(roots "${programs}")  # which is empty outside Windows
  list(APPEND roots ${conda})
  # A build in isolation has pip's packages on sys.path.
  find_package(Python QUIET COMPONENTS Interpreter)
  if(Python_Interpreter_FOUND)
    execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(filter(None, sys.path)), end='')"
                    OUTPUT_VARIABLE python_path)
    file(TO_CMAKE_PATH "${python_path}" python_path)
    list(APPEND roots ${python_path})
  endif()
  list(APPEND roots /usr/local /usr)

  set(folders "")
  foreach(root IN LISTS roots)
    # pip has one folder for each CUDA 12 package, and one for all of CUDA 13.
    foreach(pattern include targets/*/include include/*-linux-gnu include/1[0-9].* Library/include nvidia/*/include
                    lib/python*/site-packages/nvidia/*/include Lib/site-packages/nvidia/*/include)
      file(GLOB matches "${root}/${pattern}")
      list(APPEND folders ${matches})
    endforeach()
  endforeach()
  list(REMOVE_DUPLICATES folders)
  set(${result} "${folders}" PARENT_SCOPE)
endfunction()

# `top` is the root of a file system, or Program Files.
function(_cupola_add_toolkits list top)
  foreach(pattern usr/local/cuda opt/cuda usr/local/cuda-* "NVIDIA GPU Computing Toolkit/CUDA/v*" NVIDIA/CUDNN/v*)
    file(GLOB matches "${top}/${pattern}")
    list(SORT matches COMPARE NATURAL ORDER DESCENDING)
    list(APPEND ${list} ${matches})
  endforeach()
  set(${list} "${${list}}" PARENT_SCOPE)
endfunction()

# Appends to `result` the first of `folders` that holds each header. A miss stops, with `remedy` and where it looked.
function(cupola_require_headers result folders remedy)
  foreach(header IN LISTS ARGN)
    string(MAKE_C_IDENTIFIER "CUPOLA_INCLUDE_${header}" found)
    find_path(${found} ${header} PATHS ${folders} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
    mark_as_advanced(${found})
    if(NOT ${found})
      list(JOIN folders "\n  " searched)
      message(FATAL_ERROR "${header} was not found. ${remedy}\nLooked in:\n  ${searched}")
    endif()
    list(APPEND ${result} "${${found}}")
  endforeach()
  list(REMOVE_DUPLICATES ${result})
  set(${result} "${${result}}" PARENT_SCOPE)
endfunction()

# Lets `target`, and whatever links it, include from `folders`.
function(cupola_use_headers target folders)
  foreach(folder IN LISTS folders)
    if(CMAKE_CROSSCOMPILING AND folder MATCHES "^/usr/include")
      # The host's C library is there too, and must not hide the target's.
      target_compile_options(${target} PUBLIC "-idirafter${folder}")
    else()
      target_include_directories(${target} SYSTEM PUBLIC "${folder}")
    endif()
  endforeach()
endfunction()
