cupola_dependency(CLI11 CLIUtils/CLI11 v2.4.2)

# It reaches the compiler through the public interface alone. The platform layer gives it files and the terminal.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(cupola_cli ${sources})
target_link_libraries(cupola_cli PRIVATE Cupola::cupola cupola_platform CLI11::CLI11 nlohmann_json::nlohmann_json)
# On Windows its debug file would otherwise have the library's name.
set_target_properties(cupola_cli PROPERTIES OUTPUT_NAME cupola PDB_NAME cupola_cli)
cupola_enable_warnings(cupola_cli)
cupola_place_binary(cupola_cli)
# It only opens the bridge, so it needs that library's header and not the library.
target_include_directories(cupola_cli PRIVATE "${PROJECT_SOURCE_DIR}/bridge/include" "${PROJECT_BINARY_DIR}/bridge/include")

# Under this name it is `cupola compile`.
set(torchtrtc "$<TARGET_FILE_DIR:cupola_cli>/torchtrtc${CMAKE_EXECUTABLE_SUFFIX}")
add_custom_command(TARGET cupola_cli POST_BUILD COMMAND "${CMAKE_COMMAND}" -E copy "$<TARGET_FILE:cupola_cli>" "${torchtrtc}")
install(PROGRAMS "${torchtrtc}" TYPE BIN COMPONENT core)
