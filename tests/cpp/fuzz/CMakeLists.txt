# The command's readers are compiled again here, since the command is no library.
cupola_component(test_readers cupola_precision cupola_runtime cupola_lower Cupola::cupola)
target_sources(cupola_test_readers PRIVATE "${PROJECT_SOURCE_DIR}/cli/input_spec.cpp"
                                           "${PROJECT_SOURCE_DIR}/cli/tensor_files.cpp")
target_include_directories(cupola_test_readers PUBLIC "${PROJECT_SOURCE_DIR}/tests/cpp" PRIVATE "${PROJECT_SOURCE_DIR}")

if(CUPOLA_SANITIZE STREQUAL "address" AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  # Its copy of the JSON library serves the readers too, and is most of a run's time.
  set_source_files_properties(readers.cpp PROPERTIES
                              COMPILE_OPTIONS "-O1;-fno-sanitize-coverage=inline-8bit-counters,pc-table,trace-cmp")
  add_executable(cupola_fuzzer fuzzer/main.cpp)
  target_link_libraries(cupola_fuzzer PRIVATE cupola_test_readers)
  target_link_options(cupola_fuzzer PRIVATE -fsanitize=fuzzer)
  set_target_properties(cupola_fuzzer PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
else()
  # As a target it has flags for clang-tidy and editors.
  add_library(fuzzer_main OBJECT EXCLUDE_FROM_ALL fuzzer/main.cpp)
  target_link_libraries(fuzzer_main PRIVATE cupola_test_readers)
endif()
