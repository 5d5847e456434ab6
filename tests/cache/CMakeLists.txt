flashjit_test_program(cache)
add_test(NAME cache COMMAND test_cache)
set_tests_properties(cache PROPERTIES
  TIMEOUT 120 ENVIRONMENT "FLASHJIT_LOG=warning;FLASHJIT_NO_COMPILE=0")
