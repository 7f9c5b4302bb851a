cupola_test(lower cupola_lower)
target_compile_definitions(lower_test PRIVATE CUPOLA_OPERATORS_PAGE="${PROJECT_SOURCE_DIR}/docs/operators.md")
