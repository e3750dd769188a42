cmake_minimum_required(VERSION 3.25)
project(millpond_example CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(millpond REQUIRED)
endif()
add_executable(example example.cpp)
target_link_libraries(example PRIVATE millpond::millpond)
