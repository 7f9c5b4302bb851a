cupola_component(report cupola_platform nlohmann_json::nlohmann_json)

# Each becomes a string literal, which MSVC limits to 16 KB.
foreach(file IN ITEMS head.html style.css charts.js main.js)
  file(READ page/${file} ${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/${file})
endforeach()
configure_file(page.cpp.in page.cpp @ONLY)
target_sources(cupola_report PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/page.cpp")
