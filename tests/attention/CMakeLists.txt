flashjit_test_program(attention)

add_test(NAME reference COMMAND test_attention --test-suite=reference)
foreach(device cpu cuda)
  add_test(NAME attention_${device} COMMAND test_attention --test-suite-exclude=reference)
  set_tests_properties(attention_${device} PROPERTIES
    ENVIRONMENT "FLASHJIT_TEST_DEVICE=${device};FLASHJIT_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache"
    SKIP_RETURN_CODE 77)
endforeach()
add_test(NAME attention_cuda_portable COMMAND test_attention --test-suite-exclude=reference,portable)
set_tests_properties(attention_cuda_portable PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT
  "FLASHJIT_TEST_DEVICE=cuda;FLASHJIT_KERNELS=portable;FLASHJIT_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache")

# These tests spend most of their time in the reference, whatever the build type.
file(GLOB reference "${PROJECT_SOURCE_DIR}/runtime/reference/*.cpp")
list(FILTER reference INCLUDE REGEX "/(attention|elements|evaluator|noise|products)\\.cpp$")
set_source_files_properties(${reference} TARGET_DIRECTORY flashjit_internal
  PROPERTIES COMPILE_OPTIONS -O3)
