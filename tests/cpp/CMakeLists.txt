find_package(GTest REQUIRED)
llvm_map_components_to_libnames(arm_libraries AArch64CodeGen)

file(GLOB tests CONFIGURE_DEPENDS *.cpp)
add_executable(millpond_tests ${tests})
target_link_libraries(millpond_tests PRIVATE millpond_core ${arm_libraries} GTest::gmock_main)
