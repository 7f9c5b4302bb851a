cupola_test(runtime cupola_runtime Cupola::cupola)
target_compile_definitions(runtime_test PRIVATE FIXTURE_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
