# Installs the library, its headers and the command. Every path in what is installed is relative, so it can be moved.
include(CMakePackageConfigHelpers)

# `--component core` leaves out whatever a fetched dependency would install.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME core)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/Cupola")

# `--component bundled` adds the shared libraries that another machine may lack. A cross build links them statically.
set(collect_dependencies "")
if(LINUX AND NOT CMAKE_CROSSCOMPILING)
  set(collect_dependencies RUNTIME_DEPENDENCY_SET bundled)
  install(RUNTIME_DEPENDENCY_SET bundled
          PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|dl|gcc_s|m|pthread|rt|stdc[+][+]|z)[.]so"
          LIBRARY COMPONENT bundled EXCLUDE_FROM_ALL)
endif()

install(TARGETS cupola EXPORT Cupola ${collect_dependencies} INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/" "${PROJECT_BINARY_DIR}/include/" TYPE INCLUDE)
if(TARGET cupola_cli)
  install(TARGETS cupola_cli ${collect_dependencies})
endif()

# The library has no public dependency, so its exported target is the whole package.
install(EXPORT Cupola NAMESPACE Cupola:: FILE CupolaTargets.cmake DESTINATION "${package_folder}")
write_basic_package_version_file("${PROJECT_BINARY_DIR}/package/CupolaConfigVersion.cmake"
                                 COMPATIBILITY SameMajorVersion)
install(FILES "${CMAKE_CURRENT_LIST_DIR}/CupolaConfig.cmake" "${PROJECT_BINARY_DIR}/package/CupolaConfigVersion.cmake"
        DESTINATION "${package_folder}")

file(RELATIVE_PATH lib_to_include "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file("${CMAKE_CURRENT_LIST_DIR}/cupola.pc.in" "${PROJECT_BINARY_DIR}/package/cupola.pc" @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/package/cupola.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

if(WIN32)
  # Visual Studio's property sheets.
  install(FILES "${CMAKE_CURRENT_LIST_DIR}/cupola.props" "${CMAKE_CURRENT_LIST_DIR}/cupola_torch.props"
          DESTINATION share/cupola)
endif()

# `cpack` makes one archive of the two components.
if(PROJECT_IS_TOP_LEVEL)
  string(TOLOWER "cupola-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}" CPACK_PACKAGE_FILE_NAME)
  set(CPACK_INSTALL_CMAKE_PROJECTS "${PROJECT_BINARY_DIR};Cupola;core;/" "${PROJECT_BINARY_DIR};Cupola;bundled;/")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_VERBATIM_VARIABLES ON)
  if(WIN32)
    set(CPACK_GENERATOR ZIP)
  else()
    set(CPACK_GENERATOR TGZ)
  endif()
  include(CPack)
endif()
