find_package(Boost REQUIRED CONFIG COMPONENTS context)
# The checks on memory accesses use GCC's instrumentation, whatever builds the project.
find_program(FLASHJIT_HARNESS_COMPILER g++ REQUIRED)

set(folder "${PROJECT_BINARY_DIR}/harness")
set(command
  "${FLASHJIT_HARNESS_COMPILER}" -std=c++20 -O1 -g1 -pipe -w -shared -fPIC -nostdlib
  -Wl,--no-undefined -fvisibility=hidden -fno-exceptions -fno-rtti -fno-strict-aliasing
  -fno-math-errno -ffp-contract=off -fno-stack-protector -ftrivial-auto-var-init=pattern
  # Each access calls a hook of twin/harness/entry.cuh; no sanitizer's library is involved.
  -fsanitize=kernel-address,alignment,bounds,integer-divide-by-zero
  --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0 --param=asan-globals=0)
list(JOIN command "|" command)

file(GLOB_RECURSE twin CONFIGURE_DEPENDS twin/*.cuh)
set(embedded "${CMAKE_CURRENT_BINARY_DIR}/embedded_twin.inc")
add_custom_command(
  OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${CMAKE_CURRENT_SOURCE_DIR}/twin" "-DOUTPUT=${embedded}"
          -P "${PROJECT_SOURCE_DIR}/cmake/Embed.cmake"
  COMMAND "${CMAKE_COMMAND}" -E rm -rf "${folder}/cache"
  DEPENDS ${twin} CMakeLists.txt
  COMMENT "Embedding the host twin of ptx/, and dropping the kernels compiled against the old one")

add_library(harness_common STATIC mock/process.cpp "${embedded}")
target_include_directories(harness_common PUBLIC . twin "${CMAKE_CURRENT_BINARY_DIR}"
  "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/templates")
target_compile_definitions(harness_common PUBLIC "FLASHJIT_HARNESS_COMMAND=\"${command}\"")

file(GLOB device CONFIGURE_DEPENDS device/*.cpp)
set_source_files_properties(${device} PROPERTIES COMPILE_OPTIONS "-O2;-fno-strict-aliasing")
set_source_files_properties(device/wgmma.cpp device/mma.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast")
add_library(harness_cuda SHARED ${device} mock/driver.cpp mock/modules.cpp mock/tensor_maps.cpp)
target_link_libraries(harness_cuda PRIVATE harness_common Boost::context ${fmt_target} ${CMAKE_DL_LIBS})
set_target_properties(harness_cuda PROPERTIES
  OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY "${folder}")

add_library(harness_nvrtc SHARED mock/nvrtc.cpp)
target_link_libraries(harness_nvrtc PRIVATE harness_common ${CMAKE_DL_LIBS})
set_target_properties(harness_nvrtc PROPERTIES
  OUTPUT_NAME nvrtc SUFFIX .so.13 LIBRARY_OUTPUT_DIRECTORY "${folder}")

configure_file(run "${folder}/run" COPYONLY)
add_custom_target(harness DEPENDS harness_cuda harness_nvrtc)

flashjit_test_program(harness)
add_dependencies(test_harness harness)
target_compile_definitions(test_harness PRIVATE "FLASHJIT_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\"")
add_test(NAME harness COMMAND "${folder}/run" $<TARGET_FILE:test_harness>)

# The real kernels, in two halves for two cores. A harness that does not start fails them: no skip.
add_dependencies(test_attention harness)
set(first_half "*/edges.cpp,*/equivalence.cpp,*/fp8.cpp,*/caches.cpp")
set(small "${folder}/run" $<TARGET_FILE:test_attention> --test-suite=small)
add_test(NAME attention_emulated_1 COMMAND ${small} "--source-file=${first_half}")
add_test(NAME attention_emulated_2 COMMAND ${small} "--source-file-exclude=${first_half}")
# The portable kernels, on the cards with the least shared memory and the fewest instructions.
add_test(NAME attention_emulated_sm_86 COMMAND ${small} "--source-file=${first_half}")
add_test(NAME attention_emulated_sm_120 COMMAND ${small} "--source-file-exclude=${first_half}")
foreach(capability 86 120)
  set_tests_properties(attention_emulated_sm_${capability} PROPERTIES
    ENVIRONMENT FLASHJIT_HARNESS_CAPABILITY=${capability})
endforeach()
