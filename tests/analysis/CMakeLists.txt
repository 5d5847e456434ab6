flashjit_test_program(analysis)
add_test(NAME analysis COMMAND test_analysis)

# The emitter's own output is compiled into the test, over the host twin of ptx/.
add_executable(write_emitted_cases emitted/write_cases.cpp cases.cpp random.cpp)
target_link_libraries(write_emitted_cases PRIVATE flashjit_internal)
set_target_properties(write_emitted_cases PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
set(cases "${CMAKE_CURRENT_BINARY_DIR}/emitted_cases.cpp")
add_custom_command(OUTPUT "${cases}" COMMAND write_emitted_cases "${cases}"
  DEPENDS write_emitted_cases COMMENT "Emitting the code of the expression tests")
set_source_files_properties("${cases}" PROPERTIES
  COMPILE_OPTIONS "-w;-ftrapv;-ffp-contract=off"
  INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}/emitted;${PROJECT_SOURCE_DIR}/tests/harness/twin")

target_sources(test_analysis PRIVATE "${cases}")
target_include_directories(test_analysis PRIVATE
  "${PROJECT_SOURCE_DIR}/templates" "${PROJECT_BINARY_DIR}/generated")
target_compile_definitions(test_analysis PRIVATE
  "FLASHJIT_PROBE_HEADER=\"${CMAKE_CURRENT_SOURCE_DIR}/emitted/probe.cuh\"")
