cupola_test(readers cupola_test_readers)
target_compile_definitions(readers_test PRIVATE SEED_FOLDER="${PROJECT_SOURCE_DIR}/tests/cpp/fuzz/seeds")
