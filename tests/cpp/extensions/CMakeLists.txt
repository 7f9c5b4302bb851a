# tests/python/test_extension_libraries.py loads it.
add_library(test_extensions MODULE extensions.cpp)
target_link_libraries(test_extensions PRIVATE Cupola::cupola)
cupola_enable_warnings(test_extensions)
cupola_place_binary(test_extensions)
