flashjit_test_program(differential)
add_dependencies(test_differential harness)

add_test(NAME differential_cpu COMMAND test_differential --variants 40 --shapes 6 --work 10)
# In fp32 an ALiBi slope's gradient adds up the error of every row's delta.
add_test(NAME differential_cpu_slopes COMMAND test_differential --case 100:0:15)
add_test(NAME differential_cuda COMMAND test_differential)
# The harness checks every access to the byte, which guards would only hide.
add_test(NAME differential_emulated COMMAND "${PROJECT_BINARY_DIR}/harness/run"
  $<TARGET_FILE:test_differential> --variants 3 --shapes 4 --work 4 --patience 300)
set_tests_properties(differential_emulated PROPERTIES ENVIRONMENT FLASHJIT_TEST_GUARDS=0)
set_tests_properties(differential_cpu differential_cpu_slopes PROPERTIES
  ENVIRONMENT FLASHJIT_TEST_DEVICE=cpu)
set_tests_properties(differential_cuda PROPERTIES SKIP_RETURN_CODE 77
  ENVIRONMENT "FLASHJIT_TEST_DEVICE=cuda;FLASHJIT_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache")
