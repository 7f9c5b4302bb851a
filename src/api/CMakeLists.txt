include(GenerateExportHeader)

# The public headers alone, for the components that use their types.
add_library(cupola_headers INTERFACE)
target_include_directories(cupola_headers INTERFACE "${PROJECT_SOURCE_DIR}/include" "${PROJECT_BINARY_DIR}/include")

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(cupola SHARED ${sources})
add_library(Cupola::cupola ALIAS cupola)
generate_export_header(cupola EXPORT_MACRO_NAME CUPOLA_API
                       EXPORT_FILE_NAME "${PROJECT_BINARY_DIR}/include/cupola/export.h")
target_include_directories(cupola PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                                         "$<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>")
target_link_libraries(cupola PRIVATE cupola_precision cupola_report cupola_runtime cupola_lower cupola_import)
target_compile_definitions(cupola PRIVATE CUPOLA_VERSION="${PROJECT_VERSION}")
cupola_enable_warnings(cupola)
cupola_place_binary(cupola)

if(WIN32)
  # cupola.dll and cupola.lib, whichever compiler makes them.
  set_target_properties(cupola PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX ".lib")
else()
  # Hidden visibility does not cover the standard library's templates. The worker threads outlive a dlclose.
  set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
  target_link_options(cupola PRIVATE "LINKER:--version-script=${exports}" "LINKER:-z,nodelete")
  if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
    target_link_options(cupola PRIVATE "LINKER:--no-undefined")
  endif()
  set_target_properties(cupola PROPERTIES LINK_DEPENDS "${exports}")
endif()
