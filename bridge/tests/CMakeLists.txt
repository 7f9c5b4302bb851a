find_package(GTest QUIET)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
set(models "${CMAKE_CURRENT_BINARY_DIR}/models")
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")

# The examples of the docs are built as they stand there.
set(page "${PROJECT_SOURCE_DIR}/docs/torch-tensorrt.md")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${page}")
file(READ "${page}" text)
foreach(language IN ITEMS cmake cpp)
  string(REGEX MATCH "```${language}\n([^`]*)```" block "${text}")
  file(CONFIGURE OUTPUT example.${language} CONTENT "@CMAKE_MATCH_1@" @ONLY)
endforeach()

cupola_test(bridge Cupola::torch)
target_include_directories(bridge_test SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_definitions(bridge_test PRIVATE CUPOLA_MODELS="${models}")
# The test's own code does no work that is worth the time to optimise.
target_compile_options(bridge_test PRIVATE $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O0>)

add_test(NAME bridge_models COMMAND Python::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/save_models.py" "${models}")
add_test(NAME bridge_install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --component core --prefix "${prefix}")
add_test(NAME bridge_loader
         COMMAND "${CMAKE_CTEST_COMMAND}" --build-and-test "${CMAKE_CURRENT_SOURCE_DIR}/loader" loader
                 --build-generator "${CMAKE_GENERATOR}" --build-options "-DCMAKE_PREFIX_PATH=${prefix}"
                 "-DLINK_LINES=${CMAKE_CURRENT_BINARY_DIR}/example.cmake"
                 --test-command app "${models}/compiled.pt")
set_tests_properties(bridge_models PROPERTIES FIXTURES_SETUP bridge_models)
# Two thread pools that spin would take the cores from each other.
set_tests_properties(bridge PROPERTIES FIXTURES_REQUIRED bridge_models ENVIRONMENT OMP_NUM_THREADS=1)
set_tests_properties(bridge bridge_install PROPERTIES FIXTURES_SETUP bridge_loader)
set_tests_properties(bridge_loader PROPERTIES FIXTURES_REQUIRED bridge_loader)
