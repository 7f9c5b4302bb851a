cupola_dependency(GTest google/googletest v1.14.0)
cupola_add_subdirectories()

# The Windows tests compile these themselves. As a target they have flags for clang-tidy and editors.
add_library(cross_client OBJECT EXCLUDE_FROM_ALL ../cross/client.c ../cross/anchor_library.cpp ../cross/anchor_program.cpp)
target_link_libraries(cross_client PRIVATE cupola_headers)
