cupola_component(platform cupola_ir Threads::Threads xxHash::xxhash ${CMAKE_DL_LIBS})
