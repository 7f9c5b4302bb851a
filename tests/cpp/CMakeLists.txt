cupola_dependency(GTest google/googletest v1.14.0)
cupola_add_subdirectories()
