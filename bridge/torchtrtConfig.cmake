# Read by find_package(torchtrt). Defines torchtrt, which is Cupola::torch.
include("${CMAKE_CURRENT_LIST_DIR}/../Cupola/CupolaConfig.cmake")
if(NOT TARGET torchtrt)
  add_library(torchtrt ALIAS Cupola::torch)
endif()
