cmake_minimum_required(VERSION 3.25)
project(millpond VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

find_package(fmt REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS src/expr/*.cpp src/graph/*.cpp src/loop/*.cpp src/ops/*.cpp src/fusion/*.cpp
     src/kernel/*.cpp src/schedule/*.cpp src/codegen/*.cpp src/runtime/*.cpp)
add_library(millpond_core STATIC ${sources})
target_include_directories(millpond_core PUBLIC include src)
target_link_libraries(millpond_core PUBLIC fmt::fmt)
