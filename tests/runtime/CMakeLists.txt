flashjit_test_program(runtime)
add_test(NAME runtime COMMAND test_runtime)

# Holds only static assertions, so building it is the test.
find_path(FLASHJIT_CUDA_INCLUDE_DIR cuda.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(FLASHJIT_CUDA_INCLUDE_DIR AND EXISTS "${FLASHJIT_CUDA_INCLUDE_DIR}/nvrtc.h")
  add_library(test_cuda_declarations OBJECT abi/declarations.cpp)
  target_include_directories(test_cuda_declarations
    PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
  target_include_directories(test_cuda_declarations SYSTEM PRIVATE "${FLASHJIT_CUDA_INCLUDE_DIR}")
endif()
