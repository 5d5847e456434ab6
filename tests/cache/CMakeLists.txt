flashjit_test_program(cache)
add_test(NAME cache COMMAND test_cache)
set_tests_properties(cache PROPERTIES
  TIMEOUT 120 ENVIRONMENT "FLASHJIT_LOG=warning;FLASHJIT_NO_COMPILE=0")
add_test(NAME cache_without_log
  COMMAND "${CMAKE_COMMAND}" -E env --unset=FLASHJIT_LOG
          $<TARGET_FILE:test_cache> --no-skip --test-suite=without_log)

# For tests/cli/test_releases.py.
add_library(mock_release SHARED mock/release.cpp)
target_include_directories(mock_release PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
set_target_properties(mock_release PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/mock_release")
