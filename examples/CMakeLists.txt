function(example file)
  get_filename_component(name "${file}" NAME_WE)
  add_executable(example_${name} "${file}")
  target_link_libraries(example_${name} PRIVATE flashjit::flashjit ${ARGN})
  # The work is done in the library.
  target_compile_options(example_${name} PRIVATE -O0)
endfunction()

example(01_first_call.cpp)
example(02_custom_variant.cpp)
example(03_training_step.cpp)
example(05_distributed.cpp)
example(06_plain_c.c)
example(07_continuous_batching.cpp)

# Capturing a graph is the program's business, and takes the CUDA runtime.
find_path(FLASHJIT_CUDART_INCLUDE_DIR cuda_runtime_api.h
  HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
find_library(FLASHJIT_CUDART cudart_static HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES lib64 lib)
if(FLASHJIT_CUDART_INCLUDE_DIR AND FLASHJIT_CUDART)
  example(04_decoding_graph.cpp "${FLASHJIT_CUDART}" Threads::Threads ${CMAKE_DL_LIBS} rt)
  target_include_directories(example_04_decoding_graph SYSTEM PRIVATE "${FLASHJIT_CUDART_INCLUDE_DIR}")
endif()
