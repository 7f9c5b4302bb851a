cupola_component(import cupola_ir cupola_platform nlohmann_json::nlohmann_json MINIZIP::minizip)
