# Installs the library, its headers and the command. Every path in what is installed is relative, so it can be moved.
include(CMakePackageConfigHelpers)

# `--component core` leaves out whatever a fetched dependency would install.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME core)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/Cupola")

install(TARGETS cupola EXPORT Cupola INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/" "${PROJECT_BINARY_DIR}/include/" TYPE INCLUDE)
if(TARGET cupola_cli)
  install(TARGETS cupola_cli)
endif()

# The library has no public dependency, so its exported target is the whole package.
install(EXPORT Cupola NAMESPACE Cupola:: FILE CupolaTargets.cmake DESTINATION "${package_folder}")
write_basic_package_version_file("${PROJECT_BINARY_DIR}/package/CupolaConfigVersion.cmake"
                                 COMPATIBILITY SameMinorVersion)
install(FILES "${CMAKE_CURRENT_LIST_DIR}/CupolaConfig.cmake" "${PROJECT_BINARY_DIR}/package/CupolaConfigVersion.cmake"
        DESTINATION "${package_folder}")

file(RELATIVE_PATH lib_to_include "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file("${CMAKE_CURRENT_LIST_DIR}/cupola.pc.in" "${PROJECT_BINARY_DIR}/package/cupola.pc" @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/package/cupola.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
