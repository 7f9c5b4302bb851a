cupola_component(test_cases cupola_plan)
target_include_directories(cupola_test_cases PUBLIC "${PROJECT_SOURCE_DIR}/tests/cpp")
