flashjit_test_program(kernels)
target_link_libraries(test_kernels PRIVATE harness_common)

add_test(NAME kernels_source COMMAND test_kernels --test-suite-exclude=machine_code)
add_test(NAME kernels_machine_code COMMAND test_kernels --test-suite=machine_code)
set_tests_properties(kernels_machine_code PROPERTIES
  ENVIRONMENT "FLASHJIT_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache" SKIP_RETURN_CODE 77 PROCESSORS 2)
