# Sets CUPOLA_TORCH_ROOT to the folder that holds libtorch's include/ and lib/. It works in script mode too.
block(PROPAGATE CUPOLA_TORCH_ROOT)
  # A root that was named for Cupola is never passed over: the bridge would crash beside any other libtorch.
  file(TO_CMAKE_PATH "${CUPOLA_TORCH_ROOT}" roots)
  if(NOT roots)
    file(TO_CMAKE_PATH "$ENV{Torch_ROOT};$ENV{LibTorchRoot};$ENV{CMAKE_PREFIX_PATH}" from_environment)
    find_package(Python 3.10 QUIET COMPONENTS Interpreter)
    if(Python_Interpreter_FOUND)
      execute_process(COMMAND "${Python_EXECUTABLE}" -c
                              "import importlib.util; print(importlib.util.find_spec('torch').submodule_search_locations[0])"
                      OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    endif()
    file(TO_CMAKE_PATH "${package};$ENV{CONDA_PREFIX}" installed)
    set(roots ${Torch_ROOT} ${CMAKE_PREFIX_PATH} ${from_environment} ${installed})
  endif()

  set(CUPOLA_TORCH_ROOT "")
  foreach(root IN LISTS roots)
    # torch.utils.cmake_prefix_path is two folders down.
    string(REGEX REPLACE "/share/cmake(/Torch)?/?$" "" root "${root}")
    file(GLOB packages "${root}/lib/python*/site-packages/torch")
    foreach(folder "${root}" "${root}/libtorch" "${root}/torch" "${root}/Library" ${packages}
                   "${root}/Lib/site-packages/torch")
      file(GLOB library "${folder}/lib/*torch_cpu.*")
      if(NOT CUPOLA_TORCH_ROOT AND library AND EXISTS "${folder}/include/torch/script.h")
        set(CUPOLA_TORCH_ROOT "${folder}")
      endif()
    endforeach()
  endforeach()
  if(NOT CUPOLA_TORCH_ROOT)
    list(JOIN roots "\n  " searched)
    message(FATAL_ERROR "The bridge needs libtorch: set CUPOLA_TORCH_ROOT to its folder, or install torch for this "
                        "Python.\nLooked in:\n  ${searched}")
  endif()
endblock()
