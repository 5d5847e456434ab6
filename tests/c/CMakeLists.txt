# Plain C against the shared library, as a user would build it.
add_executable(test_c interface.c)
set_target_properties(test_c PROPERTIES C_STANDARD 99 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF)
target_compile_options(test_c PRIVATE -pedantic)
target_link_libraries(test_c PRIVATE flashjit::flashjit Threads::Threads m)

add_test(NAME c COMMAND test_c)
set_tests_properties(c PROPERTIES
  SKIP_RETURN_CODE 77 ENVIRONMENT "FLASHJIT_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache")
