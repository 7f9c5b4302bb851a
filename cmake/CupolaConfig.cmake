# Read by find_package(Cupola). Defines Cupola::cupola, and Cupola::torch where the bridge was built.
include("${CMAKE_CURRENT_LIST_DIR}/CupolaTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/CupolaTorch.cmake" OPTIONAL)
include("${CMAKE_CURRENT_LIST_DIR}/CupolaTorchSources.cmake")
