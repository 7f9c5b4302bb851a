find_package(GTest REQUIRED)
cupola_add_subdirectories()
