find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(xxHash REQUIRED)
