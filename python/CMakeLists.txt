find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED HINTS "${nanobind_folder}")

set(package "${CMAKE_CURRENT_BINARY_DIR}/cupola")
file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(cupola_python NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(cupola_python PRIVATE Cupola::cupola)
cupola_enable_warnings(cupola_python)
set_target_properties(cupola_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY "$<1:${package}>"
                                               INSTALL_RPATH "$ORIGIN/lib")

# With links to the Python files beside the binding, PYTHONPATH=<build>/python gives the package as it is being edited.
file(MAKE_DIRECTORY "${package}")
file(GLOB files CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/cupola" cupola/*.py)
foreach(file IN LISTS files)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/cupola/${file}" "${package}/${file}" SYMBOLIC COPY_ON_ERROR)
endforeach()

# The wheel's contents, apart from the package's Python files.
if(SKBUILD)
  if(WIN32)
    install(TARGETS cupola RUNTIME DESTINATION cupola COMPONENT python)
  endif()
  install(TARGETS cupola_python LIBRARY DESTINATION cupola COMPONENT python)
  install(TARGETS cupola cupola_cli
          LIBRARY DESTINATION cupola/lib COMPONENT python
          RUNTIME DESTINATION cupola/bin COMPONENT python)
  install(FILES _cupola_command.py DESTINATION . COMPONENT python)
endif()
