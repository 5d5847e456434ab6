if(NOT TARGET flashjit_cli)
  return()
endif()

set(cli "${PROJECT_SOURCE_DIR}/cli")
add_library(fuzz_targets STATIC targets.cpp variants.cpp files.cpp ../analysis/random.cpp
  "${cli}/files.cpp" "${cli}/host_tensor.cpp" "${cli}/safetensors.cpp")
target_link_libraries(fuzz_targets PUBLIC flashjit_internal)

add_executable(test_fuzz replay.cpp)
target_link_libraries(test_fuzz PRIVATE fuzz_targets flashjit_test_support)
target_compile_definitions(test_fuzz PRIVATE "FLASHJIT_CORPUS=\"${CMAKE_CURRENT_SOURCE_DIR}/corpus\"")
add_test(NAME fuzz_corpus COMMAND test_fuzz)

if(FLASHJIT_FUZZ)
  target_compile_options(fuzz_targets PRIVATE -O1)
  add_executable(fuzz libfuzzer.cpp)
  target_link_libraries(fuzz PRIVATE fuzz_targets)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()
