flashjit_test_program(distributed)
add_test(NAME distributed_cpu COMMAND test_distributed)
add_test(NAME distributed_cuda COMMAND test_distributed --test-suite-exclude=schedules)
add_test(NAME distributed_emulated
  COMMAND "${PROJECT_BINARY_DIR}/harness/run" $<TARGET_FILE:test_distributed> --test-suite=small)
set_tests_properties(distributed_cpu PROPERTIES ENVIRONMENT FLASHJIT_TEST_DEVICE=cpu)
set_tests_properties(distributed_cuda PROPERTIES ENVIRONMENT FLASHJIT_TEST_DEVICE=cuda SKIP_RETURN_CODE 77)

# One process for each rank, started by scripts/test-nccl.
add_executable(test_nccl processes/nccl_test.cpp)
target_link_libraries(test_nccl PRIVATE flashjit_test_support)

add_library(mock_nccl SHARED mock/nccl.cpp)
target_include_directories(mock_nccl PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
set_target_properties(mock_nccl PROPERTIES OUTPUT_NAME nccl SUFFIX .so.2
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/mock_nccl")
add_test(NAME distributed_mock_nccl
  COMMAND "${PROJECT_SOURCE_DIR}/scripts/test-nccl" --mock "${PROJECT_BINARY_DIR}")

# Holds only static assertions, so building it is the test.
find_path(FLASHJIT_NCCL_INCLUDE_DIR nccl.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(FLASHJIT_NCCL_INCLUDE_DIR AND EXISTS "${FLASHJIT_NCCL_INCLUDE_DIR}/cuda_runtime.h")
  add_library(test_nccl_declarations OBJECT abi/declarations.cpp)
  target_include_directories(test_nccl_declarations
    PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
  target_include_directories(test_nccl_declarations SYSTEM PRIVATE "${FLASHJIT_NCCL_INCLUDE_DIR}")
endif()
