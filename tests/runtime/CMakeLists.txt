flashjit_test_program(runtime)
target_include_directories(test_runtime PRIVATE "${PROJECT_BINARY_DIR}/generated")
if(FLASHJIT_SANITIZE)
  set_source_files_properties(arguments.cpp PROPERTIES COMPILE_DEFINITIONS FLASHJIT_SANITIZED)
endif()
add_test(NAME runtime COMMAND test_runtime)
add_test(NAME runtime_without_gpu COMMAND test_runtime --no-skip --test-suite=without_gpu)
add_test(NAME runtime_cuda COMMAND test_runtime --no-skip --test-suite=gpu)
add_test(NAME runtime_emulated
  COMMAND "${PROJECT_BINARY_DIR}/harness/run" $<TARGET_FILE:test_runtime> --no-skip --test-suite=gpu)
set_tests_properties(runtime_cuda PROPERTIES SKIP_RETURN_CODE 77)
set_tests_properties(runtime_without_gpu PROPERTIES
  ENVIRONMENT "CUDA_VISIBLE_DEVICES=-1;FLASHJIT_NVRTC=${CMAKE_CURRENT_BINARY_DIR}/absent.so")

# Holds only static assertions, so building it is the test.
find_path(FLASHJIT_CUDA_INCLUDE_DIR cuda.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(FLASHJIT_CUDA_INCLUDE_DIR AND EXISTS "${FLASHJIT_CUDA_INCLUDE_DIR}/nvrtc.h")
  add_library(test_cuda_declarations OBJECT abi/declarations.cpp)
  target_include_directories(test_cuda_declarations
    PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
  target_include_directories(test_cuda_declarations SYSTEM PRIVATE "${FLASHJIT_CUDA_INCLUDE_DIR}")
endif()
