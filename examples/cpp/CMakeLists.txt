# A project of its own:  cmake -S examples/cpp -B build-example -DCMAKE_PREFIX_PATH=<where Cupola is installed>
cmake_minimum_required(VERSION 3.20)
project(CupolaExample LANGUAGES CXX)

if(NOT TARGET Cupola::cupola)
  find_package(Cupola REQUIRED)
endif()

add_executable(cupola_example main.cpp)
target_link_libraries(cupola_example PRIVATE Cupola::cupola)
target_compile_features(cupola_example PRIVATE cxx_std_17)
