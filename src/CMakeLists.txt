cupola_add_subdirectories()
