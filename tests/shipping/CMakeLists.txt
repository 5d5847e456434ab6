flashjit_test_program(shipping)
add_dependencies(test_shipping harness)
target_compile_definitions(test_shipping PRIVATE "FLASHJIT_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\"")
set(emulated "${PROJECT_BINARY_DIR}/harness/run" "${CMAKE_COMMAND}" -E env FLASHJIT_HARNESS_GPUS=2)

add_test(NAME shipping COMMAND test_shipping)
add_test(NAME shipping_emulated
  COMMAND ${emulated} $<TARGET_FILE:test_shipping> --no-skip --test-suite=gpu)
# What the first process compiled serves a second, whose calls must be as right.
add_test(NAME shipping_emulated_again
  COMMAND ${emulated} FLASHJIT_NO_COMPILE=1 $<TARGET_FILE:test_shipping> --no-skip
          --test-suite=gpu "--test-case=*one thing*,*a thousand plans*")
set_tests_properties(shipping_emulated PROPERTIES FIXTURES_SETUP shipping_cache)
set_tests_properties(shipping_emulated_again PROPERTIES FIXTURES_REQUIRED shipping_cache)

add_test(NAME shipping_cuda COMMAND "${PROJECT_SOURCE_DIR}/scripts/test-shipping" "${PROJECT_BINARY_DIR}")
set_tests_properties(shipping_cuda PROPERTIES SKIP_RETURN_CODE 77 RUN_SERIAL ON)

if(PROJECT_IS_TOP_LEVEL AND TARGET flashjit_llvm)
  set(id_file "${CMAKE_CURRENT_BINARY_DIR}/nccl-id")  # only the distributed one reads it
  foreach(name 01_first_call 02_custom_variant 03_training_step 04_decoding_graph 05_distributed 06_plain_c
               07_continuous_batching)
    if(TARGET example_${name})
      add_test(NAME example_${name} COMMAND example_${name} "${id_file}")
      set_tests_properties(example_${name} PROPERTIES SKIP_RETURN_CODE 77)
    endif()
  endforeach()
  if(FLASHJIT_INSTALL)
    add_test(NAME embedding COMMAND "${PROJECT_SOURCE_DIR}/scripts/test-embedding" "${PROJECT_BINARY_DIR}")
  endif()
endif()
