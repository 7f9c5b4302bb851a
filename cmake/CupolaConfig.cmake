# Read by find_package(Cupola). Defines Cupola::cupola.
include("${CMAKE_CURRENT_LIST_DIR}/CupolaTargets.cmake")
