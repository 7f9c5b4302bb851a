cupola_component(platform cupola_ir Threads::Threads xxHash::xxhash nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
